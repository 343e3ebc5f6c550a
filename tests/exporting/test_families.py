"""ERNIE 4.5 and Qwen3, and saves in PaddleFormers' and PaddleFleet's manner. tests/formers has real ones."""

import json

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from paddle_fp4.exporting import export
from tests.exporting.folders import as_trained, assert_holds, edit_json, is_linear, make_model

ROPE = {"rope_type": "linear", "factor": 2.0}


def as_fleet_holds(tensors):
    """A Qwen3's state in PaddleFleet's layers: fused, as [in, out], and under its own names."""
    state = {}
    for name, tensor in tensors.items():
        if "q_proj" in name:
            heads = [np.split(tensors[name.replace("q_proj", f"{part}_proj")], 2) for part in "qkv"]
            name = name.replace("q_proj", "qkv_proj")
            tensor = np.concatenate([part[group] for group in (0, 1) for part in heads])
        elif "gate_proj" in name:
            tensor = np.concatenate([tensor, tensors[name.replace("gate_proj", "up_proj")]])
            name = name.replace("gate_proj", "up_gate_proj")
        elif name.split(".")[-2] in ("k_proj", "v_proj", "up_proj"):
            continue
        name = name.replace("_norm", "_layernorm").replace("embed_tokens", "embedding.embed_tokens")
        state[name.replace("lm_head", "model.lm_head")] = tensor.T.copy() if is_linear(name) else tensor
    return state


@pytest.fixture
def checkpoint(source):
    tensors = make_model(source, "qwen3", head_dim=16, paddlefleet_version="0.3")
    (source / "model.safetensors").unlink()
    state = {name: paddle.to_tensor(tensor) for name, tensor in as_fleet_holds(tensors).items()}
    paddle.distributed.save_state_dict(state, str(source / "model_state"))
    return tensors


@pytest.mark.parametrize("family", ["ernie4_5", "qwen3"])
def test_a_hugging_face_model(source, out, family):
    tensors = make_model(source, family, head_dim=16, tie_word_embeddings=True)
    if family == "ernie4_5":  # where it is the default, and transformers 4 leaves it out
        config = json.loads((source / "config.json").read_text())
        del config["tie_word_embeddings"]
        (source / "config.json").write_text(json.dumps(config))
    assert export(source, out, "nvfp4")["layers"] == {"nvfp4": 14}
    assert_holds(out, tensors, lambda name, weight: as_trained(name, weight, "nvfp4"))


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_family_of_both_libraries_as_paddleformers_saves_it(source, out, family):
    tensors = make_model(source, family)
    save_file(tensors, source / "model.safetensors")
    keys = {
        "rope_theta": 1e4,
        "rope_parameters": ROPE | {"rope_theta": 500.0},
        "tensor_model_parallel_size": 2,
    }
    edit_json(source / "config.json", paddleformers_version="1.2.0", **keys)
    export(source, out, "off")
    assert_holds(out, tensors, lambda name, weight: weight)
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (500.0, ROPE)
    assert not config.keys() & {"paddleformers_version", "tensor_model_parallel_size", "rope_parameters"}


def test_a_checkpoint_under_paddlefleets_names(checkpoint, source, out):
    export(source, out, "off")
    assert_holds(out, checkpoint, lambda name, weight: weight)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json. Copy the run's into it"),
        (lambda folder: (folder / "model_state/0_0.distcp").unlink(), "cannot read .*0_0.distcp"),
        (lambda folder: (folder / "model_state/0.metadata").write_bytes(b"\x80"), "cannot read .*0.metadata"),
        (lambda folder: (folder / "model_state/0.metadata").unlink(), "no weights that PaddleFormers would"),
        (lambda folder: paddle.save({}, str(folder / "model_state/0_0.distcp")), "what its index lists"),
    ],
)
def test_a_damaged_checkpoint(checkpoint, source, out, damage, message):
    damage(source)
    with pytest.raises(ValueError, match=message):
        export(source, out, "off")
    assert not out.exists()
