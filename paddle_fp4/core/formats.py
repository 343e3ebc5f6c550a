"""How one tensor is quantized, and which combinations of options exist."""

from __future__ import annotations

from dataclasses import dataclass

from paddle_fp4.config.errors import check_choice, check_clip, check_switch

FORMATS = ("e2m1", "e1m2", "e4m3", "e5m2", "mxfp4", "nvfp4")
FP8_FORMATS = ("e4m3", "e5m2")
BLOCK_WIDTHS = {"mxfp4": 32, "nvfp4": 16}
ROUNDINGS = ("nearest_even", "nearest_up", "stochastic")

# The first of each is the default.
_SCALINGS = {"mxfp4": ("floor", "rceil"), "nvfp4": ("exact", "pow2", "mse")}
_GRANULARITIES = {"mxfp4": ("block",), "nvfp4": ("block", "tile")}


@dataclass(frozen=True)
class Spec:
    """How one tensor is quantized. `paddle_fp4.quantize` describes the first six fields."""

    format: str
    granularity: str
    scaling: str = "exact"
    rounding: str = "nearest_even"
    clip: float | None = None
    compensate: bool = True
    delayed: bool = False  # the scale comes from an amax history
    saturates: bool = False  # a delayed scale is kept even if values overflow it, as in MS-AMP
    records_amax: bool = False  # keep the largest amax, from which an export takes a server's fixed scale

    @classmethod
    def checked(
        cls,
        format: str,
        granularity: str,
        scaling: str | None,
        rounding: str,
        clip: float | None,
        compensate: bool,
    ) -> Spec:
        """Build a spec from a user's arguments."""
        check_choice("format", format, FORMATS)
        scalings = _SCALINGS.get(format, ("exact", "pow2"))
        scaling = scalings[0] if scaling is None else scaling
        if format in BLOCK_WIDTHS and granularity == "token":
            granularity = "block"  # "token" is the default argument, and blocks lie within a token
        granularities = _GRANULARITIES.get(format, ("token", "tensor", "channel"))
        check_choice("granularity", granularity, granularities, f" for {format}")
        check_choice("scaling", scaling, scalings, f" for {format}")
        if scaling == "mse":
            check_choice("granularity", granularity, ("block",), " for scaling='mse'")
        check_choice("rounding", rounding, ROUNDINGS)
        check_switch("compensate", compensate)
        if clip is not None:
            check_clip(clip)
            if format in BLOCK_WIDTHS and clip != 1:
                raise ValueError(
                    f"clip={clip} does not apply to {format}, whose block scales already confine outliers. "
                    "Leave clip out, or use e2m1."
                )
        return cls(format, granularity, scaling, rounding, clip, bool(compensate))

    @property
    def has_history(self) -> bool:
        return self.delayed or self.records_amax

    @property
    def has_tensor_scale(self) -> bool:
        return self.granularity == "tensor" or self.format == "nvfp4"

    def clamp_counts(self, rows: int, cols: int) -> tuple[int, int]:
        """Return how many of a group's sorted values lie below its low bound, and above its high one."""
        if self.clip is None:
            return 0, 0
        size = {"token": cols, "channel": rows}.get(self.granularity, rows * cols)
        if size == 0:
            return 0, 0
        low_index = int((1 - self.clip) * size)
        high_index = min(int(self.clip * size), size - 1)
        return low_index, size - 1 - high_index
