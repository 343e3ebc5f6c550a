"""The native ops on torch's buffers, for hosts that have a GPU and no Paddle."""

import torch

from paddle_fp4.core.devices import load_cpu, load_cuda
from paddle_fp4.core.library import BufferOps


class TorchOps(BufferOps):
    def __init__(self, device="cuda"):
        super().__init__(device)
        self.description = load_cuda() if device == "cuda" else load_cpu()

    def dtype(self, array):
        return str(array.dtype).removeprefix("torch.")

    def empty(self, shape, dtype):
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def address(self, array):
        return array.data_ptr()

    def stream(self):
        return torch.cuda.current_stream().cuda_stream if self.device == "cuda" else 0
