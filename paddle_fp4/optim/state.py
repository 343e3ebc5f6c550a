"""One parameter's optimizer state, and its two forms in a state dict: this package's and stock AdamW's."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.optim import blocks
from paddle_fp4.optim.blocks import Fp8Blocks
from paddle_fp4.paddle_api.amp import exact_ops

VERSION = 1
# Vectors, and tensors with fewer values than this, keep float32 moments: packing would save little.
MIN_PACKED_SIZE = 4096
# Every key begins with its parameter's name, since sharding passes on no other.
_KEY = re.compile(
    r"(?P<parameter>.+?)(?:_fp4_(?P<own_field>header|betas|moment1|moment1_scales|moment2)"
    r"|(?:_fp32_master_\d+)?_(?P<stock_field>moment1|moment2|beta1_pow_acc|beta2_pow_acc)_\d+)"
)
# Stock AdamW stores no step count, only beta ** (step + 1). Below this, float32 can't tell the step from it.
_SMALLEST_POWER = 1e-37
# In place of a smaller power we store the step times this, which stock AdamW takes for zero.
_PER_LATE_STEP = -(2.0**-100)

StateDict = Mapping[str, Any]


class Betas(NamedTuple):
    beta1: float
    beta2: float


class _Header(NamedTuple):
    """The values in a state's int64 `header` tensor."""

    version: int
    step: int
    weight_is_16_bit: int


def is_small(parameter: Tensor) -> bool:
    return len(parameter.shape) < 2 or math.prod(parameter.shape) < MIN_PACKED_SIZE


def _copy(values: Any) -> Tensor:
    """Return a tensor or an array in new memory on the current device."""
    if not isinstance(values, Tensor):
        return paddle.to_tensor(values)
    return values.detach().to(paddle.get_device()).contiguous().clone()


def master_copy(name: str, values: Any) -> Tensor:
    return _named_as_master(name, _copy(values).astype("float32"))


def _named_as_master(name: str, values: Tensor) -> Tensor:
    # Stock AdamW finds a master weight's moments by this name.
    values.name = f"{name}_fp32_master_0"
    return values


def _host_integers(*values: int) -> Tensor:
    return paddle.to_tensor(values, "int64", place=paddle.CPUPlace())


_cached_host_integers = functools.cache(_host_integers)


class StockForm(NamedTuple):
    """A copy of a state in stock AdamW's form, which a state dict has handed out.

    Paddle loads a checkpoint by writing into such tensors, so they are read back before the next step.
    """

    name: str
    fields: dict[str, Tensor]
    master: Tensor | None


class ParameterState:
    """A parameter's moments and step count. Packed, the moments are e4m3 and bf16, and else float32."""

    def __init__(
        self,
        moment1: Tensor | Fp8Blocks,
        moment2: Tensor,
        betas: Betas,
        weight_is_16_bit: bool,
        step: int = 0,
    ) -> None:
        self.moment1 = moment1
        self.moment2 = moment2
        self.betas = betas
        # The step is counted in a tensor, so that loading into a state dict in place sets it.
        self.header = _host_integers(VERSION, step, weight_is_16_bit)
        self.stock_form: StockForm | None = None

    @staticmethod
    def zeros(parameter: Tensor, packed: bool, betas: Betas) -> ParameterState:
        shape = parameter.shape
        is_16_bit = parameter.dtype != paddle.float32
        if not packed:
            return ParameterState(
                paddle.zeros(shape, "float32"), paddle.zeros(shape, "float32"), betas, is_16_bit
            )
        first = blocks.zeros(blocks.block_count(math.prod(shape)))
        return ParameterState(first, paddle.zeros(shape, "bfloat16"), betas, is_16_bit)

    @property
    def packed(self) -> bool:
        return isinstance(self.moment1, Fp8Blocks)

    @property
    def step(self) -> int:
        return _Header(*self.header.tolist()).step

    @property
    def weight_is_16_bit(self) -> bool:
        return bool(_Header(*self.header.tolist()).weight_is_16_bit)

    def count_step(self, betas: Betas, weight_is_16_bit: bool) -> int:
        """Count the step that is about to be taken, and return its number."""
        _version, step, was_16_bit = self.header.tolist()
        self.header.add_(_cached_host_integers(0, 1, weight_is_16_bit - was_16_bit))
        self.betas = betas
        return int(step + 1)

    def moments(self) -> dict[str, Tensor]:
        """Return the tensors by the names that the `adamw` op gives them."""
        return {**blocks.as_inputs("moment1", self.moment1), "moment2": self.moment2}

    def entries(self, name: str) -> dict[str, Tensor]:
        """Return this state's part of a state dict: the stock form if one is exposed, and else its own."""
        if self.stock_form:
            return self._with_stock_keys(name, self.stock_form.fields)
        return self.own_entries(name)

    def own_entries(self, name: str) -> dict[str, Tensor]:
        fields = {"header": self.header, "betas": paddle.to_tensor(self.betas, "float32"), **self.moments()}
        return {f"{name}_fp4_{field}": tensor for field, tensor in fields.items()}

    def stock_entries(self, name: str) -> dict[str, Tensor]:
        return self._with_stock_keys(name, self._stock_fields())

    def expose_stock_form(self, name: str, weight: Tensor | None, on_host: bool) -> None:
        """Have `entries` give the stock form, with a float32 copy of `weight` as its master weight."""
        fields = self._stock_fields()
        master = None if weight is None else master_copy(name, weight)
        if on_host:
            fields = {field: tensor.cpu() for field, tensor in fields.items()}
            master = None if master is None else _named_as_master(name, master.cpu())
        self.stock_form = StockForm(name, fields, master)

    def read_back_stock_form(self, unpack: bool = False) -> None:
        """Take the exposed stock form's values. That changes nothing unless something was loaded into it."""
        if self.stock_form is None:
            return
        name, fields, _ = self.stock_form
        packed = self.packed and not unpack
        with exact_ops():
            loaded = read_stock(name, fields, self.moment2.shape, packed, self.betas, self.weight_is_16_bit)
        self.moment1 = loaded.moment1
        self.moment2 = loaded.moment2
        self.header = loaded.header
        self.stock_form = None

    def _stock_fields(self) -> dict[str, Tensor]:
        first = self.moment1
        fields = {
            "moment1": first.values(self.moment2.shape) if isinstance(first, Fp8Blocks) else first.clone(),
            "moment2": self.moment2.clone().astype("float32"),
        }
        for number, beta in enumerate(self.betas, 1):
            power = beta ** (self.step + 1)
            stored = power if power >= _SMALLEST_POWER else self.step * _PER_LATE_STEP
            fields[f"beta{number}_pow_acc"] = paddle.to_tensor([stored], "float32")
        return fields

    def _with_stock_keys(self, name: str, fields: StateDict) -> dict[str, Tensor]:
        prefix = f"{name}_fp32_master_0" if self.weight_is_16_bit else name
        return {f"{prefix}_{field}_0": tensor for field, tensor in fields.items()}


