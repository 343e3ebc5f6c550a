"""Writes a trained model as a Hugging Face folder with quantized weights.

`trained` reads the model and its recipe records, `plan` chooses each layer's format, `encoder` quantizes,
`exporter` adapts the result to what servers can read, and `folder` writes it.
"""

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

StrPath = str | os.PathLike[str]


def export(
    model: paddle.nn.Layer | StrPath,
    output_dir: StrPath,
    recipe: Recipe | str | None = None,
    *,
    base: StrPath | None = None,
    tokenizer: StrPath | None = None,
    vllm: bool = False,
    overwrite: bool = False,
    activations: bool = False,
    format: str = "compressed-tensors",
    keep_adapter: bool = False,
) -> dict[str, Any]:
    """Write a model's quantized weights as a folder that transformers, vLLM or FastDeploy loads.

    It takes Llama, ERNIE 4.5, Qwen2, Qwen3, ERNIE 4.5 MoE and Qwen3-MoE. Notes on the result, such as layers
    that could not be stored exactly, are logged as warnings.

    Args:
        model: A model's or a LoRA adapter's folder, a Hugging Face name, or a PaddleNLP or PaddleFormers
            model in memory that is neither split over ranks nor frozen.
        output_dir: A new or empty folder.
        recipe: A `Recipe`, or its text, such as "nvfp4_qat" or "fp8:skip=down_proj". By default each layer
            takes the recipe that it was trained with.
        base: A saved adapter's base model. By default, the one that the adapter names.
        tokenizer: A folder to take the tokenizer and the chat templates from.
        vllm: Change what vLLM would refuse, at a cost in exactness, in size or in loading with transformers.
        overwrite: Replace an earlier export in `output_dir`. No other file is ever replaced.
        activations: Add the input scales that training under `nvfp4_qat` recorded.
        format: "compressed-tensors", or "modelopt" for FastDeploy, which always has input scales.
        keep_adapter: Write the quantized base model with a PEFT adapter beside it, instead of merging them.

    Returns:
        What `paddle-fp4 export --json` prints: `output_dir`, `bytes`, `unquantized_bytes`, `dtype`, the count
        of `layers` in each format, `adapter`, `adapter_share` and `notes`.

    Raises:
        ValueError: If the model can't be read or exported so, or the folder is in use. Nothing is changed.

    Example:
        >>> summary = fp4.export("runs/mine", "served", recipe="nvfp4_qat")  # doctest: +SKIP
        >>> summary["layers"]  # doctest: +SKIP
        {'nvfp4': 28}
    """
    for name, switch in (("vllm", vllm), ("activations", activations), ("keep_adapter", keep_adapter)):
        check_switch(name, switch)
    check_choice("format", format, tuple(FORMATS))
    summary = write(
        model,
        output_dir,
        recipe,
        base=base,
        tokenizer=tokenizer,
        vllm=vllm,
        overwrite=overwrite,
        activations=activations,
        format=format,
        keep_adapter=keep_adapter,
    )
    for note in summary["notes"]:
        logging.getLogger("paddle_fp4").warning(note)
    return summary


def write(
    source: paddle.nn.Layer | StrPath,
    output_dir: StrPath,
    recipe: Recipe | str | None,
    *,
    base: StrPath | None,
    tokenizer: StrPath | None,
    vllm: bool,
    overwrite: bool,
    activations: bool,
    format: str,
    keep_adapter: bool = False,
    calibrate: Callable[[], Iterable[tuple[str, float]]] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """`export`, with two additions for the command.

    `calibrate` returns each layer's input amax, in place of training's record. `progress` is told how many
    layers are done, and how many there are.
    """
    target, asked = Path(output_dir).expanduser(), plan.recipe_keys(recipe)
    folder.check_unused(target, overwrite)
    model = _open(source, base)
    extra = extra_files.ExtraFiles(model, tokenizer)
    folder.check_unused(target, overwrite, extra.folders)
    recipes, warnings = plan.choose_recipes(model, asked)
    if keep_adapter and not lora_weights.adapted_linears(model):
        raise ConfigError("--keep-adapter is for a LoRA adapter, and this model has none. Leave it out.")
    # FastDeploy always quantizes the inputs.
    inputs = InputScales(calibrate or model.amaxes) if activations or format == "modelopt" else None
    exporter = Exporter(
        model, recipes, FORMATS[format](), vllm=vllm, inputs=inputs, keep_adapter=keep_adapter
    )
    total = sum(len(linear.parts) for linear in model.linears.values())

    def batches() -> Iterator[dict[str, np.ndarray]]:
        for batch in exporter.batches():
            yield batch
            progress(len(exporter.formats), total)

    with folder.staged(target, overwrite) as staging:
        warnings += extra.write(staging)
        folder.check_replaceable(staging, target)  # Fail now, not after quantizing.
        size = folder.write_weights(staging, batches())
        if keep_adapter:
            size += lora_weights.write_peft(model, exporter.rescalings, staging, target)
        write_json(staging / "config.json", extra.config(_config(model, exporter)))
    return {
        "output_dir": str(target),
        "bytes": size,
        "unquantized_bytes": _count_values(model) * exporter.dtype.itemsize,
        "dtype": exporter.dtype.name,
        "layers": dict(Counter(exporter.formats.values())),
        "adapter": str(target / PEFT_FOLDER) if keep_adapter else None,
        "adapter_share": exporter.retention.share,
        "notes": [*model.notes, *warnings, *exporter.notes()],
    }


def _count_values(model: trained.TrainedModel) -> int:
    """The number of the model's parameters, without its adapter's."""
    count = sum(map(math.prod, model.architecture.other_shapes().values()))
    for linear in model.linears.values():
        for name, rows in linear.parts.items():
            count += len(rows) * linear.inputs
            if f"{name}.bias" in model.tensors:
                count += len(rows)
    return count


def _config(model: trained.TrainedModel, exporter: Exporter) -> dict[str, Any]:
    config = {
        key: value for key, value in model.config.items() if key not in ("dtype", "quantization_config")
    }
    config["torch_dtype"] = exporter.dtype.name
    quantization = exporter.quantization_config()
    return config | {"quantization_config": quantization} if quantization else config


def _open(source: paddle.nn.Layer | StrPath, base: StrPath | None) -> trained.TrainedModel:
    if isinstance(source, str | os.PathLike):
        return trained.from_folder(os.fspath(source), None if base is None else os.fspath(base))
    if not isinstance(source, paddle.nn.Layer):
        raise TypeError(
            f"model is a {type(source).__name__}. It must be a paddle.nn.Layer, a folder or a name."
        )
    if base is not None:
        raise ConfigError("base= is for a saved adapter. A model in memory holds its own base.")
    return trained.from_layer(source)
