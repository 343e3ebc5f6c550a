"""Adds each case's loss in PaddleNLP's stock layers, which hold the weights that training multiplies."""

import json
import sys
import tempfile
from pathlib import Path

import paddle

from paddle_fp4.cli.tasks import models
from paddle_fp4.core.recipe import parse
from paddle_fp4.core.selection import matches
from paddle_fp4.core.weight import quantize_weight
from paddle_fp4.ops import ops_for

job, loaded = json.loads(Path(sys.argv[1]).read_text()), {}
for case in job["cases"]:
    source = case["model"]
    if source not in loaded:
        with tempfile.TemporaryDirectory() as folder:
            if is_torch := models.has_torch_weights(source):
                models.save_converted_model(Path(folder), source)
            model = models.load_model(folder if is_torch else source, job["length"])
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
    case["our_tokens"] = list(models.load_encoder(source)(job["text"]))[: job["length"]]
    tokens = paddle.to_tensor(case["our_tokens"])
    model.eval()
    with paddle.no_grad():
        logits = model(tokens[None], return_dict=True).logits[0, :-1]
    case["our_loss"] = paddle.nn.functional.cross_entropy(logits, tokens[1:]).item()
Path(sys.argv[1]).write_text(json.dumps(job))
