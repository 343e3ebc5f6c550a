"""`Ops` on Paddle tensors: a single op through its custom op, and a layer's steps through their program."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import paddle

from paddle_fp4.core import devices
from paddle_fp4.core.library import NativeRunner, native
from paddle_fp4.ops.binding import load_binding
from paddle_fp4.ops.portable import PortableOps
from paddle_fp4.paddle_api import kernels


class NativeOps(NativeRunner, PortableOps):
    """The native kernels. Paddle's matmul is used on a CPU with no oneDNN, and on a GPU if it is faster."""

    def __init__(self, device: str) -> None:
        self.description = devices.load_cpu() if device == "cpu" else devices.load_cuda()
        super().__init__(device, load_binding())
        self.groups_experts = self.own_gemm = device == "cuda" or bool(devices.find_onednn())

    def delegates(self, op: str, inputs: Mapping[str, object], options: Mapping[str, object]) -> bool:
        if op != "gemm":
            return False
        if not self.own_gemm:
            return True
        # Paddle's matmul is faster on unquantized operands, but can't add into a tensor in place.
        scales = inputs.get("a_scales"), inputs.get("b_scales")
        encodings = options.get("a_encoding"), options.get("b_encoding")
        is_unquantized = all(value is None for value in scales + encodings)
        return self.device == "cuda" and is_unquantized and not options.get("in_place")

    def run(
        self, op: str, inputs: Mapping[str, paddle.Tensor | None], **options: object
    ) -> dict[str, paddle.Tensor]:
        if self.delegates(op, inputs, options):
            return PortableOps.run(self, op, inputs, **options)
        # Paddle would turn a CommError, or Ctrl-C during a wait, into an error of its own.
        if "group" in options:
            return super().run(op, inputs, **options)
        return run_custom_op(op, inputs, options)

    def __reduce__(self) -> tuple[object, ...]:
        return native_ops, (self.device,)


@cache
def native_ops(device: str) -> NativeOps:
    """Return the one NativeOps for "cpu" or "cuda"."""
    return NativeOps(device)


def run_custom_op(
    op: str, inputs: Mapping[str, paddle.Tensor | None], options: Mapping[str, object]
) -> dict[str, paddle.Tensor]:
    """Run `fp4_<op>`, or add it to the static graph. It marks an unused output with the dtype bool."""
    input_names, output_names = native().signature(op)
    if unknown := [name for name, tensor in inputs.items() if tensor is not None and name not in input_names]:
        raise ValueError(f"fp4_{op}: there is no input named {unknown[0]}. It has: {' '.join(input_names)}.")
    values = ((name, int(value) if isinstance(value, bool) else value) for name, value in options.items())
    text = " ".join(f"{name}={value}" for name, value in values if value is not None)
    outputs = kernels.run_custom_op(f"fp4_{op}", *map(inputs.get, input_names), text)
    return {name: t for name, t in zip(output_names, outputs, strict=True) if t.dtype != paddle.bool}
