"""The `mc2` backend: Ascend's fused ops, which multiply dequantized 16-bit values."""

from __future__ import annotations

import ctypes
import importlib
import re
from typing import Any

import paddle

from paddle_fp4.comm.async_group import AsyncGroup, Wait
from paddle_fp4.comm.collective import SumArgs, Untraced, add_parts, report_fallback
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.agreement import CallContext, describe_gather
from paddle_fp4.core.meter import meter
from paddle_fp4.core.operand import Operand, as_operand
from paddle_fp4.core.protocols import Array
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, dtype_name
from paddle_fp4.ops.portable import decode_operand
from paddle_fp4.paddle_api.fleet import fleet_group

FUSED_OPS = ("fused_allgather_mm", "fused_mm_reduce_scatter", "fused_mm_allreduce")
GROUP_SIZES = (2, 4, 8)
DEPTHS = range(256, 65535)
# Chips, as CANN names them. An Atlas A3's is Ascend910_93xx.
_ATLAS_A2 = re.compile(r"Ascend910B\d")
_WITH_ALL_REDUCE = re.compile(r"Ascend910B\d|Ascend950")

_first_group: Any = None  # to use MC2 in this process


def on_npu() -> bool:
    return bool(paddle.get_device().startswith("npu"))


def _npu() -> Any:
    return importlib.import_module("paddle_custom_device").npu


def why_unavailable() -> str | None:
    """Say why this process can't run MC2 at all."""
    if not on_npu():
        return f"the device is {paddle.get_device()}, not an Ascend NPU"
    try:
        missing = [name for name in FUSED_OPS if not hasattr(_npu(), name)]
    except (ImportError, AttributeError):
        return "paddle_custom_device.npu can't be imported"
    return f"paddle_custom_device.npu has no {missing[0]} (it needs CANN 8.0.RC2)" if missing else None


def chip_name() -> str | None:
    """Ask CANN's runtime, which Paddle's plugin has loaded. Paddle itself does not tell."""
    try:
        get_name = ctypes.CDLL("libascendcl.so").aclrtGetSocName
    except (OSError, AttributeError):
        return None
    get_name.restype = ctypes.c_char_p
    name = get_name()
    return name.decode() if name else None


def _why_no_all_reduce() -> str | None:
    chip = chip_name()
    if chip and _WITH_ALL_REDUCE.match(chip):
        return None
    found = f"this one is {chip}" if chip else "CANN does not name this one"
    return f"MC2's matmul_all_reduce runs on the Atlas A2 and the Ascend 950, not on the A3, and {found}"


def _why_not_this_group(group: Any) -> str | None:
    """Fleet's tensor-parallel group goes first, since PaddleNLP's unconverted MC2 layers use it unseen."""
    chip = chip_name()
    if chip and not _ATLAS_A2.match(chip):
        return None
    tensor_parallel = fleet_group()
    is_in_use = tensor_parallel is not None and tensor_parallel.nranks > 1
    owner = _first_group or (tensor_parallel if is_in_use else group)
    if owner.id == group.id:
        return None
    return (
        "on an Atlas A2 all MC2 ops must share one communicator, "
        f"and another group, of the ranks {owner.ranks}, has it"
    )


def open_group(group: AsyncGroup, context: CallContext, required: bool) -> Mc2 | str:
    """Return the backend, or else on every rank the same reason why there is none."""
    global _first_group
    if reason := group.first_reason(why_unavailable() or _why_not_this_group(group.paddle_group)):
        return reason
    if context.wire == 8:
        return "MC2 sends its sums in 16 bits, and wire=8 is set"
    if _first_group is None and group.size in GROUP_SIZES:
        _first_group = group.paddle_group
    return Mc2(group, context, required)


def _plain_dtype(x: Matrix | Operand) -> str | None:
    """Return the dtype of values that were never quantized."""
    if isinstance(x, Operand):
        return None if x.encoding or x.scales is not None else dtype_name(x.values.dtype)
    return None if isinstance(x, QuantizedTensor) else dtype_name(x.dtype)


def _working_dtype(a: Matrix | Operand, b: Operand) -> str:
    # A scaled operand may lie far outside float16's range.
    return "float16" if _plain_dtype(a) == _plain_dtype(b) == "float16" else "bfloat16"


