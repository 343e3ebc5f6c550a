"""Builds the parallel layers, and works out their results from plain layers and all_gather."""

import contextlib
from dataclasses import dataclass

import numpy as np
import paddle
import pytest

import paddle_fp4 as fp4
from paddle_fp4 import comm
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order
from tests import reference
from tests.distributed.ranks.common import array, run_checks, split_small_problems, tensor, using

RECIPES = {
    name: fp4.Recipe.preset(name) for name in ("off", "fp4", "fp8", "msamp", "mxfp4", "nvfp4", "nvfp4_qat")
}
RECIPES |= {
    "w4a8": fp4.Recipe.preset("fp4", activation=False),
    "w8a4": fp4.Recipe.preset("fp4", weight=False),
}
KINDS = ("column", "row", "column_sequence", "row_sequence")
# From this size on a CPU multiplies in int8, and may move a freshly cast gradient by this share of its norm.
# Whether a gradient is fresh depends on the layout, so only smaller weights pin dx down to rounding.
INT8_WEIGHTS, INT8_ROUNDING = 1 << 15, 2.0**-6


@dataclass
class World:
    group: object
    name: str
    backend: str  # the argument that selects `name`

    @property
    def size(self):
        return self.group.nranks

    @property
    def rank(self):
        return self.group.rank

    @property
    def dtype(self):
        """MC2 takes no float32."""
        return "bfloat16" if self.name == "mc2" else "float32"

    def of_all(self, values):
        parts = []
        if values.size:
            paddle.distributed.all_gather(parts, tensor(values), group=self.group)
        return [array(part) for part in parts] or [values] * self.size

    def own(self, values, axis=0):
        return np.split(values, self.size, axis)[self.rank]


def run_on_backends(checks, backends):
    """Run the checks on all ranks, once for each of the comma-separated backends."""
    let_ranks_leave_in_any_order()
    paddle.distributed.init_parallel_env()
    split_small_problems()
    group = comm.backends.resolve_group(None)
    for name in backends.split(","):
        with using(name) as backend:
            run_checks(checks, name, World(group, name, backend))
    paddle.distributed.barrier()


def normal(seed, *shape):
    """Values that bfloat16 holds exactly, so that a gradient loses nothing by travelling in it."""
    return array(tensor(np.random.default_rng(seed).standard_normal(shape), "bfloat16"))


def assign(layer, weight, bias):
    layer.weight.set_value(weight.astype("float32"))
    layer.bias.set_value(bias.astype("float32"))
    return layer


def parallel_layer(world, kind, weight, bias, recipe, **options):
    """`weight` and `bias` are this rank's."""
    depth, cols = weight.shape
    options = {
        "has_bias": True,
        "mp_group": world.group,
        "recipe": recipe,
        "backend": world.backend,
        "wire": 16,  # wire.py has 8
        **options,
    }
    if kind.startswith("column"):
        build = fp4.ColumnParallelLinear if kind == "column" else fp4.ColumnSequenceParallelLinear
        return assign(build(depth, cols * world.size, **{"gather_output": False, **options}), weight, bias)
    build = fp4.RowParallelLinear if kind == "row" else fp4.RowSequenceParallelLinear
    return assign(build(depth * world.size, cols, **{"input_is_parallel": True, **options}), weight, bias)


