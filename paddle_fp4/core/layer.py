"""The three types that describe a linear layer to its steps, and the steps' results.

`LayerConfig` is what is fixed for a layer, `ForwardArgs` what it brings to one forward, and `BackwardArgs`
what it brings to one backward. A call has one `ForwardArgs` or `BackwardArgs` for each linear that it runs.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from paddle_fp4.config.options import DEFAULT_TIMEOUT
from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.protocols import Array
from paddle_fp4.core.quantize import Noise
from paddle_fp4.core.recipe import Recipe


class Layout(NamedTuple):
    """How a linear is split over ranks: the operations that give its output and its input's gradient."""

    forward: str
    backward: str

    def output_rows(self, shape: list[int], ranks: int) -> list[int]:
        """Return all of the output's shape but its last size. Gathers and scatters are along axis 0."""
        if self.forward not in ("all_gather_matmul", "matmul_reduce_scatter"):
            return shape[:-1]
        if len(shape) < 2:
            raise ValueError(
                f"x has shape {shape}, but {self.forward} needs an axis of rows before the last."
            )
        if self.forward == "all_gather_matmul":
            return [shape[0] * ranks, *shape[1:-1]]
        if shape[0] % ranks:
            raise ValueError(
                f"x has shape {shape}, but {self.forward} splits axis 0 over {ranks} ranks. "
                f"Pad it to a multiple of {ranks}."
            )
        return [shape[0] // ranks, *shape[1:-1]]


PLAIN = Layout("matmul", "matmul")
COLUMN = Layout("matmul", "matmul_all_reduce")
ROW = Layout("matmul_all_reduce", "matmul")
COLUMN_SEQUENCE = Layout("all_gather_matmul", "matmul_reduce_scatter")
ROW_SEQUENCE = Layout("matmul_reduce_scatter", "all_gather_matmul")


@dataclass(frozen=True, eq=False)
class LayerConfig:
    """What is fixed for a linear layer. It is compared by identity, which is quick; see `shared`."""

    recipe: Recipe

    # Tensor parallelism. On one rank these keep their defaults.
    layout: Layout = PLAIN
    group: Any = None  # the framework's group, of two or more ranks
    backend: str = "auto"
    wire: int | str = "auto"
    prefer_mc2: bool = False
    timeout: float = DEFAULT_TIMEOUT
    regather: bool = False  # save this rank's rows of the input, and gather them again in backward

    # Set on the last linear of a fused MLP, whose input is the activation of the other linears' outputs.
    activation: str = ""
    checkpoint_lvl: int = 0  # 1 recomputes the activation in backward, and 2 the first GEMM too
    save_fp8: bool = False  # save the first GEMM's output in FP8

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else int(self.group.nranks)

    def shared(self) -> LayerConfig:
        """Return the one instance with these values, so that layers that are alike share their programs."""
        return _shared(**vars(self))

    @lru_cache(maxsize=256)  # noqa: B019  (instances are shared and few)
    def replace(self, **changes: Any) -> LayerConfig:
        return dataclasses.replace(self, **changes).shared()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (vars(self),)


_shared = lru_cache(maxsize=1024)(LayerConfig)


def _unpickle(fields: dict[str, Any]) -> LayerConfig:
    return LayerConfig(**fields).shared()


class Needs(NamedTuple):
    """Which of a linear's gradients backward has to compute."""

    input: bool = True
    weight: bool = True
    bias: bool = False


NO_GRADIENTS = Needs(input=False, weight=False, bias=False)


class ForwardArgs(NamedTuple):
    """One linear's arguments to a forward."""

    config: LayerConfig
    weight: Any  # [in, out]: a tensor, a frozen layer's QuantizedTensor, or a PreparedWeight
    bias: Array | None = None
    needs: Needs = Needs()
    history: Array | None = None  # the input's amax history, if the recipe keeps one
    comm: Comm | None = None  # connects the ranks of `config.group`


class BackwardArgs(NamedTuple):
    """One linear's arguments to a backward."""

    config: LayerConfig
    grad_output: Any  # a tensor or a Source. In an MLP only the last linear has one
    needs: Needs = Needs()
    history: Array | None = None  # the gradient's amax history, if the recipe keeps one
    noise: Noise | None = None  # for stochastic rounding
    main_grad: Array | None = None  # if given, the weight's gradient is added into it and not returned
    comm: Comm | None = None


class ForwardResult(NamedTuple):
    outputs: tuple[Array, ...]  # one for each linear, or an MLP's one
    saved: Any  # what backward needs
    histories: tuple[Array | None, ...]  # each linear's, with this call's amax added


class BackwardResult(NamedTuple):
    """Each tuple has an entry for each linear. A gradient that is not needed is None."""

    grad_input: Array | None
    grad_weights: tuple[Array | None, ...]
    grad_biases: tuple[Array | None, ...]  # float32
    histories: tuple[Array | None, ...]  # with this call's amax added
