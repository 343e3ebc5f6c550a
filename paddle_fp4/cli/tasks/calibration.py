"""Finds the largest input of each linear on a text, from which an export takes a server's scales."""

from __future__ import annotations

from typing import Any

import paddle

from paddle_fp4.cli import inputs
from paddle_fp4.cli.tasks import corpus, loaders
from paddle_fp4.cli.worker import Worker
from paddle_fp4.config.settings import Settings
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.core.selection import Selection
from paddle_fp4.integrations.trainer.input_record import amaxes_of
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.convert import convert_under

_WINDOW = 512


def run(request: dict[str, Any], worker: Worker) -> dict[str, float]:
    worker.progress("loading the model")
    models, folder = loaders.of(request["library"]), request["base"] or request["model"]
    length = min(_WINDOW, models.longest_sequence(folder))
    text = corpus.tokenize(
        inputs.read_passages(request["data"]), models.load_encoder(folder), request["tokens"]
    )
    model = models.load_whole(request["model"], request["base"], length, worker.scratch)
    convert_under(Settings(), model, Selection(PRESETS["nvfp4_qat"]))
    model.eval()
    for layer in model.sublayers():
        layer.training = isinstance(layer, QuantizedLinear)  # which records only while it trains
    tokens = min(len(text.tokens), request["tokens"])
    for start in range(0, tokens, length):
        stop = min(start + length, tokens)
        with paddle.no_grad():
            model(paddle.to_tensor(text.window(start, stop)[:1]), return_dict=True)
        worker.progress("calibrating on token", stop, tokens)
    return amaxes_of(model)
