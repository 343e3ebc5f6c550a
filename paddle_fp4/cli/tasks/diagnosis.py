"""The checks of `doctor` that need Paddle, and `--verify`'s comparison of the device with the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle

import paddle_fp4 as fp4
from paddle_fp4 import comm, ops
from paddle_fp4.cli.tasks import Worker
from paddle_fp4.core import payoff
from paddle_fp4.core.recipe import PRESETS, parse
from paddle_fp4.nn import quality
from paddle_fp4.ops.select import accelerator
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order

# Two FP4 operands give about 16 dB on normal values; a broken kernel gives 0 dB or less.
_MIN_SNR_DB = 12.0


def run(request: dict[str, Any], worker: Worker) -> dict[str, Any]:
    if paddle.distributed.get_world_size() > 1:
        let_ranks_leave_in_any_order()
        paddle.distributed.init_parallel_env()
    worker.progress("checking the kernels")
    paddle.seed(0)
    layer, x = fp4.Linear(256, 128, recipe="fp4"), paddle.randn([64, 256])
    snr = quality.snr_db(x @ layer.weight, layer(x))
    device = paddle.get_device()
    if device.startswith("gpu"):
        major, minor = paddle.device.cuda.get_device_capability()
        device += f" ({paddle.device.cuda.get_device_name()}, sm_{major}{minor})"
    custom = paddle.device.get_all_custom_device_type() or []
    problems = [] if snr > _MIN_SNR_DB else ["An FP4 layer's output is wrong. Reinstall the package."]
    checks = verify(worker) if request["verify"] else []
    problems += [f"{row['name']} differs from the CPU's: {row['fault']}." for row in checks if row["fault"]]
    multiplies = accelerator()
    build = f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else ", ".join(["CPU", *custom])
    return {
        "build": build,
        "device": device,
        "kernels": dict(ops.describe()),
        "backends": dict(comm.describe()),
        "self_test_snr_db": snr,
        **({"fastest_recipe": payoff.fastest_recipe(multiplies)} if multiplies else {}),
        "notes": payoff.cost_notes(multiplies, [parse(request["recipe"])]),
        "checks": checks,
        "problems": problems,
    }


# --verify's layer has several tiles in each dimension, the last of them partly filled.
TOKENS, WIDTH, OUT = 200, 320, 448
# Both sides quantize to the same codes. They differ in their sums, and in up to two roundings to bf16.
LIMIT = 2.0**-7
# The CPU's kernels may move a gradient by a further 1/64 of its norm, to multiply it in int8.
CPU_GRADIENT_LIMIT = LIMIT + 2.0**-6

Results = dict[str, np.ndarray]


def verify(worker: Worker) -> list[dict[str, Any]]:
    """Return a row for each check: its results' relative errors, and what is wrong with it, if anything."""
    device = paddle.get_device()
    native_cpu = device == "cpu" and ops.ops_on(device).native
    # The reference must use other kernels than those being checked.
    kernels = "native" if device == "cpu" and not native_cpu else "portable"
    checks: dict[str, Callable[[dict[str, Any]], Results]] = {
        name: partial(_run_linear, name) for name in PRESETS
    }
    checks["AdamW"] = _run_adamw
    rows = []
    for done, (name, check) in enumerate(checks.items()):
        worker.progress("comparing with the CPU", done, len(checks))
        state: dict[str, Any] = {}
        try:
            with _on_the_cpu(kernels):
                wanted = check(state)
            got = check(state)
        except Exception as error:  # Report whatever the device raises, and go on to the other checks.
            rows.append({"name": name, "errors": {}, "fault": f"{type(error).__name__}: {error}"[:300]})
            continue
        errors = {part: _relative_error(got[part], wanted[part]) for part in wanted}
        limits = {"dx": CPU_GRADIENT_LIMIT, "dw": CPU_GRADIENT_LIMIT} if device == "cpu" else {}
        faults = [
            f"{part} is off by {error:.2g}, and the limit is {limits.get(part, LIMIT):.2g}"
            for part, error in errors.items()
            if not error <= limits.get(part, LIMIT)
        ]
        rows.append({"name": name, "errors": errors, "fault": "; ".join(faults)})
    return rows


@contextmanager
def _on_the_cpu(kernels: str) -> Iterator[None]:
    device, chosen = paddle.get_device(), os.environ.get("PADDLE_FP4_KERNELS", "")
    paddle.set_device("cpu")
    os.environ["PADDLE_FP4_KERNELS"] = kernels
    try:
        yield
    finally:
        os.environ["PADDLE_FP4_KERNELS"] = chosen
        paddle.set_device(device)


def _relative_error(got: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def _random(*shape: int, seed: int = 0) -> paddle.Tensor:
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return paddle.to_tensor(values).astype("bfloat16")


def _values(tensor: paddle.Tensor) -> np.ndarray:
    return tensor.astype("float32").numpy()


def _make_layer(recipe: str, state: dict[str, Any]) -> fp4.Linear:
    """The first call fills `state` and the second loads it, so both round stochastically with one seed."""
    layer = fp4.Linear(WIDTH, OUT, recipe=recipe)
    for name, shape in (("weight", (WIDTH, OUT)), ("bias", (OUT,))):
        setattr(layer, name, layer.create_parameter(shape, dtype="bfloat16", default_initializer=_zeros()))
        getattr(layer, name).set_value(_random(*shape))
    if state:
        layer.set_state_dict(state)
    state |= {name: tensor.numpy() for name, tensor in layer.state_dict().items()}
    return layer


def _zeros() -> Any:
    return paddle.nn.initializer.Constant()


def _run_linear(recipe: str, state: dict[str, Any]) -> Results:
    layer, x = _make_layer(recipe, state), _random(TOKENS, WIDTH)
    x.stop_gradient = False
    y = layer(x)
    y.backward(_random(TOKENS, OUT))
    results = {"y": y, "dx": x.grad, "dw": layer.weight.grad, "db": layer.bias.grad}
    return {part: _values(tensor) for part, tensor in results.items()}


def _run_adamw(state: dict[str, Any]) -> Results:
    """Return how far three steps move a weight. The moments of each step go into the next."""
    weight = paddle.create_parameter([WIDTH, OUT], "bfloat16", default_initializer=_zeros())
    optimizer = fp4.AdamW(parameters=[weight])
    for step in range(3):
        paddle.autograd.backward(weight.clone(), _random(WIDTH, OUT, seed=step))
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    return {"update": _values(weight)}
