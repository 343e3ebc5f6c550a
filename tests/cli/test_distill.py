"""`train` with a teacher in each layout, against one process; and what such a run exports."""

import json
from pathlib import Path

import numpy as np
import pytest

from paddle_fp4.cli.train import describe
from paddle_fp4.exporting import export
from tests.cli.commands import paddle_fp4, train_all
from tests.exporting.folders import make_model, read_tensors

QAT = {"fp4_recipe": "nvfp4_qat", "fp4_distill": True, "learning_rate": 1e-4}


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """Unquantized, so that layouts agree closely. The teacher is of another family, in PyTorch's layout."""
    teacher = tmp_path_factory.mktemp("teacher")
    make_model(teacher, "qwen2")
    return {"fp4_recipe": "off", "fp4_distill": str(teacher), "fp4_distill_weight": 0.7}


@pytest.fixture(scope="module")
def one(tmp_path_factory, taught):
    root = tmp_path_factory.mktemp("one")
    runs = {"sft": taught, "sft-accumulate": taught | {"gradient_accumulation_steps": 2}}
    runs |= {"start": {"fp4_recipe": "off", "max_steps": 20}}
    tuned = QAT | {"model_name_or_path": str(root / "start/model"), "max_steps": 8}
    runs |= {"qat": tuned, "labels": tuned | {"fp4_distill": False, "max_steps": 1}}
    runs["pupil"] = tuned | {"fp4_distill": taught["fp4_distill"], "learning_rate": 1e-3}
    return train_all(root, runs)


@pytest.fixture(scope="module")
def two(tmp_path_factory, taught):
    root = tmp_path_factory.mktemp("two")
    runs = {"sft": taught, "sft-tensor": taught | {"sequence_parallel": False}}
    for name, keys in (("full", QAT), ("lora", QAT | {"lora": True})):
        runs[name] = keys | {"save_steps": 2}
        runs[f"{name}-resumed"] = keys | {"resume_from_checkpoint": str(root / name / "checkpoint-2")}
    return train_all(root, runs, nproc=2)


def assert_alike(run, reference):
    np.testing.assert_allclose(run["losses"], reference["losses"], rtol=0, atol=1e-4)
    assert (
        run["held_out_kl"] == pytest.approx(reference["held_out_kl"], abs=1e-4) and run["held_out_kl"] > 0.05
    )


def test_accumulation_and_tensor_and_sequence_parallelism_change_nothing(one, two):
    for run in (one["sft-accumulate"], two["sft"], two["sft-tensor"]):
        assert_alike(run, one["sft"])


@pytest.mark.slow
def test_data_parallelism_changes_nothing_and_a_pipeline_is_refused(one, taught, tmp_path):
    for name, layout in (("data", {"tensor_parallel_degree": 1}), ("sharding", {"sharding": "stage1"})):
        (tmp_path / name).mkdir()
        assert_alike(train_all(tmp_path / name, {"sft": taught}, nproc=2, **layout)["sft"], one["sft"])
    layout = {"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 2}
    assert "pipeline parallelism" in train_all(tmp_path, {"refused": QAT}, 2, **layout)["refused"]["error"]


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_resumed_run_keeps_its_teacher_and_its_record_of_inputs(two, name):
    runs = two[name], two[f"{name}-resumed"]
    assert runs[1]["losses"] == runs[0]["losses"][2:] and runs[1]["held_out_kl"] == runs[0]["held_out_kl"]
    first, second = (Path(run["output_dir"], "model/fp4_inputs.rank1of2.json").read_text() for run in runs)
    assert first == second and len(json.loads(first)["amax"]) == 14


def test_the_summary_has_the_kl_from_the_teacher_or_else_from_the_unquantized_weights(one):
    run = one["pupil"]
    assert 0 < run["held_out_kl"] < run["held_out_kl_before"] / 2
    own, taught = (one[name]["held_out_kl_before"] for name in ("labels", "qat"))
    assert 0 < own < 0.01 and own == pytest.approx(taught, rel=1e-3)
    assert f"held-out KL          {run['held_out_kl']:.4f} (before: " in describe(run)
    assert "held_out_kl" not in one["start"]


def test_a_run_on_two_ranks_exports_exactly_with_its_inputs_scales(two, tmp_path):
    summary = export(two["full"]["output_dir"], tmp_path / "out", activations=True)
    assert summary["layers"] == {"nvfp4": 14} and summary["notes"] == []
    paths = Path(two["full"]["output_dir"], "model").glob("fp4_inputs.*")
    amaxes = [json.loads(path.read_text())["amax"]["llama.layers.1.mlp.down_proj"] for path in paths]
    scale = read_tensors(tmp_path / "out")["model.layers.1.mlp.down_proj.input_global_scale"].item()
    assert amaxes[0] != amaxes[1] and 768 < max(amaxes) * scale <= 1536


def test_calibration_finds_the_scales_that_training_did(one, tmp_path):
    run = Path(one["qat"]["output_dir"])
    export(run, tmp_path / "recorded", activations=True)
    options = ["--activations", "--data", run.parent / "text.txt", "--output-dir", tmp_path / "calibrated"]
    assert "in bfloat16. Linear layers: 14 nvfp4" in paddle_fp4("export", run, *options).stdout
    recorded, calibrated = (read_tensors(tmp_path / name) for name in ("recorded", "calibrated"))
    ratios = [(recorded[n] / calibrated[n]).item() for n in recorded if n.endswith("input_global_scale")]
    assert len(ratios) == 14 and set(ratios) <= {0.5, 1, 2} and np.median(ratios) == 1
