"""An unsharded float32 model with its tokenizer, for the commands that run a model without training it.

For an export, the model also quantizes its inputs and applies its adapter, as a server would.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

from paddle_fp4.cli import inputs
from paddle_fp4.cli.tasks import corpus
from paddle_fp4.config.libraries import LIBRARIES
from paddle_fp4.integrations import model_files
from paddle_fp4.integrations.reader import building, tokenizer
from paddle_fp4.integrations.reader.quantized import LoraMatrices, ServingExtras
from paddle_fp4.integrations.reader.tokenizer import Tokenizer


class InferenceModel:
    def __init__(self, request: Mapping[str, Any]) -> None:
        """`request` is what `installed.locate_model` returns."""
        self.folder = request["model"]
        library = next(each for each in LIBRARIES if each.package == request["library"])
        self._builder = building.read(request["model"], request["base"], library)
        folders = [Path(folder) for folder in (request["model"], request["base"]) if folder]
        self._folders = [each for folder in folders for each in model_files.search_folders(folder)]
        self.config, self.served = self._builder.config, self._builder.served
        for note in self._builder.notes:
            logging.getLogger("paddle_fp4").warning(note)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer.require(self._folders, self._builder.library, self.config.vocab_size)

    def find_tokenizer(self) -> Tokenizer | None:
        return tokenizer.find(self._folders, self._builder.library, self.config.vocab_size)

    def read_text(self, path: str | None, limit: int) -> corpus.Corpus:
        encode, start = self.tokenizer.encode, self.tokenizer.prompt_start
        return corpus.tokenize(inputs.read_passages(path), encode, limit, start, self.config.vocab_size)

    def build(self, length: int) -> Any:
        """The model, for sequences of up to `length` tokens. An export computes what a server does."""
        corpus.check_length(length, self.config.max_position_embeddings)
        model = self._builder.build()
        if self.served:
            _run_as_served(model, self.served, self._builder.parts_of)
        model.eval()
        return model


_BLOCK, _LARGEST_CODE, _LARGEST_SCALE = 16, 6, 448

Rows = Mapping[str, np.ndarray]  # the rows that each of Hugging Face's linears has in a fused layer


def _run_as_served(model: Any, served: ServingExtras, parts_of: Callable[[str], Rows]) -> None:
    for name, layer in model.named_sublayers():
        parts = parts_of(name)
        # A server that fuses layers takes the largest of their scales.
        scales = [served.input_scales[part] for part in parts if part in served.input_scales]
        scale = max(scales, default=None)
        adapter_matrices = _fused_adapter(served.adapter, parts)
        if scale or adapter_matrices:
            vars(layer)["forward"] = partial(_served_forward, layer.forward, scale, adapter_matrices)


def _fused_adapter(adapter: Mapping[str, LoraMatrices], parts: Rows) -> tuple[Tensor, Tensor] | None:
    """The LoRA matrices of a layer's parts, concatenated as [in, rank] and [rank, out]."""
    downs, ups = [], []
    for part in filter(adapter.__contains__, parts):
        down, up = adapter[part]
        padded = np.zeros((sum(map(len, parts.values())), len(down)), np.float32)
        padded[parts[part]] = up
        downs.append(down)
        ups.append(padded.T)
    if not downs:
        return None
    return paddle.to_tensor(np.concatenate(downs).T.copy()), paddle.to_tensor(np.concatenate(ups))


def _served_forward(
    stock: Any, scale: float | None, adapter_matrices: tuple[Tensor, Tensor] | None, x: Tensor
) -> Tensor:
    y = stock(_fake_quantize(x, scale) if scale else x)
    if adapter_matrices is None:
        return y
    down, up = adapter_matrices
    return y + x @ down @ up  # The adapter reads the unquantized input.


def _fake_quantize(x: Tensor, scale: float) -> Tensor:
    """Round to NVFP4 under a fixed tensor scale. Values that are too large for that scale are clipped."""
    blocks = x.numpy().reshape(-1, _BLOCK)
    scales = np.abs(blocks).max(1, keepdims=True) / _LARGEST_CODE / scale
    units = np.minimum(scales, _LARGEST_SCALE).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale
    codes = np.clip(blocks / np.where(units, units, 1), -_LARGEST_CODE, _LARGEST_CODE)
    return paddle.to_tensor(codes.astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * units).reshape(x.shape)
