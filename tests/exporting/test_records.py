"""A record counts for the weights that were saved with it, and for no others, whatever the files' times."""

import json
import os
import shutil
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

import paddle_fp4 as fp4
from harness import launcher
from paddle_fp4.config import files
from paddle_fp4.exporting import export, records
from paddle_fp4.integrations.trainer import record
from tests.exporting.folders import edit_json, is_linear, make_model, record_training

RECORD = "fp4_layers.stage0.json"
STALE = r"stage0\.json is not the record of the weights beside it"


def layers_holding(tensors, dtype="float32"):
    """A model that has only these linears."""
    root = paddle.nn.Layer()
    for name in filter(is_linear, tensors):
        *path, kind, _ = name.replace("model.", "qwen2.").split(".")
        parent = root
        for part in path:
            parent = dict(parent.named_children()).get(part) or parent.add_sublayer(part, paddle.nn.Layer())
        linear = parent.add_sublayer(kind, paddle.nn.Linear(*tensors[name].shape[::-1], bias_attr=False))
        linear.weight.set_value(tensors[name].T.copy())
    root.to(dtype=dtype)
    return root


def save_record(folder, model, step=1, **arguments):
    args = {"output_dir": folder, "should_save": True, "should_save_model_state": True}
    args |= {"tensor_parallel_rank": 0, "pipeline_parallel_rank": 0}
    trainer = SimpleNamespace(model=model, save_model=lambda _: None, add_callback=lambda _: None)
    trainer.args, trainer.state = SimpleNamespace(**args | arguments), SimpleNamespace(global_step=step)
    record.write_on_save(trainer, converted=True)
    trainer.save_model()


def trained(folder, tensors, recipe="mxfp4", dtype="float32", **arguments):
    model = layers_holding(tensors, dtype)
    fp4.convert(model, recipe)
    save_record(folder, model, **arguments)


