"""Writes a trained model as a Hugging Face folder with quantized weights."""

from __future__ import annotations

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_fp4.config.errors import ConfigError, check_choice, check_switch
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.writing import write_json
from paddle_fp4.exporting import extra_files, folder, lora_weights, plan, trained
from paddle_fp4.exporting.checkpoint_formats import FORMATS
from paddle_fp4.exporting.exporter import Exporter
from paddle_fp4.exporting.input_scales import InputScales
from paddle_fp4.integrations.reader.quantized import PEFT_FOLDER

__all__ = ["export"]

Place = str | os.PathLike[str]


def export(
    model: paddle.nn.Layer | Place,
    output_dir: Place,
    recipe: Recipe | str | None = None,
    *,
    base: Place | None = None,
    tokenizer: Place | None = None,
    vllm: bool = False,
    overwrite: bool = False,
    activations: bool = False,
    format: str = "compressed-tensors",
    keep_adapter: bool = False,
) -> dict[str, Any]:
    """Export a Llama, ERNIE 4.5, Qwen2 or Qwen3: the model itself, its folder, or its Hugging Face name.

    With no `recipe`, each layer takes the one that it was trained with. `base` is an adapter's base model,
    and `tokenizer` a folder to take one from. `keep_adapter` writes an adapter beside the quantized base,
    unmerged. `vllm` gives up exactness, size or transformers where vLLM needs that.
    `activations` adds the input scales that `nvfp4_qat` recorded, as the `format` "modelopt" always does.
    Returns what `paddle-fp4 export --json` prints, and logs its notes as warnings.
    """
    for name, switch in (("vllm", vllm), ("activations", activations), ("keep_adapter", keep_adapter)):
        check_switch(name, switch)
    check_choice("format", format, tuple(FORMATS))
    options = (base, tokenizer, vllm, overwrite, activations, format)
    summary = write(model, output_dir, recipe, *options, keep_adapter=keep_adapter)
    for note in summary["notes"]:
        logging.getLogger("paddle_fp4").warning(note)
    return summary


def write(
    source: paddle.nn.Layer | Place,
    output_dir: Place,
    recipe: Recipe | str | None,
    base: Place | None,
    tokenizer: Place | None,
    vllm: bool,
    overwrite: bool,
    activations: bool,
    format: str,
    calibrate: Callable[[], Iterable[tuple[str, float]]] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    keep_adapter: bool = False,
) -> dict[str, Any]:
    target, asked = Path(output_dir).expanduser(), plan.recipe_keys(recipe)
    folder.check_unused(target, overwrite)
    model = _open(source, base)
    others = extra_files.Companions(model, tokenizer)
    folder.check_unused(target, overwrite, others.folders)
    recipes, warnings = plan.choose_recipes(model, asked)
    if keep_adapter and not lora_weights.adapted_linears(model):
        raise ConfigError("--keep-adapter is for a LoRA adapter, and this model has none. Leave it out.")
    # FastDeploy always quantizes the inputs.
    inputs = InputScales(calibrate or model.amaxes) if activations or format == "modelopt" else None
    exporter = Exporter(model, recipes, FORMATS[format](), vllm, inputs, keep_adapter)

    def batches() -> Iterator[dict[str, np.ndarray]]:
        for batch in exporter.batches():
            yield batch
            progress(len(exporter.formats), total)

    total = sum(len(linear.parts) for linear in model.linears.values())
    with folder.staged(target, overwrite) as staging:
        warnings += others.write(staging)
        folder.check_room(staging, target)  # before the long part
        size = folder.write_weights(staging, batches())
        if keep_adapter:
            size += lora_weights.write_peft(model, exporter.factors, staging, target)
        write_json(staging / "config.json", others.config(_config(model, exporter)))
    return {
        "output_dir": str(target),
        "bytes": size,
        "unquantized_bytes": _count_values(model) * exporter.dtype.itemsize,
        "dtype": exporter.dtype.name,
        "layers": dict(Counter(exporter.formats.values())),
        "adapter": str(target / PEFT_FOLDER) if keep_adapter else None,
        "adapter_share": exporter.survival.share,
        "notes": [*model.notes, *warnings, *exporter.notes()],
    }


def _count_values(model: trained.Trained) -> int:
    count = sum(map(math.prod, model.architecture.other_shapes().values()))
    for linear in model.linears.values():
        count += sum(
            len(rows) * (linear.inputs + (f"{n}.bias" in model.tensors)) for n, rows in linear.parts.items()
        )
    return count


def _config(model: trained.Trained, exporter: Exporter) -> dict[str, Any]:
    config = {
        key: value for key, value in model.config.items() if key not in ("dtype", "quantization_config")
    }
    config["torch_dtype"] = exporter.dtype.name
    quantization = exporter.quantization_config()
    return config | {"quantization_config": quantization} if quantization else config


def _open(source: paddle.nn.Layer | Place, base: Place | None) -> trained.Trained:
    if isinstance(source, str | os.PathLike):
        return trained.from_folder(os.fspath(source), None if base is None else os.fspath(base))
    if not isinstance(source, paddle.nn.Layer):
        raise TypeError(
            f"model is a {type(source).__name__}. It must be a paddle.nn.Layer, a folder or a name."
        )
    if base is not None:
        raise ConfigError("base= is for a saved adapter. A model in memory holds its own base.")
    return trained.from_layer(source)
