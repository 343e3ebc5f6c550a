"""One parameter's moments, and their two stored forms: this package's and stock AdamW's."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.optim import blocks
from paddle_fp4.optim.blocks import Blocks

VERSION = 1
# Rounding would save little on vectors, or on tensors with fewer values than this.
SMALL = 4096
# Every key begins with its parameter's name, since sharding passes on no other.
_KEY = re.compile(
    r"(.+?)(?:_fp4_(header|betas|moment1|moment1_scales|moment2)"
    r"|(?:_fp32_master_\d+)?_(moment1|moment2|beta1_pow_acc|beta2_pow_acc)_\d+)"
)
_SMALLEST_POWER = 1e-37  # float32 counts steps no further

Entries = Mapping[str, Any]


def is_small(parameter: Tensor) -> bool:
    return len(parameter.shape) < 2 or math.prod(parameter.shape) < SMALL


def needs_master(parameter: Tensor) -> bool:
    return bool(
        parameter.dtype == paddle.float16 or (parameter.dtype == paddle.bfloat16 and is_small(parameter))
    )


def _copy(values: Any) -> Tensor:
    """Return a tensor or an array in new memory on the current device."""
    if not isinstance(values, Tensor):
        return paddle.to_tensor(values)
    return values.detach().to(paddle.get_device()).contiguous().clone()


def master_copy(name: str, values: Any) -> Tensor:
    copy = _copy(values).astype("float32")
    # Stock AdamW finds a master weight's moments by this name.
    copy.name = f"{name}_fp32_master_0"
    return copy


@dataclass
class State:
    moment1: Tensor | Blocks
    moment2: Tensor
    betas: tuple[float, float]
    half_weight: bool
    step: int = 0

    @staticmethod
    def start(parameter: Tensor, betas: tuple[float, float]) -> State:
        shape, half = parameter.shape, parameter.dtype != paddle.float32
        if is_small(parameter):
            return State(paddle.zeros(shape, "float32"), paddle.zeros(shape, "float32"), betas, half)
        first = blocks.zeros(blocks.block_count(math.prod(shape)))
        return State(first, paddle.zeros(shape, "bfloat16"), betas, half)

    def moments(self) -> dict[str, Tensor]:
        return {**blocks.as_inputs("moment1", self.moment1), "moment2": self.moment2}

    def entries(self, name: str) -> dict[str, Tensor]:
        header = paddle.to_tensor([VERSION, self.step, int(self.half_weight)], "int64")
        fields = {"header": header, "betas": paddle.to_tensor(self.betas, "float32"), **self.moments()}
        return {f"{name}_fp4_{field}": tensor for field, tensor in fields.items()}

    def stock_entries(self, name: str) -> dict[str, Tensor]:
        first = self.moment1
        fields = {
            "moment1": first.values(self.moment2.shape) if isinstance(first, Blocks) else first.clone(),
            "moment2": self.moment2.clone().astype("float32"),
        }
        for number, beta in enumerate(self.betas, 1):
            fields[f"beta{number}_pow_acc"] = paddle.to_tensor([beta ** (self.step + 1)], "float32")
        prefix = f"{name}_fp32_master_0" if self.half_weight else name
        return {f"{prefix}_{field}_0": tensor for field, tensor in fields.items()}


def by_parameter(state: Entries) -> dict[str, dict[str, Any]]:
    """Sort a state dict of either form by parameter name, then by field."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        if match := _KEY.fullmatch(key):
            found.setdefault(match[1], {})[match[2] or match[3]] = value
        elif key not in ("master_weights", "LR_Scheduler"):
            raise ValueError(f"The key {key!r} is from neither fp4.AdamW nor AdamW without amsgrad.")
    return found


def _take(name: str, fields: Entries, field: str, dtype: str = "", shape: list[int] | None = None) -> Tensor:
    if field not in fields:
        raise ValueError(f"The optimizer's state has no {field} for {name}, so it is incomplete.")
    tensor = _copy(fields[field])
    found = dtype_name(tensor.dtype), list(tensor.shape)
    if found != (wanted := (dtype or found[0], found[1] if shape is None else list(shape))):
        raise ValueError(
            f"The {field} of {name} is {found[0]} {found[1]} and must be {wanted[0]} {wanted[1]}. "
            "The state is from another model or parallel layout."
        )
    return tensor


def read_own(name: str, fields: Entries, shape: list[int] | None = None) -> State:
    header = _take(name, fields, "header", "int64").tolist()
    if header[0] != VERSION:
        raise ValueError(
            f"The state of {name} has format version {header[0]}, and this release reads {VERSION}. "
            "Upgrade paddle_fp4."
        )
    first: Tensor | Blocks
    if "moment1_scales" in fields:
        second = _take(name, fields, "moment2", "bfloat16", shape)
        count = blocks.block_count(math.prod(second.shape))
        codes = _take(name, fields, "moment1", "uint8", [count, blocks.BLOCK])
        first = Blocks(codes, _take(name, fields, "moment1_scales", "float32", [count]))
    else:
        second = _take(name, fields, "moment2", "float32", shape)
        first = _take(name, fields, "moment1", "float32", second.shape)
    beta1, beta2 = _take(name, fields, "betas", "float32", [2]).tolist()
    return State(first, second, (beta1, beta2), bool(header[2]), header[1])


def read_stock(parameter: Tensor, fields: Entries, betas: tuple[float, float]) -> State:
    name, shape = parameter.name, parameter.shape
    first, second = (_take(name, fields, f"moment{n}", shape=shape).astype("float32") for n in (1, 2))
    # Stock AdamW holds beta ** (step + 1). The larger beta's power is the last to vanish.
    beta = max(betas)
    power = _take(name, fields, f"beta{betas.index(beta) + 1}_pow_acc").astype("float32").item()
    step = max(round(math.log(max(power, _SMALLEST_POWER), beta)) - 1, 0) if beta else 0
    if not is_small(parameter):
        first = blocks.pack(first, None, blocks.block_count(math.prod(shape)), flush=True)
        second = second.astype("bfloat16")
    return State(first, second, betas, parameter.dtype != paddle.float32, step)
