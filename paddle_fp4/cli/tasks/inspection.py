"""One forward pass a recipe for the loss, and one unquantized pass for every layer's SNR."""

from __future__ import annotations

import functools
import statistics
from typing import Any

import paddle

import paddle_fp4 as fp4
from paddle_fp4.cli import inputs
from paddle_fp4.cli.tasks import corpus, models
from paddle_fp4.cli.worker import Worker
from paddle_fp4.nlp import quality
from paddle_fp4.nlp.errors import ConfigError

_DEFAULT_TOKENS = 512


@paddle.no_grad()
def run(request: dict[str, Any], worker: Worker) -> dict[str, Any]:
    worker.progress("loading the model")
    folder = request["model"]
    wanted = request["tokens"] or min(
        _DEFAULT_TOKENS, models.read_model_config(folder).max_position_embeddings
    )
    text = corpus.tokenize(inputs.read_passages(request["data"]), models.load_encoder(folder), wanted)
    tokens, targets = paddle.to_tensor(text.window(0, wanted))
    if tokens.shape[0] < 2 or not (targets[1:] != corpus.IGNORED).any():
        raise ConfigError(
            f"nothing to predict in {tokens.shape[0]} token(s). Give more text, or raise --tokens."
        )
    if models.has_torch_weights(folder):
        models.save_converted_model(worker.scratch / "model", folder)
        folder = str(worker.scratch / "model")
    model = models.load_model(folder, tokens.shape[0])

    def loss() -> float:
        model.eval()
        output = model(tokens[None], return_dict=True).logits
        return paddle.nn.functional.cross_entropy(
            output[0, :-1], targets[1:], ignore_index=corpus.IGNORED
        ).item()

    recipes = {label: inputs.recipe_of(flags) for label, flags in request["variants"].items()}
    names = fp4.convert(model, "off").converted
    layers: list[dict[str, Any]] = []

    def measure(name: str, layer: Any, arguments: tuple[paddle.Tensor, ...]) -> None:
        snrs = quality.output_snrs(arguments[0], layer.weight, list(recipes.values()))
        layers.append({"name": name, "snr_db": dict(zip(recipes, snrs, strict=True))})
        worker.progress("SNR of layer", len(layers), len(names))

    by_name = dict(model.named_sublayers())
    hooks = [by_name[name].register_forward_pre_hook(functools.partial(measure, name)) for name in names]
    rows: dict[str, dict[str, float]] = {"off": {"loss": loss()}}
    for hook in hooks:
        hook.remove()
    for label, recipe in recipes.items():
        fp4.convert(model, recipe)
        snrs = [layer["snr_db"][label] for layer in layers]
        rows[label] = {"loss": loss(), "median_snr_db": statistics.median(snrs), "worst_snr_db": min(snrs)}
        worker.progress("loss under recipe", len(rows) - 1, len(recipes), label)
    return {"tokens": tokens.shape[0], "recipes": rows, "layers": layers}
