"""Adds each case's loss in PaddleNLP's stock layers, which hold the weights that training multiplies."""

import json
import sys
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle

from paddle_fp4.cli.tasks import models
from paddle_fp4.config.libraries import PADDLENLP
from paddle_fp4.core.recipe import parse
from paddle_fp4.core.selection import matches
from paddle_fp4.core.weight import quantize_weight
from paddle_fp4.integrations.reader import tokenizer
from paddle_fp4.ops import ops_for
from tests.exporting.folders import read_tensors


def rounded_as_served(scale, _, inputs):
    """nvfp4 under an exported scale."""
    blocks = inputs[0].numpy().reshape(-1, 16)
    units = np.minimum(np.abs(blocks).max(1, keepdims=True) / 6 * scale, 448)
    units = units.astype(ml_dtypes.float8_e4m3fn).astype("float32") / scale
    codes = np.clip(blocks / np.where(units, units, 1), -6, 6).astype(ml_dtypes.float4_e2m1fn)
    return paddle.to_tensor(codes.astype("float32") * units).reshape(inputs[0].shape)


job, loaded = json.loads(Path(sys.argv[1]).read_text()), {}
for case in job["cases"]:
    source = case["model"]
    if source not in loaded:
        model = models.load_model(source, job["length"])
        linears = {n: x for n, x in model.named_sublayers() if isinstance(x, paddle.nn.Linear)}
        loaded[source] = model, linears, {name: layer.weight.clone() for name, layer in linears.items()}
    model, linears, masters = loaded[source]
    for name, layer in linears.items():
        recipe = next((r for key, r in case["overrides"].items() if matches(name, key)), case["recipe"])
        axis = 0 if name.endswith(("o_proj", "down_proj")) else 1
        shards = [shard.detach().contiguous() for shard in masters[name].split(case["ranks"], axis)]
        if recipe != "off":
            scheme = parse(recipe).scheme
            shards = [quantize_weight(ops_for(w), scheme, w, "float32")[0].dequantize() for w in shards]
        layer.weight.set_value(paddle.concat(shards, axis))
    encode = tokenizer.require([Path(source)], PADDLENLP, model.config.vocab_size).encode
    case["our_tokens"] = list(encode(job["text"]))[: job["length"]]
    tokens = paddle.to_tensor(case["our_tokens"])
    model.eval()
    hooks = [
        linears[name.replace("model.", "llama.").rpartition(".")[0]].register_forward_pre_hook(
            partial(rounded_as_served, scale)
        )
        for name, scale in read_tensors(case["export"]).items()
        if name.endswith("input_global_scale")
    ]
    with paddle.no_grad():
        logits = model(tokens[None], return_dict=True).logits[0, :-1]
    case["our_loss"] = paddle.nn.functional.cross_entropy(logits, tokens[1:]).item()
    for hook in hooks:
        hook.remove()
Path(sys.argv[1]).write_text(json.dumps(job))
