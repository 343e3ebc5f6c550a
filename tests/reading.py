"""Folders of models as users have them, and their losses in `inspect` and in transformers."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.exporting.folders import make_model

TEXT = "A list is a mutable sequence, and a tuple is one that cannot change. " * 20
TOKENS = list(TEXT.encode()[:64])
# How a byte-level BPE writes each byte.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
LETTERS = [chr(byte if byte in _PRINTABLE else 256 + _OTHERS.index(byte)) for byte in range(256)]

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"rope_type": "llama3", "original_max_position_embeddings": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
# For each: the family, its keys, and the name by which PaddleNLP refuses it.
SETTINGS = {
    "plain": ("llama", {}, None),
    "older base": ("llama", {"rope_theta": 50.0}, None),
    "newer base": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, None),
    "both bases": ("qwen2", {"rope_theta": 1e4, "rope_parameters": {"rope_theta": 50.0}}, None),
    "older linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}, None),
    "newer llama3": ("llama", {"rope_parameters": _LLAMA3 | {"rope_theta": 50.0}}, None),
    "epsilon": ("qwen2", {"rms_norm_eps": 0.01}, None),
    "qwen2's activation": ("qwen2", {"hidden_act": "relu"}, None),
    "unused window": ("qwen2", _WINDOW | {"use_sliding_window": False}, None),
    "padding token": ("llama", {"pad_token_id": ord(" ")}, None),
    "keys of PaddleNLP's": ("llama", {"alibi": True, "rope_scaling_type": "ntk"}, None),
    "qwen2's linear": ("qwen2", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, "linear"),
    "yarn": ("qwen2", {"rope_scaling": _YARN}, "yarn"),
    "dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    "llama's activation": ("llama", {"hidden_act": "relu"}, "hidden_act='relu'"),
    "window": ("qwen2", _WINDOW, "sliding_window=8"),
    "attention biases": ("llama", {"attention_bias": True}, "attention_bias"),
    "mlp biases": ("llama", {"mlp_bias": True}, "mlp_bias"),
    "narrow heads": ("qwen2", {"head_dim": 8}, "head_dim=8"),
    "ernie's defaults": ("ernie4_5", {"head_dim": 16, "tie_word_embeddings": True}, "ernie4_5"),
    "qwen3": ("qwen3", {"head_dim": 16} | _WINDOW, "qwen3"),
}


def write(folder, tensors, name="model.safetensors"):
    save_file(tensors, folder / name, metadata={"format": "pt"})


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    write(folder, tensors)


def make_with(folder, family, keys):
    """A model with the tensors that these keys call for."""
    tensors, generator = make_model(folder, family, **keys), np.random.default_rng(1)
    for name, weight in list(tensors.items()):
        if "_proj" in name and keys.get("attention_bias" if "attn" in name else "mlp_bias"):
            tensors[name.replace("weight", "bias")] = generator.normal(0, 0.3, len(weight)).astype("f4")
        if "attn" in name and keys.get("head_dim") == 8:
            tensors[name] = np.split(weight, 2, axis=int("o_proj" in name))[0].copy()
    write(folder, tensors)
    return folder


def make_layouts(root):
    """Models whose files are laid out in other ways."""
    tensors = make_model(root / "shards", "llama")
    (root / "shards/model.safetensors").unlink()
    files = ["model.safetensors-00001-of-00002.safetensors", "parts/second.safetensors"]
    places = {name: files[number % 2] for number, name in enumerate(tensors)}
    (root / "shards/parts").mkdir()
    for file in files:
        write(root / "shards", {name: tensors[name] for name in tensors if places[name] == file}, file)
    write(root / "shards", {name: 0 * t for name, t in tensors.items()}, "model-00001-of-00001.safetensors")
    (root / "shards/model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places})
    )

    save_file(make_model(root / "no label", "llama"), root / "no label/model.safetensors")
    for name in ("tied", "head alone"):
        make_model(root / name, "llama", tie_word_embeddings=True)
    edit_tensors(
        root / "head alone", lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")})
    )
    return {name: root / name for name in ("shards", "no label", "tied", "head alone")}


def byte_tokenizer(letters=LETTERS, first=None):
    """`first` is the token that it puts before each prompt. It then puts another after it."""
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if first is not None:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("<s>", first), ("</s>", 2)]
        )
    return tokenizer


def inspect_each(cases, scratch):
    """The JSON or the error of `paddle-fp4 inspect` for each list of arguments, in this one process."""
    import contextlib
    import importlib
    import io
    from unittest import mock

    from paddle_fp4.cli import main, ranks
    from paddle_fp4.cli.tasks import Worker

    def run_here(task, payload):
        return importlib.import_module(f"paddle_fp4.cli.tasks.{task}").run(payload, Worker(0, scratch))

    (text := Path(scratch, "text.txt")).write_text(TEXT)
    results = {}
    for name, arguments in cases.items():
        output, errors = io.StringIO(), io.StringIO()
        words = ["inspect", "--data", str(text), "--recipes", "off", "--json", *map(str, arguments)]
        with (
            mock.patch.object(ranks, "run_task", run_here),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(errors),
        ):
            status = main(words)
        results[name] = errors.getvalue().splitlines()[-1] if status == 2 else json.loads(output.getvalue())
    return results


def loss_of(result):
    assert isinstance(result, dict), result
    return result["recipes"]["off"]["loss"]


def losses_in_transformers(cases):
    """For each folder and its tokens."""
    import os

    import peft
    import torch
    import transformers

    def loss(folder, tokens):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokens = torch.tensor([tokens])
        model(tokens)  # which unpacks an export's weights
        torch.nn.Module.float(model)
        if os.path.isdir(f"{folder}/adapter"):
            model = peft.PeftModel.from_pretrained(model, f"{folder}/adapter")
        return model(tokens, labels=tokens).loss.item()

    return {name: loss(*case) for name, case in cases.items()}
