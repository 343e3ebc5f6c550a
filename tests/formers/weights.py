"""What an export of a PaddleFormers save must hold. It shares no code with the package."""

import json

import ml_dtypes  # noqa: F401  (NumPy learns bfloat16)
import numpy as np
from safetensors.numpy import load_file

from tests.exporting import folders

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}
KEY_HEADS = 2


def saved(folder):
    tensors = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def _fuse(kind, parts):
    """Each key head lies beside its queries."""
    groups = KEY_HEADS if kind == "qkv_proj" else 1
    return np.concatenate(
        [piece for pieces in zip(*(np.split(p, groups) for p in parts), strict=True) for piece in pieces]
    )


def _fused_layers(tensors):
    """Each fused layer's name, its parts' weights' names, and the rows of each part in it."""
    for name in tensors:
        block, layer, _ = name.rsplit(".", 2) if folders.is_linear(name) else (None, None, None)
        for kind, parts in FUSED.items():
            if layer == parts[0]:
                names = [f"{block}.{part}.weight" for part in parts]
                owners = _fuse(kind, [np.full(len(tensors[n]), index) for index, n in enumerate(names)])
                yield f"{block}.{kind}", {n: owners == index for index, n in enumerate(names)}


def merged(base, adapter):
    """The base model's tensors, with an adapter that was trained on one rank added."""
    tensors, lora = saved(base), saved(adapter)
    scaling = json.loads((adapter / "lora_config.json").read_text())["scaling"]
    fused = dict(_fused_layers(tensors))
    for layer in {name.rpartition(".")[0] for name in lora}:
        delta = (lora[f"{layer}.lora_A"] @ lora[f"{layer}.lora_B"]).T * scaling
        assert np.abs(delta).max() > 1e-3
        for name, rows in fused.get(layer, {f"{layer}.weight": slice(None)}).items():
            tensors[name] = tensors[name] + delta[rows]
    return tensors


def quantized(tensors, recipe, is_fused):
    """What training on one rank multiplies."""
    result = {n: folders.as_trained(n, t, recipe) if folders.is_linear(n) else t for n, t in tensors.items()}
    for layer, parts in _fused_layers(tensors) if is_fused else ():
        whole = _fuse(layer.rpartition(".")[2], [tensors[name] for name in parts])
        whole = folders.as_trained(f"{layer}.weight", whole, recipe)
        result |= {name: whole[rows] for name, rows in parts.items()}
    return result


def assert_exported(folder, tensors):
    folders.assert_holds(folder, tensors, lambda name, tensor: tensor)


def assert_same_export(first, second):
    assert_exported(first, folders.decode(second))
    assert (first / "config.json").read_text() == (second / "config.json").read_text()
