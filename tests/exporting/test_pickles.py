"""All that Paddle saves is read, and no code in a pickle is run."""

import json
import os
import pickle

import numpy as np
import paddle
import pytest

from paddle_fp4.exporting import export
from paddle_fp4.integrations.reader import weight_files
from paddle_fp4.paddle_api import pickles
from tests.exporting.folders import make_model


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def read(path):
    return {name: load() for name, load in weight_files.read_file(path)[0].items()}


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_state_dict_is_read_as_it_was_saved(tmp_path, protocol, dtype):
    values = {"matrix": np.arange(6.0).reshape(2, 3) + 0.5, "scalar": np.array(3.0), "empty": np.ones((0, 2))}
    state = {name: paddle.to_tensor(value, "float32").astype(dtype) for name, value in values.items()}
    paddle.save(state, str(tmp_path / "a.pdparams"), protocol=protocol)
    found = read(tmp_path / "a.pdparams")
    assert found.keys() == values.keys()
    for name, value in values.items():
        assert found[name].dtype.name == dtype and np.array_equal(found[name].astype(float), value)


@pytest.mark.parametrize("protocol", [2, 4])
def test_arrays_of_any_order_and_dense_tensors_are_read(tmp_path, protocol):
    matrix = np.arange(6, dtype="f4").reshape(2, 3)
    dense = paddle.to_tensor(matrix).value().get_tensor()
    state = {"turned": np.asfortranarray(matrix), "big-endian": matrix.astype(">f4"), "dense": dense}
    paddle.save(state | {"named": paddle.to_tensor(matrix)}, str(tmp_path / "a.pdparams"), protocol=protocol)
    assert [array.tolist() for array in read(tmp_path / "a.pdparams").values()] == [matrix.tolist()] * 4


def test_a_tensor_that_was_saved_in_slices_is_joined(tmp_path):
    """Paddle does this only past 1 GiB, so the file is written here. Its own loader vouches for it."""
    whole = np.arange(6, dtype="f4").reshape(2, 3)
    state = {
        "w@@.0": whole.ravel()[:4],
        "w@@.1": whole.ravel()[4:],
        "StructuredToParameterName@@": {"w": "w_0"},
    }
    state["UnpackBigParamInfor@@"] = {"w": {"OriginShape": (2, 3), "slices": ["w@@.0", "w@@.1"]}}
    (path := tmp_path / "a.pdparams").write_bytes(pickle.dumps(state, 2))
    assert read(path)["w"].tolist() == paddle.load(str(path))["w"].tolist() == whole.tolist()


@pytest.mark.parametrize(
    "name",
    [
        "model_state.pdparams",
        "lora_model_state.pdparams",
        "model_state/0.metadata",
        "model_state/0_0.distcp",
        "a.bin",
    ],
)
def test_no_file_of_a_model_runs_code(source, out, tmp_path, name):
    make_model(tmp_path / "base", "llama")
    make_model(source, "llama")
    (source / "model.safetensors").unlink()
    if "lora" in name:
        (source / "lora_config.json").write_text(
            json.dumps({"base_model_name_or_path": str(tmp_path / "base")})
        )
    elif name == "a.bin":
        (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    elif "/" in name:
        paddle.distributed.save_state_dict({"w": paddle.ones([2])}, str(source / "model_state"))
    (source / name).write_bytes(pickle.dumps({"w": Calls(os.mkdir, str(tmp_path / "ran"))}))
    with pytest.raises(ValueError, match=rf"{name}: it would run \w+\.mkdir"):
        export(source, out, "fp8")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Calls(eval, "1 + 1"), "it would run builtins.eval"),
        (Calls(np.load, "x"), "it would run numpy.load"),
        (np.array([None]), "an array of object"),
        ("text", "holds a str as w"),
    ],
    ids=["eval", "numpy", "objects", "text"],
)
def test_only_tensors_are_taken(tmp_path, value, message):
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({"w": value}))
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.pdparams")


def test_paddles_own_loader_is_held_to_the_same_rules_for_a_while(tmp_path):
    good, bad = str(tmp_path / "good"), tmp_path / "bad"
    paddle.save({"w": paddle.ones([2]), "random": paddle.get_rng_state(), "step": np.float64(3)}, good)
    bad.write_bytes(pickle.dumps(Calls(os.mkdir, str(tmp_path / "ran"))))
    stock = pickle.load
    with pickles.restrict_paddle_load():
        state = paddle.load(good)
        with pytest.raises(ValueError, match="it would run"):
            paddle.load(str(bad))
    paddle.set_rng_state(state["random"])
    assert (state["w"].tolist(), state["step"]) == ([1, 1], 3)
    assert pickle.load is stock and not (tmp_path / "ran").exists()
