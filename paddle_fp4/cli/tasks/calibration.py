"""The work of `export --data`: finds each linear's input amax on a text, for the export's input scales."""

from __future__ import annotations

from typing import Any

import paddle

from paddle_fp4.cli.tasks import Worker
from paddle_fp4.cli.tasks.inference import InferenceModel
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations.convert import convert_under
from paddle_fp4.integrations.trainer.record import input_amaxes_of
from paddle_fp4.nn.base import QuantizedLinear

_WINDOW = 512


def run(request: dict[str, Any], worker: Worker) -> dict[str, float]:
    worker.progress("loading the model")
    source = InferenceModel(request)
    length = min(_WINDOW, source.config.max_position_embeddings)
    text = source.read_text(request["data"], request["tokens"])
    model = source.build(length)
    convert_under(Settings(recipe=PRESETS["nvfp4_qat"]), model)
    for layer in model.sublayers():
        layer.training = isinstance(layer, QuantizedLinear)  # It records amaxes only in training mode.
    tokens = min(len(text.tokens), request["tokens"])
    step = text.text_length(length)
    for start in range(0, tokens, step):
        stop = min(start + step, tokens)
        window = text.prompt(start, len(text.prompt_start) + stop - start)
        with paddle.no_grad():
            model(paddle.to_tensor(window.tokens[None]), return_dict=True)
        worker.progress("calibrating on token", stop, tokens)
    return input_amaxes_of(model)