def stock_form_on_host(name: str, fields: StateDict, master: Any) -> StockForm:
    """Return a copy of a state in the stock form, at full precision."""
    copies = {field: _copy(values).cpu() for field, values in fields.items()}
    return StockForm(
        name, copies, None if master is None else _named_as_master(name, master_copy(name, master).cpu())
    )


def is_own_key(key: str) -> bool:
    return bool((match := _KEY.fullmatch(key)) and match["own_field"])


def by_parameter(state: StateDict) -> dict[str, dict[str, Any]]:
    """Sort a state dict of either form by parameter name, then by field."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        if match := _KEY.fullmatch(key):
            field = match["own_field"] or match["stock_field"]
            found.setdefault(match["parameter"], {})[field] = value
        elif key not in ("master_weights", "LR_Scheduler"):
            raise ValueError(
                f"The optimizer's state has the unknown key {key!r}. "
                "Load a state from fp4.AdamW, or from paddle.optimizer.AdamW without amsgrad."
            )
    return found


def _checked_field(
    name: str, fields: StateDict, field: str, dtype: str = "", shape: list[int] | None = None
) -> Tensor:
    """Return a copy of a field, which must have the `dtype` and the `shape` if those are given."""
    if field not in fields:
        raise ValueError(f"The optimizer's state has no {field} for {name}, so it is incomplete.")
    tensor = _copy(fields[field])
    found = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
    wanted = f"{dtype or dtype_name(tensor.dtype)} {list(tensor.shape if shape is None else shape)}"
    if found != wanted:
        raise ValueError(
            f"The {field} of {name} is {found} and must be {wanted}. "
            "The state is from another model or parallel layout."
        )
    return tensor


def read_own(name: str, fields: StateDict, shape: list[int] | None = None) -> ParameterState:
    """Check and copy a parameter's state in this package's form."""
    version, *rest = _checked_field(name, fields, "header", "int64").tolist()
    if version != VERSION:
        raise ValueError(
            f"The state of {name} has format version {version}, and this release reads {VERSION}. "
            "Upgrade paddle_fp4."
        )
    header = _Header(version, *rest)
    first: Tensor | Fp8Blocks
    if "moment1_scales" in fields:
        second = _checked_field(name, fields, "moment2", "bfloat16", shape)
        count = blocks.block_count(math.prod(second.shape))
        codes = _checked_field(name, fields, "moment1", "uint8", [count, blocks.BLOCK])
        first = Fp8Blocks(codes, _checked_field(name, fields, "moment1_scales", "float32", [count]))
    else:
        second = _checked_field(name, fields, "moment2", "float32", shape)
        first = _checked_field(name, fields, "moment1", "float32", second.shape)
    betas = Betas(*_checked_field(name, fields, "betas", "float32", [2]).tolist())
    return ParameterState(first, second, betas, bool(header.weight_is_16_bit), header.step)


def read_stock(
    name: str, fields: StateDict, shape: list[int] | None, packed: bool, betas: Betas, weight_is_16_bit: bool
) -> ParameterState:
    """Check and copy a parameter's state in stock AdamW's form."""
    first = _checked_field(name, fields, "moment1", shape=shape).astype("float32")
    second = _checked_field(name, fields, "moment2", shape=first.shape).astype("float32")
    step = _stock_step(name, fields, betas)
    if packed:
        first = blocks.pack(first, None, blocks.block_count(math.prod(second.shape)), flush=True)
        second = second.astype("bfloat16")
    return ParameterState(first, second, betas, weight_is_16_bit, step)


def _stock_step(name: str, fields: StateDict, betas: Betas) -> int:
    """Work the step count out from the power of the larger beta, which is the last to vanish."""
    field = "beta1_pow_acc" if betas.beta1 >= betas.beta2 else "beta2_pow_acc"
    beta = max(betas)
    power = _checked_field(name, fields, field).astype("float32").item()
    from_power = round(math.log(max(power, _SMALLEST_POWER), beta)) - 1 if beta else 0
    late_step = round(min(power, 0) / _PER_LATE_STEP)
    return int(max(from_power, late_step))
