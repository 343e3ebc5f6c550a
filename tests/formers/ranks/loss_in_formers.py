"""Adds each case's loss in PaddleFormers' stock layers, which hold the weights that training multiplies."""

import json
import sys
from pathlib import Path

import paddle
from paddleformers.peft import LoRAModel
from paddleformers.transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from paddle_fp4.exporting import export
from tests.exporting.folders import as_trained
from tests.formers.qwen3 import run_without_paddlefleet

run_without_paddlefleet()
job = json.loads(Path(sys.argv[1]).read_text())
for case in job["cases"]:
    config = AutoConfig.from_pretrained(case["model"], dtype="float32")
    config._attn_implementation, config.fd_fallback = "eager", False
    model = AutoModelForCausalLM.from_pretrained(case["model"], config=config)
    if "adapter" in case:
        model = LoRAModel.from_pretrained(model, case["adapter"]).model
    if "export_from_memory" in case:
        export(model, case["export_from_memory"], case["recipe"])
    for name, layer in model.named_sublayers():
        if isinstance(layer, paddle.nn.Linear) and name.endswith("_proj") and case["recipe"] != "off":
            weight = as_trained(f"{name}.weight", layer.weight.numpy().T, case["recipe"])
            layer.weight.set_value(weight.T.astype("float32").copy())
    tokenizer = AutoTokenizer.from_pretrained(case["model"])
    case["our_tokens"] = tokenizer(job["text"], add_special_tokens=False)["input_ids"][: job["length"]]
    tokens = paddle.to_tensor(case["our_tokens"])
    model.eval()
    with paddle.no_grad():
        logits = model(tokens[None], return_dict=True).logits[0, :-1]
    case["our_loss"] = paddle.nn.functional.cross_entropy(logits, tokens[1:]).item()
Path(sys.argv[1]).write_text(json.dumps(job))
