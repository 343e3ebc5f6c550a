"""Checks that need PaddleNLP's own models and tokenizers. Importing it patches Paddle, so they run apart."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from paddlenlp.transformers.tokenizer_utils import ChatTemplate

import paddle_fp4 as fp4
from tests.exporting.adapters import peft_updates
from tests.exporting.folders import as_trained, decode

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEMPLATES = [
    {"conversation": ["ASKED {{user}}", "{{bot}}"], "query": "ASKED {{query}}"},
    {
        "system": "\n<s>{{ system | default('Be brief. @query@') }}\n",
        "conversation": [
            "  {% if is_first %}\nfirst {% endif %}[{{index + 1}} of {{length}}]\n问：{{user}}\n  ",  # noqa: RUF001
            "{% set user = 0 %}{{bot}}{% if not is_training %}</s>{% endif %}\n",
        ],
        "query": "\n[{{index + 1}}] {{query}}\n",
    },
]


def llama(**config):
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": 256} | SIZES | config))


def from_memory_and_saved(model, root, recipe="off"):
    model.save_pretrained(str(root / "saved"))
    for name, source in (("memory", model), ("folder", root / "saved")):
        fp4.export(source, root / name, recipe)
        yield root / name


def check_stop_tokens(root):
    model = llama(eos_token_id=2)
    model.generation_config.eos_token_id = [2, 7]
    for out in from_memory_and_saved(model, root):
        assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [2, 7]


def check_overrides_that_cover_most_layers(root):
    model = llama()
    fp4.convert(model, "mxfp4", overrides={"self_attn": "fp8"})
    assert fp4.export(model, root, "nvfp4")["layers"] == {"fp8": 8, "nvfp4": 6}


def check_an_adapter_on_a_4_bit_base_is_not_rounded_away(root):
    config = LoRAConfig(target_modules=[".*o_proj"], r=4, lora_alpha=4, dtype="float32")
    model = LoRAModel(llama(num_hidden_layers=1), config)
    fp4.convert(model, "fp4")
    layer, name = model.model.llama.layers[0].self_attn.o_proj, "model.layers.0.self_attn.o_proj.weight"
    layer.weight.set_value(as_trained(name, layer.weight.numpy().T, "fp4").T.astype("float32", order="C"))
    layer.lora_B.set_value(np.random.default_rng(0).normal(0, 1e-3, layer.lora_B.shape).astype("float32"))
    trained = (layer.weight + layer.lora_A @ layer.lora_B).numpy().T
    with pytest.raises(ValueError, match="of the adapter's update would survive"):
        fp4.export(model, root / "refused")
    fp4.export(model, root / "kept", keep_adapter=True)
    served = decode(root / "kept")[name] + peft_updates(root / "kept")[name]
    np.testing.assert_allclose(served, trained, atol=1e-8)
    model.merge()
    with pytest.raises(ValueError, match="of the adapter's update would survive"):
        fp4.export(model, root / "refused")
    assert not (root / "refused").exists()


def check_tied_heads(root):
    for vocabulary in (64, 256):  # a square head does not show which way round it is
        model = llama(tie_word_embeddings=True, vocab_size=vocabulary)
        for out in from_memory_and_saved(model, root / f"tied{vocabulary}"):
            assert "lm_head.weight" not in decode(out)
        model.lm_head.weight = model.create_parameter([vocabulary, 64])
        head = model.lm_head(paddle.eye(64)).numpy().T
        for out in from_memory_and_saved(model, root / f"apart{vocabulary}"):
            np.testing.assert_array_equal(decode(out)["lm_head.weight"], head)


def check_a_second_save(root):
    old, new = llama(), llama()
    for safe in (False, True):
        old.save_pretrained(str(root / "saved"), safe_serialization=safe)
        new.save_pretrained(str(root / "saved"), safe_serialization=safe, max_shard_size="80KB")
        fp4.export(root / "saved", root / "out", "off", overwrite=True)
        found = decode(root / "out")["model.embed_tokens.weight"]
        np.testing.assert_array_equal(found, new.llama.embed_tokens.weight.numpy())


def check_an_unquantized_export_with_no_list(root):
    fp4.export(llama(), root, "off")
    (root / "fp4_export.json").unlink()
    # The release that wrote no list began its config with these keys.
    config = json.loads((root / "config.json").read_text())
    (root / "config.json").write_text(json.dumps(dict.fromkeys(["model_type", "vocab_size"]) | config))
    before = {path: path.read_bytes() for path in root.iterdir()}
    with pytest.raises(ValueError, match=r"config\.json is not listed"):
        fp4.export(llama(), root, "fp8", overwrite=True)
    assert {path: path.read_bytes() for path in root.iterdir()} == before


def check_chat_templates(root):
    def refuse(message):
        raise ValueError(message)

    llama().save_pretrained(str(root / "saved"))
    for parts in TEMPLATES:
        (root / "saved/chat_template.json").write_text(json.dumps(parts))
        fp4.export(root / "saved", root / "out", "off", overwrite=True)
        # As transformers sets Jinja up.
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        template = environment.from_string((root / "out/chat_template.jinja").read_text("utf-8"))
        template.globals["raise_exception"] = refuse
        for rounds in ([["a"]], [["a", "b"], ["c"]], [["a", "b"], ["c", "d"], ["e"]]):
            turns = [zip(("user", "assistant"), texts, strict=False) for texts in rounds]
            messages = [{"role": role, "content": text} for turn in turns for role, text in turn]
            assert template.render(messages=messages) == ChatTemplate(**parts)(rounds, {})
            messages.insert(0, {"role": "system", "content": "Rhyme."})
            if "system" in parts:
                assert template.render(messages=messages) == ChatTemplate(**parts)(
                    rounds, {"system": "Rhyme."}
                )
            else:
                with pytest.raises(ValueError, match="no system message"):
                    template.render(messages=messages)


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(Path(sys.argv[1], name))
