"""A Qwen3-MoE, with its experts in stacks and in lists."""

import json

import numpy as np
import pytest

from harness.launcher import call
from paddle_fp4.exporting import export, write
from tests.exporting.folders import EXPERTS, decode
from tests.exporting.in_transformers import assert_same_losses
from tests.formers import runs, weights
from tests.formers.qwen3 import run_without_paddlefleet
from tests.formers.runs import LORA, SAVING, losses, train

STACKED = "qwen3_moe-stacked"
MLP = "model.layers.1.mlp.experts"
LAYERS = 2 * (4 + 3 * EXPERTS)


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_off_gives_the_stock_losses(inputs, tmp_path, keys):
    stock = losses(train(inputs, STACKED, tmp_path / "stock", **keys))
    ours = train(inputs, STACKED, tmp_path / "off", fp4_recipe="off", **keys)
    assert "Converted 6 of 8" in ours and len(stock) == 4 and losses(ours) == pytest.approx(stock, abs=1e-4)


@pytest.mark.parametrize("keys", [{"ignore_save_lr_and_optim": True}, LORA], ids=["full", "lora"])
def test_stacks_train_in_bf16_on_two_devices_and_export(inputs, tmp_path, keys):
    """PaddleFormers 1.2.0 can't put the optimizer's state of a stack in a flex checkpoint."""
    run, keys = tmp_path / "run", keys | SAVING | {"nproc": 2, "on_device": True, "kernels": "native"}
    whole = losses(train(inputs, STACKED, run, fp4_recipe="nvfp4_qat", **keys))
    assert whole[-1] < whole[0]
    summary = export(run, tmp_path / "final", activations=True)
    assert summary["layers"] == {"nvfp4": LAYERS}
    export(run / "checkpoint-4", tmp_path / "checkpoint", activations=True)
    weights.assert_exported(tmp_path / "final", decode(tmp_path / "checkpoint"))


def test_a_stacks_adapter_is_merged_into_each_expert(inputs, tmp_path):
    train(inputs, STACKED, tmp_path / "run", fp4_recipe="fp4", **LORA)
    export(tmp_path / "run", tmp_path / "out", "off")
    base, lora, merged = (
        weights.saved(inputs / STACKED),
        weights.saved(tmp_path / "run"),
        decode(tmp_path / "out"),
    )
    scaling = json.loads((tmp_path / "run/lora_config.json").read_text())["scaling"]
    for weight, kinds in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        a, b = (lora[f"{MLP}.{weight}_lora_{role}"] for role in "AB")
        deltas = a.reshape(EXPERTS, -1, a.shape[-1]) @ b.reshape(EXPERTS, -1, b.shape[-1]) * scaling
        for expert, delta in enumerate(deltas):
            names = [f"{MLP}.{expert}.{kind}.weight" for kind in kinds]
            np.testing.assert_allclose(np.vstack([merged[n] - base[n] for n in names]), delta.T, atol=1e-6)
        assert np.abs(deltas).max() > 1e-3


def test_transformers_loads_the_exports(inputs, tmp_path):
    cases = []
    for recipe, family in (("fp4", STACKED), ("mxfp4", "qwen3_moe")):
        run, out = tmp_path / recipe, tmp_path / f"{recipe}-export"
        train(inputs, family, run, fp4_recipe=recipe, max_steps=30, learning_rate=3e-3)
        assert list(export(run, out)["layers"].values()) == [LAYERS]
        weights.assert_exported(out, weights.quantized(weights.saved(run), recipe, is_fused=True))
        cases.append({"model": run, "export": out, "recipe": recipe, "export_from_memory": f"{out}-memory"})
    assert_same_losses(tmp_path / "job.json", runs.add_losses, text=runs.TEXT, length=64, cases=cases)
    for case in cases:
        weights.assert_exported(case["export"], decode(case["export_from_memory"]))


def test_calibration_gives_each_expert_a_scale(inputs, tmp_path):
    (tmp_path / "text.txt").write_text(runs.TEXT)
    request = {"model": str(inputs / STACKED), "base": None, "library": "paddleformers"}
    request |= {"data": str(tmp_path / "text.txt"), "tokens": 64}
    amaxes = call(_calibrate, request, tmp_path, nproc=1, env=runs.OFFLINE, preload=runs.PRELOAD)[0]
    options = {"base": None, "tokenizer": None, "vllm": False, "overwrite": False, "activations": True}
    options["format"] = "compressed-tensors"
    write(inputs / STACKED, tmp_path / "out", "nvfp4_qat", **options, calibrate=amaxes.items)
    assert sum(name.endswith("input_scale") for name in decode(tmp_path / "out")) == LAYERS


def _calibrate(request, scratch):
    from paddle_fp4.cli.tasks import Worker, calibration

    run_without_paddlefleet()
    return calibration.run(request, Worker(0, scratch))
