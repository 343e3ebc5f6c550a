"""Stands in for Ascend's package on the simulated device."""

from . import npu

__all__ = ["npu"]
