"""Run with transformers, not Paddle: loads each folder of a job, and adds its loss and its unmatched keys."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def linear_through_fp32(x, weight, bias=None, stock=torch.nn.functional.linear):
    """A bf16 GEMM sums in fp32 too, but torch's is eight times slower on a CPU without bf16 instructions."""
    return stock(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def main(path):
    job = json.loads(Path(path).read_text())
    if job["length"] > 1024:
        torch.nn.functional.linear = linear_through_fp32
    for case in job["cases"]:
        model, loading = AutoModelForCausalLM.from_pretrained(case["export"], output_loading_info=True)
        case["unmatched"] = {kind: sorted(map(str, keys)) for kind, keys in loading.items() if keys}
        tokens = AutoTokenizer.from_pretrained(case["export"])(
            job["text"], add_special_tokens=False
        ).input_ids
        case["their_tokens"] = tokens[: job["length"]]
        batch = torch.tensor([case["their_tokens"]])
        with torch.no_grad():
            case["their_loss"] = model(batch, labels=batch).loss.item()
    Path(path).write_text(json.dumps(job))