def save_weights(folder, tensors, dtype=np.float32):
    save_file(
        {n: t.astype(dtype) for n, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


@pytest.mark.parametrize("saved", [np.float32, ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("held", ["float32", "bfloat16", "float16"])
def test_a_record_holds_for_a_save_in_any_dtype(source, out, held, saved):
    tensors = make_model(source)
    trained(source, tensors, dtype=held)
    os.utime(source / RECORD, (1, 1))
    # In float32 they are the master weights.
    save_weights(source, {n: t if saved is np.float32 else t.astype(held) for n, t in tensors.items()}, saved)
    assert export(source, out)["layers"] == {"mxfp4": 14}


@pytest.mark.parametrize(("dtype", "step"), [("float32", 1e-8), ("bfloat16", 1e-4)])
@pytest.mark.parametrize("layer", ["0.self_attn.k_proj", "1.mlp.down_proj"])
def test_a_small_step_of_one_layer_makes_a_record_stale(source, out, layer, dtype, step):
    tensors = make_model(source)
    trained(source, tensors, dtype=dtype)
    name = f"model.layers.{layer}.weight"
    save_weights(source, tensors | {name: tensors[name] + np.float32(step)}, dtype)
    (source / RECORD).touch()
    for recipe in (None, "fp8"):
        with pytest.raises(ValueError, match=f"{STALE}: qwen2.layers.{layer}"):
            export(source, out, recipe)


def test_a_record_of_format_1_is_followed_whatever_its_age(source, out):
    record_training(source, make_model(source), "mxfp4", ranks=1)
    os.utime(source / RECORD, (1, 1))
    summary = export(source, out)
    assert (summary["layers"], summary["notes"]) == ({"mxfp4": 14}, [])


def test_every_stage_needs_its_record_of_the_same_save(source, out):
    tensors = make_model(source)

    def save_stage(stage, step):
        own = {name: tensor for name, tensor in tensors.items() if f"layers.{stage}" in name}
        trained(source, own, step=step, pipeline_parallel_degree=2, pipeline_parallel_rank=stage)

    save_stage(0, step=4)
    with pytest.raises(ValueError, match="one of 2 pipeline stages' records, and its folder has 1"):
        export(source, out)
    save_stage(1, step=2)
    with pytest.raises(ValueError, match=r"stage1\.json does not fit"):
        export(source, out)
    save_stage(1, step=4)
    assert export(source, out)["layers"] == {"mxfp4": 14}


def test_inputs_that_another_save_recorded_are_refused(source):
    tensors = make_model(source)
    trained(source, tensors, "nvfp4_qat", step=1)
    earlier = (source / "fp4_inputs.rank0of1.json").read_text()
    trained(source, tensors, "nvfp4_qat", step=2)
    assert len(records.read_amaxes(source)) == 14
    (source / "fp4_inputs.rank0of1.json").write_text(earlier)
    with pytest.raises(ValueError, match=r"rank0of1\.json is from another save"):
        records.read_amaxes(source)


@pytest.mark.parametrize(
    "digests",
    [None, [], {"a": 1}, {"a": {}}, {"a": {"dtype": "int8", "values": 1, "checksums": []}}],
    ids=str,
)
def test_damaged_digests_are_named(source, out, digests):
    trained(source, make_model(source))
    edit_json(source / RECORD, digests=digests)
    with pytest.raises(ValueError, match=r"stage0\.json is damaged"):
        export(source, out)


def test_a_later_summary_does_not_stand_in_for_a_deleted_record(source, out):
    make_model(source)
    summary = {"recipe": "msamp", "degrees": {"tensor": 1}, "options": {}}
    (source.parent / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(ValueError, match="does not record a recipe"):
        export(source, out)
    # The first release wrote this checkpoint, and a later one resumed its run.
    assert export(source.rename(source.with_name("checkpoint-1")), out)["layers"] == {"fp8": 14}


def test_the_records_of_a_mixture_as_large_as_qwen3_30b_load(source):
    kinds = ("gate_proj", "up_proj", "down_proj")
    names = [
        f"model.layers.{b}.mlp.experts.{e}.{kind}" for b in range(48) for e in range(128) for kind in kinds
    ]
    source.mkdir(parents=True)
    stage = {
        "version": 1,
        "tensor_parallel_degree": 1,
        "layers": dict.fromkeys(names, "fp8"),
        "overridden": names,
    }
    inputs = {"version": 1, "amax": dict.fromkeys(names, 1 / 3)}
    for name, contents in ((RECORD, stage), ("fp4_inputs.rank0of1.json", inputs)):
        assert (source / name).write_text(json.dumps(contents)) > files.MAX_CONFIG_BYTES
    found = records.read(source, None, None)
    assert len(found.recipes) == len(records.read_amaxes(source)) == len(names)


def test_experts_that_were_spared_are_told_from_those_that_cannot_convert():
    class OwnLinear(paddle.nn.Linear):
        def forward(self, x):
            return x

    kinds = (paddle.nn.Linear, paddle.nn.Linear, OwnLinear)
    model = paddle.nn.LayerDict({"experts": paddle.nn.LayerList(kind(4, 4) for kind in kinds)})
    fp4.convert(model, "fp8", skip="experts.1")
    found = record.record_of(model)
    assert (list(found.recipes), found.spared) == (["experts.0"], {"experts.1"})


def saves_without_the_package(root):
    from paddlenlp.peft import LoRAConfig, LoRAModel
    from paddlenlp.trainer import Trainer

    from paddle_fp4.nlp import FP4Arguments, prepare
    from tests.nlp.ranks import runs

    def llama(adapted):
        model = type(runs.llama(1)).from_pretrained(str(root / "base"))
        config = LoRAConfig(target_modules=[".*_proj"], base_model_name_or_path=str(root / "base"))
        return LoRAModel(model, config) if adapted else model

    runs.llama(1).save_pretrained(str(root / "base"))
    for first, second in ((False, False), (True, True), (False, True)):
        folder = root / f"{first}{second}"
        trainer = Trainer(llama(first), args=runs.arguments(folder), train_dataset=[0])
        prepare(trainer, FP4Arguments(fp4_recipe="fp8"))
        trainer.save_model()
        assert export(folder, root / "out", overwrite=True)["layers"] == {"fp8": 7}
        other = llama(second)
        for weight in other.parameters():
            weight.set_value(weight * 1.0001)
        other.save_pretrained(str(folder))
        copy = shutil.copytree(folder, f"{folder} copied", copy_function=shutil.copyfile)
        with pytest.raises(ValueError, match=STALE):
            export(copy, root / "served", base=root / "base" if second else None)


def test_a_copied_folder_is_not_exported_under_an_earlier_runs_recipe(tmp_path):
    launcher.call(saves_without_the_package, tmp_path, nproc=1, preload=launcher.PADDLENLP)
