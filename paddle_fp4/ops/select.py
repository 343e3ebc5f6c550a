"""Chooses the kernels for a tensor's device, and says why when they are not the native ones."""

from __future__ import annotations

import logging
import os
from functools import cache

import paddle

from paddle_fp4.config.errors import check_choice
from paddle_fp4.core.library import NativeUnavailableError
from paddle_fp4.core.operand import TensorCoreFormats, multiplies
from paddle_fp4.ops.native import NativeOps, native_ops
from paddle_fp4.ops.portable import PortableOps

_log = logging.getLogger("paddle_fp4")
_KERNEL_CHOICES = ("auto", "native", "portable")


def ops_for(tensor: paddle.Tensor) -> PortableOps:
    """Return the ops for the tensor's device: the native ones if they can run there, else the portable."""
    place = tensor.place
    device = "cpu" if place.is_cpu_place() else "gpu" if place.is_gpu_place() else "other"
    return _choose(device, _requested_kernels())


def ops_on(device: str) -> PortableOps:
    """Return the ops for a device's name, such as "gpu:0"."""
    kind = device.partition(":")[0]
    return _choose(kind if kind in ("cpu", "gpu") else "other", _requested_kernels())


def accelerator() -> TensorCoreFormats | None:
    """Return the formats that the current device's tensor cores take, or None if it is the CPU."""
    device = paddle.get_device()
    return None if device == "cpu" else multiplies(ops_on(device))


def _requested_kernels() -> str:
    return os.environ.get("PADDLE_FP4_KERNELS") or "auto"


def _load(device: str) -> NativeOps:
    if device == "other":
        raise NativeUnavailableError("There are native kernels for CPUs and NVIDIA GPUs only.")
    return native_ops("cpu" if device == "cpu" else "cuda")


@cache
def _choose(device: str, kernels: str) -> PortableOps:
    check_choice("PADDLE_FP4_KERNELS", kernels, _KERNEL_CHOICES)
    if kernels == "portable":
        return PortableOps()
    try:
        ops = _load(device)
    except NativeUnavailableError as reason:
        if kernels == "native":
            raise
        _log.warning("paddle_fp4 uses its portable path, which is much slower. %s", reason)
        return PortableOps()
    if not ops.own_gemm:
        _log.warning("This build of Paddle has no oneDNN, so paddle_fp4 multiplies with paddle.matmul.")
    return ops


def describe() -> list[tuple[str, str]]:
    """Return, for each kind of device, the kernels in use or why the native ones are not."""
    kernels = _requested_kernels()
    check_choice("PADDLE_FP4_KERNELS", kernels, _KERNEL_CHOICES)
    rows = []
    for device, label in (("cpu", "CPU"), ("gpu", "GPU"), ("other", "NPU and others")):
        if device == "gpu" and not paddle.is_compiled_with_cuda():
            rows.append((label, "not used: this build of Paddle has no CUDA"))
        elif kernels == "portable":
            rows.append((label, "portable: PADDLE_FP4_KERNELS=portable"))
        else:
            try:
                rows.append((label, f"native: {_load(device).description}"))
            except NativeUnavailableError as reason:
                rows.append((label, f"portable: {reason}"))
    return rows
