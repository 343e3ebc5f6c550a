"""Ops that run each call on the CPU and on a device, and assert that the results agree."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from harness.guarded import GuardedOps
from harness.numpy_ops import NumpyOps

Arrays = dict[str, np.ndarray]

# Hopper's epilogue multiplies a weight by its scale's reciprocal. That may move it by two steps of fp32,
# and where DGE's slope is steepest, each step moves the slope by 2e-5 of itself.
FAST_DGE_ERROR = 5e-5


class Mirror(NumpyOps):
    """Returns the CPU's outputs, so that in a chain of calls both sides always get the same inputs."""

    def __init__(self, other: GuardedOps) -> None:
        super().__init__()
        self.other = other
        self.calls = 0

    def run(self, op: str, inputs: Mapping[str, Any], **options: Any) -> Arrays:
        self.calls += 1
        # The device goes first, because a call in place changes the CPU's input.
        actual = self.run_on_device(op, inputs, **options)
        on_cpu = super().run(op, inputs, **options)
        given = {name: (array.dtype.name, array.shape) for name, array in inputs.items() if array is not None}
        compared = on_cpu | ({"out": inputs["addend"]} if options.get("in_place") else {})
        if "records" in on_cpu:
            dense = super().run(op, inputs, **options | {"as_records": False})
            actual, compared = (
                outputs | {"records": without_padding(outputs["records"], dense)}
                for outputs in (actual, compared)
            )
        for name, expected in sort_outliers(compared, options).items():
            label = f"{name} of {op} with {given}, {options}"
            if op == "gemm":
                assert_close(actual[name], expected, self.gemm_tolerance(inputs, options), label)
            elif name == "column_sums":
                assert_close(actual[name], expected, 1e-5, label)
            else:
                assert_same_bits(actual[name], expected, label)
        return on_cpu

    def run_on_device(self, op: str, inputs: Mapping[str, Any], **options: Any) -> Arrays:
        placed = {name: self.other.upload(array) for name, array in inputs.items() if array is not None}
        outputs = self.other.run(op, placed, **options)
        self.other.check_margins()
        if options.get("in_place"):
            outputs = {"out": placed["addend"]}
        return sort_outliers({name: self.other.download(array) for name, array in outputs.items()}, options)

    def gemm_tolerance(self, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> float:
        # Rounding errors add up as a random walk. Hopper keeps about 13 fraction bits in FP8 sums.
        in_fp8 = self.other.has_fp8_sums and options.get("a_encoding") and options.get("b_encoding")
        sums = 2.0 ** (-13 if in_fp8 else -21) * (8 + options["depth"] ** 0.5)
        may_use_tma = options.get("a_encoding") or inputs["a"].dtype.name == "bfloat16"
        return sums + (FAST_DGE_ERROR if may_use_tma and inputs.get("dge_weight") is not None else 0)


def without_padding(records: np.ndarray, dense: Arrays) -> np.ndarray:
    """Return the records' bytes without their padding. Each field of a row starts on a multiple of 4."""
    kept: list[int] = []
    start = 0
    for name in ("codes", "scales", "bounds", "folded_scales", "outlier_value", "outlier_index"):
        if name in dense:
            size = dense[name].itemsize * math.prod(dense[name].shape[1:])
            kept += range(start, start + size)
            start += size + -size % 4
    return records.view(np.uint8)[:, kept]


def sort_outliers(outputs: Arrays, options: Mapping[str, Any]) -> Arrays:
    """A row's outliers come in column order. Those of other groups may come in any."""
    if "outlier_index" not in outputs or options["granularity"] == "token":
        return outputs
    order = np.argsort(outputs["outlier_index"], axis=1, kind="stable")
    names = ("outlier_index", "outlier_value")
    return outputs | {name: np.take_along_axis(outputs[name], order, axis=1) for name in names}


def assert_same_bits(actual: np.ndarray, expected: np.ndarray, label: str) -> None:
    """Only the payload of a NaN may differ."""
    bits = f"u{expected.itemsize}"
    differs = actual.view(bits) != expected.view(bits)
    if "float" in expected.dtype.name:
        with np.errstate(invalid="ignore"):
            differs &= ~(np.isnan(actual) & np.isnan(expected))
    assert not differs.any(), (
        f"{label}: {differs.sum()} of {differs.size} differ, from {np.argwhere(differs)[0]}: "
        f"{actual[differs][:8]} for {expected[differs][:8]}"
    )


def assert_close(actual: np.ndarray, expected: np.ndarray, tolerance: float, label: str) -> None:
    """Within `tolerance` of the largest value, and one step of the output's dtype."""
    limits = ml_dtypes.finfo(expected.dtype)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    slack = tolerance * largest + float(limits.smallest_subnormal)
    np.testing.assert_allclose(actual, expected, rtol=float(limits.eps), atol=slack, err_msg=label)
