"""`export` on folders that the tests write themselves."""

import json
import re

import ml_dtypes
import numpy as np
import paddle
import pytest
from filelock import FileLock
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from paddle_fp4.cli import main
from paddle_fp4.exporting import export
from paddle_fp4.exporting import folder as writing
from tests.exporting.folders import (
    as_first_trained,
    as_trained,
    assert_holds,
    decode,
    edit_json,
    is_linear,
    make_model,
    read_quantization,
    read_tensors,
    record_training,
)
from tests.reference import relative_error


def reported_error(summary, cause):
    (note,) = (note for note in summary["notes"] if note.startswith("Not exact") and cause in note)
    return float(re.search(r"([\d.]+)%", note)[1]) / 100


def worst_error(folder, tensors, expected):
    decoded = decode(folder)
    return max(relative_error(decoded[n], expected(n, t)) for n, t in tensors.items() if is_linear(n))


@pytest.mark.parametrize("recipe", ["fp4", "fp8", "msamp", "mxfp4", "nvfp4", "off", "mxfp4:weight=0"])
def test_an_export_holds_the_weights_that_training_multiplies(source, out, recipe):
    tensors = make_model(source, dtype=ml_dtypes.bfloat16, tie_word_embeddings=True)
    summary = export(source, out, recipe)
    name, _, options = recipe.partition(":")
    assert_holds(out, tensors, lambda key, weight: as_trained(key, weight, name, weight=not options))
    stored = {"fp4": "nvfp4", "nvfp4": "nvfp4", "mxfp4": "mxfp4", "off": "unquantized"}.get(recipe, "fp8")
    assert summary["layers"] == {stored: 14} and not any("Not exact" in note for note in summary["notes"])
    assert summary["bytes"] == sum(tensor.nbytes for tensor in read_tensors(out).values())


@pytest.mark.parametrize("recipe", ["fp4", "fp8", "msamp", "mxfp4", "nvfp4"])
def test_each_tensor_parallel_shard_keeps_its_own_scales(source, out, recipe):
    tensors = make_model(source)
    record_training(source, tensors, recipe, ranks=2)
    notes = export(source.parent, out)["notes"]
    assert any("add --vllm" in note for note in notes) == (recipe in ("fp8", "msamp"))
    assert_holds(out, tensors, lambda name, weight: as_trained(name, weight, recipe, ranks=2))


def test_a_shard_that_ends_within_a_block_is_measured_and_reported(source, out):
    tensors = make_model(source, inner=96)
    record_training(source, tensors, "mxfp4", ranks=2)
    summary = export(source, out)
    error = worst_error(out, tensors, lambda name, weight: as_trained(name, weight, "mxfp4", ranks=2))
    assert 0 < error < 0.2 and reported_error(summary, "within a block") == pytest.approx(error, abs=6e-4)


def test_for_vllm_a_row_has_one_fp8_scale(source, out):
    tensors = make_model(source)
    record_training(source, tensors, "fp8", 2)
    assert "--vllm" in export(source, out)["notes"][0]
    summary = export(source, out, vllm=True, overwrite=True)
    error = worst_error(out, tensors, lambda name, weight: as_trained(name, weight, "fp8", 2))
    assert 0 < error < 2**-4 and reported_error(summary, "vLLM") == pytest.approx(error, abs=6e-4)
    (group,) = read_quantization(out)["config_groups"].values()
    assert group["weights"]["strategy"] == "channel"


def test_for_vllm_q_k_and_v_have_one_format(source, out):
    tensors = make_model(source)
    summary = export(source, out, "mxfp4:skip=v_proj", vllm=True)
    assert summary["layers"] == {"unquantized": 6, "mxfp4": 8}
    assert_holds(out, tensors, lambda name, w: w if "v_proj" in name else as_trained(name, w, "mxfp4"))


def test_the_recipes_options_choose_the_layers(source, out):
    tensors = make_model(source, blocks=3)
    summary = export(source, out, "nvfp4:skip=o_proj,o_prog:keep_last=1:overrides=down_proj=fp8")

    def recipe_of(name):
        return "off" if "o_proj" in name or "layers.2" in name else "fp8" if "down" in name else "nvfp4"

    assert_holds(out, tensors, lambda name, weight: as_trained(name, weight, recipe_of(name)))
    kept = {name.removesuffix(".weight") for name in tensors if is_linear(name) and recipe_of(name) == "off"}
    assert set(read_quantization(out)["ignore"]) == kept | {"lm_head"}
    assert "'o_prog' matches no layer" in summary["notes"][0]