def _right(b: Operand, dtype: str, with_summed_scales: bool = False) -> Array:
    """Return the [depth, rows] matrix that MC2 takes as its second input."""
    if with_summed_scales and b.summed_scales is not None:
        return (decode_operand(b, "float32") * b.summed_scales).astype(dtype).t().contiguous()
    return decode_operand(b, dtype).t().contiguous()


class Mc2(Untraced):
    """Chooses call by call. Outside MC2's limits it raises if `required`, else runs standard collectives."""

    name = "mc2"

    def __init__(self, group: AsyncGroup, context: CallContext, required: bool) -> None:
        super().__init__(group, context)
        self.required = required
        self._why_no_all_reduce = group.first_reason(_why_no_all_reduce())
        self._hcom = group.paddle_group.process_group.get_comm_name(paddle.distributed.get_rank())

    def why_not(self, operation: str, rows: int, w: Operand, dtype: str) -> str | None:
        """Decide from what the ranks share: the group and the call's shapes and dtype."""
        if dtype == "float32":
            return "MC2 takes float16 or bfloat16, not float32"
        if rows == 0 or w.rows == 0 or w.depth == 0:
            return "MC2 takes no empty matrix"
        if self.size not in GROUP_SIZES:
            return f"MC2 takes 2, 4 or 8 ranks, not {self.size}"
        if operation == "matmul_all_reduce":
            return self._why_no_all_reduce
        if w.depth not in DEPTHS:
            return f"MC2's {operation} takes an inner size from 256 to 65534, not {w.depth}"
        return None

    def all_gather_matmul(
        self,
        x: Matrix,
        w: Operand,
        dtype: str,
        bias: Array | None = None,
        keep: bool = True,
        is_gradient: bool = False,
    ) -> tuple[Array, Matrix | None]:
        if not self._takes("all_gather_matmul", x.shape[0], w, dtype):
            return super().all_gather_matmul(x, w, dtype, bias, keep, is_gradient)
        working = _working_dtype(x, w)
        # MC2 hands back what it was given. A packed input is kept packed, so that is gathered beside it.
        as_given = _plain_dtype(x) == working
        y, gathered = _npu().fused_allgather_mm(
            decode_operand(as_operand(x), working),
            _right(w, working, with_summed_scales=True),
            bias=None,
            hcom=self._hcom,
            world_size=self.size,
            gather_index=0,
            gather_output=keep and as_given,
            comm_turn=0,
        )
        bf16_bytes = describe_gather(x, self.context).bf16_bytes
        meter.count_sent(bf16_bytes, bf16_bytes)
        if keep and not as_given:
            gathered = self._gather(x, describe_gather(x, self.context), is_announced=True)()
        return add_parts(y.unsqueeze(0), dtype, bias, None), gathered if keep else None

    def _sum(self, args: SumArgs) -> Wait[Array]:
        a, b, dtype = args.a, args.b, args.dtype
        # Linears that share an input, which would give a partial sum, are not fused under this backend.
        if args.partial is not None or not self._takes(args.operation, a.rows, b, dtype):
            return super()._sum(args)
        fused_op = _npu().fused_mm_reduce_scatter if args.scatters else _npu().fused_mm_allreduce
        options = {"world_size": self.size} if args.scatters else {}
        working = _working_dtype(a, b)
        x1, x2 = decode_operand(a, working), _right(b, working)
        total = fused_op(x1, x2, bias=None, hcom=self._hcom, reduce_op="sum", comm_turn=0, **options)
        bf16_bytes = self._describe(args).bf16_bytes
        meter.count_sent(bf16_bytes, bf16_bytes)
        return lambda: add_parts(total.unsqueeze(0), dtype, args.bias, args.addend)

    def _takes(self, operation: str, rows: int, w: Operand, dtype: str) -> bool:
        reason = self.why_not(operation, rows, w, dtype)
        if reason and self.required:
            raise ConfigError(
                f"backend='mc2' can't run this call: {reason}. With backend='auto' and FLAGS_NPU_MC2=1, "
                "such calls run on standard collectives."
            )
        if reason is None and self.group.in_flight:
            # MC2 would use the communicator from a second stream. A standard collective queues up behind
            # the one in flight, and its GEMM still overlaps with it.
            reason = "a collective is in flight, as in backward under FLAGS_NPU_MC2_Recompute"
        if reason:
            report_fallback("mc2", reason)
        return reason is None