@contextlib.contextmanager
def regathering(on=True):
    """Not `mock.patch.dict`, which is slow: it rewrites the whole environment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAGS_NPU_MC2_Recompute", str(int(on)))
        yield


@dataclass
class Problem:
    """This rank's product as one plain layer would see it: all tokens, and its own part of the weight."""

    world: World
    kind: str
    x: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    grad: np.ndarray

    @classmethod
    def draw(cls, world, kind, lead=(6,), depth=256, cols=256, seed=0):
        lead = (lead[0] * world.size, *lead[1:])
        shared, own = [seed, 0], [seed, 1 + world.rank]
        inputs, outputs = (shared, own) if kind.startswith("column") else (own, shared)
        x, grad = normal([*inputs, 0], *lead, depth), normal([*outputs, 1], *lead, cols)
        # Ranks whose tokens differ in size must still agree on a tensor's scale.
        x[: len(x) // world.size] *= 4
        grad[len(x) // world.size :] *= 2
        return cls(world, kind, x, normal([*own, 2], depth, cols) / 16, normal([*outputs, 3], cols), grad)

    def layer(self, recipe, **options):
        return parallel_layer(self.world, self.kind, self.weight, self.bias, recipe, **options)

    def plain_layer(self, recipe, like):
        """The same recipe in one process, with the random seed and histories of the layer `like`."""
        layer = fp4.Linear(*self.weight.shape, recipe=recipe)
        layer.set_state_dict(like.state_dict())
        if self.kind.startswith("row"):
            layer.bias.set_value(np.zeros_like(self.bias, "float32"))
        return layer

    @property
    def own_x(self):
        return self.world.own(self.x) if self.kind == "column_sequence" else self.x

    @property
    def own_grad(self):
        return self.world.own(self.grad) if self.kind == "row_sequence" else self.grad

    def run(self, layer, dtype=None):
        return step(layer, self.own_x, self.own_grad, dtype or self.world.dtype)

    def exact(self):
        x, grad = (m.reshape(-1, m.shape[-1]) for m in (self.x, self.grad))
        y = self.x @ self.weight + (self.bias if self.kind.startswith("column") else 0)
        return self.combine({"y": y, "dx": self.grad @ self.weight.T, "dw": x.T @ grad})

    def combine(self, local):
        """Turn the results of this rank's plain product into the parallel layer's."""
        results = {**local, "db": self.own_grad.reshape(-1, self.grad.shape[-1]).sum(0)}
        name, bias = ("dx", 0) if self.kind.startswith("column") else ("y", self.bias)
        total = sum(self.world.of_all(local[name])) + bias
        return results | {name: self.world.own(total) if self.kind.endswith("sequence") else total}


def step(layer, x, grad, dtype="float32"):
    layer.clear_gradients()
    x = tensor(x, dtype, grad=True)
    y = layer(x)
    y.backward(tensor(grad, dtype))
    assert y.dtype == x.grad.dtype == x.dtype
    return {"y": array(y), "dx": array(x.grad), "dw": array(layer.weight.grad), "db": array(layer.bias.grad)}


def relative_error(got, expected):
    assert got.shape == expected.shape, f"shape {got.shape}, expected {expected.shape}"
    return np.linalg.norm(got - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(got, expected, limit, what=""):
    for name, values in expected.items():
        error = relative_error(got[name], values)
        assert error <= limit, f"{what}: {name} is off by {error:.3g} of its norm, more than {limit}"


def rounding_limit(dtype):
    return 1e-5 if dtype == "float32" else 2.0**-7


def compare_with_plain_layers(problem, name, steps=1):
    world, what = problem.world, f"{problem.kind}, {name}, x {problem.x.shape}"
    layer = problem.layer(RECIPES[name])
    plain = problem.plain_layer(RECIPES[name], layer)
    for _ in range(steps):
        got, expected = problem.run(layer), problem.combine(step(plain, problem.x, problem.grad, world.dtype))
        if problem.kind == "row_sequence" and name == "nvfp4":
            # Each rank rounds its own rows at random, so only the size of the noise can be compared,
            # and only where there are enough values to measure it.
            exact = problem.exact()
            for part in ("dx", "dw"):
                noise = relative_error(expected.pop(part), exact[part])
                assert problem.x.size < 1000 or relative_error(got[part], exact[part]) <= 1.5 * noise, what
        if problem.kind == "row_sequence" and world.name == "mc2" and name in ("fp4", "w4a8", "w8a4"):
            # MC2 multiplies the gathered gradient as it is, with no cast to FP8.
            weight = reference.recipe_operands("fp4", problem.weight, problem.weight, name != "w8a4")[1]
            if problem.grad.shape[-1] >= 256 and world.size != 3:
                expected["dx"] = problem.grad @ weight.T
        if problem.weight.size >= INT8_WEIGHTS and name != "off" and "dx" in expected:
            assert_close(got, {"dx": expected.pop("dx")}, rounding_limit(world.dtype) + INT8_ROUNDING, what)
        assert_close(got, expected, rounding_limit(world.dtype), what)
        problem.x *= 0.5
        problem.grad *= 2
    if name == "off":
        assert_close(problem.run(layer), problem.exact(), rounding_limit(world.dtype), what)