@pytest.mark.parametrize(("asked", "ranks"), [(None, 2), ("fp4", 2), ("nvfp4", 1), ("fp8", 1)])
def test_layers_that_training_spared_stay_so_under_any_recipe(source, out, asked, ranks):
    tensors = make_model(source)
    record_training(source, tensors, "fp4", 2, lambda n: None if "layers.0" in n else "down" in n and "fp8")
    summary = export(source, out, asked)

    def expected(name, weight):
        if "layers.0" in name or "down" in name:
            return weight if "layers.0" in name else as_trained(name, weight, "fp8", 2)
        return as_trained(name, weight, asked or "fp4", ranks)

    assert_holds(out, tensors, expected)
    assert any("6 layers were trained in another format" in note for note in summary["notes"]) == (ranks == 1)


def test_a_run_with_only_a_summary_takes_its_recipe_and_degree(source, out):
    tensors = make_model(source)
    summary = {"recipe": "fp4", "degrees": {"tensor and sequence": 2, "pipeline": 1}}
    (source.parent / "summary.json").write_text(json.dumps(summary))
    assert "recorded only the name" in export(source.parent, out)["notes"][0]
    assert_holds(out, tensors, lambda name, weight: as_first_trained(name, weight, "fp4", ranks=2))


def test_an_adapter_is_merged_into_the_base_that_is_given(source, out, tmp_path):
    tensors, name = make_model(source), "model.layers.1.mlp.up_proj.weight"
    a, b = (
        np.random.default_rng(1).normal(0, 0.05, shape).astype("float32") for shape in ((64, 4), (4, 128))
    )
    adapter = tmp_path / "adapter"
    state = {"qwen2.layers.1.mlp.up_proj.lora_A": a, "qwen2.layers.1.mlp.up_proj.lora_B": b}
    paddle.save(state, str(adapter / "lora_model_state.pdparams"))
    (adapter / "lora_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 4, "rslora": True}))
    with pytest.raises(ValueError, match=r"does not record its base model.*--base"):
        export(adapter, out, "fp8")
    summary = export(adapter, out, "fp8", base=source)
    delta = 2 * (a @ b).T
    assert_holds(
        out, tensors, lambda key, weight: as_trained(key, weight + delta if key == name else weight, "fp8")
    )
    error = relative_error(decode(out)[name], as_trained(name, tensors[name], "fp8") + delta)
    assert reported_error(summary, "adapter") == pytest.approx(error, abs=6e-4)


def test_a_large_model_goes_in_several_files_that_replace_the_earlier_ones(source, out, monkeypatch):
    tensors = make_model(source)
    export(source, out, "fp8")
    (out / "notes.txt").write_text("mine")
    monkeypatch.setattr(writing, "SHARD_BYTES", 100_000)
    export(source, out, "off", overwrite=True)
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert {path.name for path in out.glob("*.safetensors")} == set(index.values())
    assert len(set(index.values())) > 2 and (out / "notes.txt").read_text() == "mine"
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    export(out, source / "again", "mxfp4")
    assert_holds(source / "again", tensors, lambda name, weight: as_trained(name, weight, "mxfp4"))


def test_the_tokenizer_comes_along(source, out):
    make_model(source)
    export(source, out, "fp8")
    tokenizer, text = Tokenizer.from_file(str(out / "tokenizer.json")), " naïve 世界\n<0x41>"
    assert tokenizer.encode(text).ids == list(text.encode()) and tokenizer.decode(list(text.encode())) == text
    (source / "sentencepiece.bpe.model").write_text("pieces")
    export(source, out, "fp8", overwrite=True)
    assert (out / "tokenizer.model").read_text() == "pieces" and not (out / "tokenizer.json").exists()


@pytest.mark.parametrize("offset", [0, 1])
def test_a_stored_head_that_is_not_the_embedding_is_kept(source, out, offset):
    tensors = make_model(source, tie_word_embeddings=True)
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"] + offset}
    edit_tensors(head)(source, tensors)
    notes = export(source, out, "off")["notes"]
    assert_holds(out, tensors | head if offset else tensors, lambda name, weight: weight)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == (not offset)
    assert len(notes) == offset


def test_stop_tokens_may_be_sequences(source, out):
    make_model(source)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [[2], [7], [8, 9]]}))
    assert "[8, 9] is left out" in export(source, out, "off")["notes"][0]
    assert json.loads((out / "generation_config.json").read_text()) == {"eos_token_id": [2, 7]}
    edit_json(source / "generation_config.json", eos_token_id=["2"])
    with pytest.raises(ValueError, match=r"generation_config.json has eos_token_id=\['2'\]"):
        export(source, out, "off", overwrite=True)


