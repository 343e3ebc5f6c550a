"""Reads and suspends `auto_cast` directly: `paddle.amp.auto_cast(False)` takes longer than a small kernel."""

from __future__ import annotations

from functools import cache

import paddle
from paddle.base import core

from paddle_fp4.paddle_api import expect, expect_attributes

expect_attributes(core, "_get_amp_attrs", "_get_amp_op_list", "_has_grad", "_set_has_grad", "AmpLevel")
expect_attributes(core.AmpAttrs, "_amp_level", "_amp_dtype", "_use_promote")
expect("matmul_v2" in paddle.amp.white_list()["bfloat16"]["O2"], "auto_cast's lists name a matmul matmul_v2")

_OFF, _O2, _OD = (int(getattr(core.AmpLevel, level)) for level in ("O0", "O2", "OD"))
has_grad = core._has_grad


@cache
def _linear_adds_bias_itself() -> bool:
    flag = "FLAGS_use_legacy_linear"
    return paddle.is_compiled_with_cuda() and core.globals().is_public(flag) and not core.globals()[flag]


def linear_dtypes(bias: paddle.Tensor | None, bias_comes_later: bool) -> tuple[str, str] | None:
    """Return the dtypes of the product and of the output in Paddle's own linear, or None outside auto_cast.

    They differ where a float32 bias is added by an op of its own, as it is after a collective.
    """
    state = core._get_amp_attrs()
    level = int(state._amp_level)
    if level == _OFF:
        return None
    amp_dtype = state._amp_dtype
    white_list, black_list = core._get_amp_op_list()
    bias_is_fused = bias is not None and not bias_comes_later and _linear_adds_bias_itself()
    op = "linear_v2" if bias_is_fused else "matmul_v2"
    product = "float32" if op in black_list else amp_dtype
    if bias is None or bias_is_fused:
        return product, product
    if "elementwise_add" in black_list:
        return product, "float32"
    if "elementwise_add" in white_list or (level == _O2 and not state._use_promote):
        return product, amp_dtype
    if level == _OD or bias.dtype == paddle.float32:
        return product, "float32"
    return product, product


class exact_ops:
    """A context with `auto_cast` and autograd off: ops keep their inputs' dtypes, and record no gradient."""

    __slots__ = ("_had_grad", "_level", "_state")

    def __enter__(self) -> None:
        self._state = state = core._get_amp_attrs()
        self._level, self._had_grad = state._amp_level, has_grad()
        if int(self._level) != _OFF:
            state._amp_level = core.AmpLevel.O0
        else:
            self._level = None
        if self._had_grad:
            core._set_has_grad(False)

    def __exit__(self, *_: object) -> None:
        if self._level is not None:
            self._state._amp_level = self._level
        if self._had_grad:
            core._set_has_grad(True)
