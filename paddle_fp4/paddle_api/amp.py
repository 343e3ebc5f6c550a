"""Paddle's auto_cast state. `paddle.amp.auto_cast(False)` would cost more than a small kernel."""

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
    low, (white, black) = state._amp_dtype, core._get_amp_op_list()
    one_op = bias is not None and not bias_comes_later and _linear_adds_bias_itself()
    product = "float32" if ("linear_v2" if one_op else "matmul_v2") in black else low
    if bias is None or one_op:
        return product, product
    if "elementwise_add" in black:
        return product, "float32"
    if "elementwise_add" in white or (level == _O2 and not state._use_promote):
        return product, low
    return product, "float32" if level == _OD or bias.dtype == paddle.float32 else product


class exact_ops:
    """Within it Paddle's ops run in the dtypes that they are given, and record no gradient."""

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