def test_a_whole_chat_template_comes_from_either_file(source, out):
    make_model(source)
    for name, text, template in (("json", '{"chat_template": "old"}', "old"), ("jinja", "新", "新")):
        (source / f"chat_template.{name}").write_text(text, "utf-8")
        export(source, out, "off", overwrite=True)
        assert (out / "chat_template.jinja").read_text("utf-8") == template


def edit_config(**keys):
    return lambda folder, tensors: edit_json(folder / "config.json", **keys)


def edit_tensors(changes):
    def edit(folder, tensors):
        kept = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
        save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})

    return edit


def truncate(folder, tensors):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:5000])


LAST = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("damage", "recipe", "message"),
    [
        (edit_config(model_type="gpt"), "fp8", "model_type='gpt' cannot be exported"),
        (edit_config(quantization_config={"quant_method": "awq"}), "fp8", "already quantized"),
        (edit_config(intermediate_size=48), "mxfp4", "48 inputs, and packed mxfp4 needs a multiple of 32"),
        (edit_config(intermediate_size=96), "fp8", "has shape [128, 64], and the config gives [96, 64]"),
        (edit_tensors({LAST: None}), "fp8", "down_proj.weight is missing"),
        (edit_tensors({LAST: np.full((64, 128), np.nan, "float32")}), "fp8", "holds NaN or Inf"),
        (edit_tensors({"score.weight": np.ones(2, "float32")}), "fp8", "score.weight is no part"),
        (edit_config(num_hidden_layers=2_000_000), "fp8", "config.json describes"),
        (edit_config(intermediate_size=10**12), "fp8", "config.json describes"),
        (edit_config(num_key_value_heads=3), "fp8", "config.json has num_key_value_heads=3"),
        (edit_config(head_dim="16"), "fp8", "config.json has head_dim='16'"),
        (edit_config(tie_word_embeddings="false"), "fp8", "It must be true or false"),
        (truncate, "fp8", "cannot read"),
        (edit_config(), "", "does not record a recipe"),
        (edit_config(), "fp4:overrides=lm_head=fp8", "can't quantize lm_head"),
        (edit_config(), "fp5", "'fp5' is not known"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_the_earlier_export(source, out, capsys, damage, recipe, message):
    tensors = make_model(source)
    export(source, out, "off")
    before = {path: path.read_bytes() for path in out.iterdir()}
    damage(source, tensors)
    options = ["--recipe", recipe] if recipe else []
    assert main(["export", str(source), "--output-dir", str(out), "--overwrite", *options]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_nothing_is_written_over_unasked(source, out, capsys):
    make_model(source)
    assert main(["export", str(source), "--recipe", "mxfp4", "--output-dir", str(out)]) == 0
    assert "Linear layers: 14 mxfp4." in capsys.readouterr().out
    with pytest.raises(ValueError, match="is not empty"):
        export(source, out, "fp8")
    with pytest.raises(ValueError, match="the export reads"):
        export(source, source, "fp8", overwrite=True)
    with FileLock(out / ".exporting.lock"), pytest.raises(ValueError, match="another export"):
        export(source, out, "fp8", overwrite=True)
    assert read_quantization(out)["format"] == "mxfp4-pack-quantized"


def write_vocabulary(path, size):
    vocabulary = {f"t{number}": number for number in range(size)}
    if path.name == "tokenizer.json":
        tokenizer = Tokenizer(models.WordLevel(vocabulary, "t0"))
        tokenizer.add_special_tokens([f"<{number}>" for number in range(100)])
        tokenizer.save(str(path))
    elif path.name == "vocab.json":
        path.write_text(json.dumps(vocabulary))
    elif path.name == "tokenizer.model":
        import sentencepiece

        letters = iter(chr(0x4E00 + number) for number in range(size))
        options = {"model_type": "char", "vocab_size": size, "minloglevel": 2}
        with path.open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=letters, model_writer=file, **options)
    else:
        path.write_text("".join(f"YQ== {number}\n" for number in range(size)))


@pytest.mark.parametrize("name", ["tokenizer.json", "vocab.json", "tokenizer.model", "qwen.tiktoken"])
def test_a_larger_models_tokenizer_is_refused_but_not_a_few_added_tokens(source, out, tmp_path, name):
    make_model(source)
    (other := tmp_path / "other").mkdir()
    write_vocabulary(other / name, 1000)
    with pytest.raises(ValueError, match=f"{name} has 1,000 tokens, and the model has vocab_size=256"):
        export(source, out, "fp8", tokenizer=other)
    assert not out.exists()
    write_vocabulary(other / name, 259)
    export(source, out, "fp8", tokenizer=other)
    assert (out / name).read_bytes() == (other / name).read_bytes()
