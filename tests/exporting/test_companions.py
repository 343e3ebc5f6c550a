"""All that a model has beside its weights comes along into an export, and nothing of a run or a machine."""

import base64
import json
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from harness import launcher
from paddle_fp4.exporting import export
from tests.exporting.folders import edit_json, make_model
from tests.serving import in_serving

GENERATION = {"eos_token_id": [5, 7], "do_sample": True, "temperature": 0.7, "top_k": 50, "min_p": 0.1}
GENERATION |= {"max_new_tokens": 20, "suppress_tokens": [3], "stop_strings": ["/a/b"]}
TOKENIZER_CODE = """
from transformers import PreTrainedTokenizerFast
from .words import PREFIX

FILES = ["pieces.vocab", "train.jsonl"]


class Own(PreTrainedTokenizerFast):
    def __call__(self, text):
        return super().__call__(PREFIX + text)
"""
PUBLIC = {
    "tokenization_own.py": TOKENIZER_CODE,
    "words.py": "from .letters import PREFIX",
    "letters.py": "PREFIX = 'b '",
    "pieces.vocab": "a b",
    "chat_template.jinja": "plain {{ messages[0].content }}",
    "additional_chat_templates/tool_use.jinja": "tools {{ messages[0].content }}",
    "special_tokens_map.json": "{}",
    "LICENSE": "licence",
    "LICENSE-APACHE-2.0.txt": "another",
    "NOTICE.txt": "notice",
    "USE_POLICY.md": "policy",
    "README.md": "card",
    "preprocessor_config.json": '{"size": 3}',
    "some_server.json": '{"speculation": {"depth": 3}}',
}
PRIVATE = {
    **dict.fromkeys(
        ["optimizer.pdopt", "optimizer.pt", "pytorch_model.bin", "old.gguf", "rng_state.pth"], "x"
    ),
    **dict.fromkeys(
        [".env", ".git/config", "hf_token", "license_key.txt", "token.txt", "train.jsonl", "runs/events"], "x"
    ),
    **dict.fromkeys(["notes.txt", "tune.py", "sft.yaml", "additional_chat_templates/.draft.jinja"], "x"),
    **dict.fromkeys(["pytorch_model.bin.index.json", "all_results.json", "hf_quant_config.json"], "{}"),
    "kaggle.json": '{"username": "me", "key": "1"}',
    "exp3.json": '{"learning_rate": 0.1}',
    "where.json": '{"home": "/mnt/me/here"}',
    "letters.json": '[{"to": "you"}]',
    "faq.json": '{"1": "What did we earn last year?"}',
}
OWN = {"config.json", "model.safetensors", "fp4_export.json"}
ALL = {*PUBLIC, *OWN, "tokenizer.json", "tokenizer_config.json", "generation_config.json"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(path):
    return json.loads(path.read_text())


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def add_companions(folder):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "?": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    about = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "tokenization_own.Own"]}}
    write(folder, PUBLIC | PRIVATE | {"tokenizer.json": tokenizer.to_str()})
    write(
        folder, {"tokenizer_config.json": json.dumps(about), "generation_config.json": json.dumps(GENERATION)}
    )


def assert_came_along(out, generation=GENERATION):
    assert names(out) == ALL
    assert {name: (out / name).read_text() for name in PUBLIC} == PUBLIC
    assert read(out / "generation_config.json") == generation


@pytest.fixture
def start(tmp_path):
    make_model(tmp_path / "start", "llama")
    add_companions(tmp_path / "start")
    return tmp_path / "start"


def test_a_folders_files_come_along_and_unknown_ones_are_named(start, out):
    (note,) = export(start, out, "fp8")["notes"]
    assert_came_along(out)
    assert "left out: exp3.json, faq.json, kaggle.json, letters.json, notes.txt and 2 more." in note


def test_a_snapshot_in_the_cache_is_copied_and_not_linked(start, out, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for number, name in enumerate(names(start)):
        (start / name).rename(blobs / str(number))
        (start / name).symlink_to(blobs / str(number))
    export(start, out, "fp8")
    shutil.rmtree(blobs)
    assert_came_along(out)


def test_a_link_to_a_private_file_is_refused(start, out):
    (start / "LICENSE").unlink()
    (start / "LICENSE").symlink_to(start / ".env")
    with pytest.raises(ValueError, match=r"LICENSE is a link to .*\.env"):
        export(start, out, "fp8")
    assert not out.exists()


def test_configs_lose_paths_and_tokens(start, out):
    places = {"name_or_path": "runs/mine", "tokenizer_file": "runs/tokenizer.json", "made_in": str(start)}
    auto_map = {"AutoTokenizer": [None, f"{start}--tokenization_own.Own"]}
    before = read(start / "tokenizer_config.json") | {"eos_token": "/a/"}
    edit_json(start / "tokenizer_config.json", **places, token="hf_x", eos_token="/a/", auto_map=auto_map)
    edit_json(start / "generation_config.json", cache_dir="here")
    edit_json(start / "config.json", _name_or_path="runs/mine", use_auth_token="hf_x")
    export(start, out, "fp8")
    assert_came_along(out)
    assert read(out / "tokenizer_config.json") == before
    assert not {"_name_or_path", "use_auth_token"} & read(out / "config.json").keys()


def test_a_models_code_comes_with_its_imports_and_is_not_run(start, out, tmp_path):
    modules = {
        "modeling_own.py": "import helper\nfrom .parts.mlp import A\nfrom .. import outside\n1 / 0",
        "helper.py": "import modeling_own",
        "parts/__init__.py": "",
        "parts/mlp.py": "def late():\n    from . import norm",
        "parts/norm.py": "",
        "scorer.py": "import paddle",
    }
    write(start, modules | {"parts/unused.py": "", "../outside.py": ""})
    auto_map = {"AutoModelForCausalLM": "modeling_own.Own", "AutoModel": "owner/model--modeling.Own"}
    edit_json(start / "config.json", auto_map=auto_map | {"AutoConfig": "lost.Own", "Scorer": "scorer.Own"})
    lost, _, for_paddle = export(start, out, "fp8")["notes"]
    assert "loses AutoConfig: lost.py" in lost and "loses Scorer: scorer.py" in for_paddle
    assert names(out) == ALL | modules.keys()
    assert read(out / "config.json")["auto_map"] == auto_map


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"auto_map": {"AutoTokenizer": ["lost.Own", None]}}, r"names lost\.py, which is not beside it"),
        ({"auto_map": {"AutoTokenizer": ["../start/words.Own"]}}, "must be module.Class"),
        ({"auto_map": {"AutoTokenizer": ["/etc/words.Own"]}}, "must be module.Class"),
        ({"chat_template": [{"name": "../../up", "template": ""}]}, "must be a file's name"),
    ],
)
def test_a_name_that_leads_nowhere_or_outside_is_refused(start, out, keys, message):
    edit_json(start / "tokenizer_config.json", **keys)
    with pytest.raises(ValueError, match=message):
        export(start, out, "fp8")


def test_a_runs_settings_lead_only_to_a_model_of_its_shape(start, source, out):
    write(source.parent, {"run_config.json": json.dumps({"model_name_or_path": str(start)})})
    make_model(source, "llama")
    export(source, out, "fp8")
    assert_came_along(out)
    make_model(source, "llama", blocks=1)
    export(source, out, "fp8", overwrite=True)
    assert names(out) == {*OWN, "tokenizer.json", "tokenizer_config.json"}


def test_a_starting_model_that_has_a_name_is_found_in_the_cache(start, source, out, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--owner--model"
    shutil.copytree(start, repository / "snapshots/abc")
    write(repository, {"refs/main": "abc"})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    write(source.parent, {"run_config.json": '{"model_name_or_path": "owner/model"}'})
    make_model(source, "llama")
    export(source, out, "fp8")
    assert_came_along(out)


def test_an_earlier_releases_flex_save_gets_its_starting_models_files_with_the_tokenizer(start, source, out):
    make_model(source, "llama", paddleformers_version="1.2.0")
    record = {"version": 1, "tensor_parallel_degree": 1, "layers": {}, "overridden": []}
    write(source, {"fp4_layers.stage0.json": json.dumps(record)})
    assert "may lack stop tokens" in export(source, out)["notes"][0]
    export(source, out, tokenizer=start, overwrite=True)
    assert_came_along(out)


def test_a_model_card_that_was_edited_outlasts_an_overwrite(start, out):
    export(start, out, "fp8")
    write(out, {"README.md": "my card"})
    write(start, {"LICENSE": "a later licence"})
    for _ in range(2):
        export(start, out, "mxfp4", overwrite=True)
        assert [(out / name).read_text() for name in ("README.md", "LICENSE")] == [
            "my card",
            "a later licence",
        ]


def test_a_tokenizer_with_many_added_tokens_comes_along(start, out):
    edit_json(
        start / "tokenizer_config.json", added_tokens_decoder={n: {"content": "a"} for n in range(60_000)}
    )
    export(start, out, "fp8")
    assert (out / "tokenizer_config.json").read_bytes() == (start / "tokenizer_config.json").read_bytes()


def write_ranks(path):
    pieces = [bytes([byte]) for byte in range(256)] + [
        b"nd",
        b"an",
        b"and",
        b" and",
        b"12",
        "世".encode()[:2],
    ]
    path.write_text("".join(f"{base64.b64encode(piece).decode()} {n}\n" for n, piece in enumerate(pieces)))


def test_a_tiktoken_file_whose_special_tokens_are_unknown_is_refused(source, out):
    make_model(source)
    write_ranks(source / "tokenizer.model")
    with pytest.raises(ValueError, match=r"tokenizer\.model is a tiktoken file"):
        export(source, out, "fp8")


def saves_of_a_trainer(root):
    from paddlenlp.peft import LoRAConfig, LoRAModel
    from paddlenlp.trainer import Trainer

    from paddle_fp4.nlp import FP4Arguments, prepare
    from tests.nlp.ranks import runs

    start = root / "start"
    runs.llama(1).save_pretrained(str(start))
    add_companions(start)
    trainers = {}
    for kind in ("whole", "lora"):
        model = type(runs.llama(1)).from_pretrained(str(start))
        model.generation_config.temperature = 1.0
        args = runs.arguments(root / kind)
        if kind == "lora":
            model = LoRAModel(
                model, LoRAConfig(target_modules=[".*q_proj"], base_model_name_or_path=str(start))
            )
        else:
            args.model_name_or_path = str(start)
        trainers[kind] = Trainer(model, args=args, train_dataset=[0])
        prepare(trainers[kind], FP4Arguments(fp4_recipe="fp8"))
        export(model, root / f"{kind} from memory")
        assert_came_along(root / f"{kind} from memory", GENERATION | {"temperature": 1.0})

    (base := root / "base").mkdir()
    for name in ("config.json", "model_state.pdparams"):
        shutil.copy(start / name, base)
    shutil.rmtree(start)
    for kind, trainer in trainers.items():
        write(root / kind, {"mine.json": "{}", "fp4_companions/NOTICE": "an earlier run's"})
        trainer.save_model()
        export(root / kind, root / f"{kind} saved", base=base if kind == "lora" else None)
        assert_came_along(root / f"{kind} saved", GENERATION | {"temperature": 1.0})


def test_a_trainers_model_and_saves_keep_the_starting_models_files(tmp_path):
    launcher.call(saves_of_a_trainer, tmp_path, nproc=1, preload=launcher.PADDLENLP)


TEXTS = [
    "1 and 2<|eot_id|>",
    "band 1234 It's\n\n 世界 e\u0301<|reserved_special_token_5|><|im_end|><own>a<pad>",
]


def export_paddlenlps_tokenizers(root):
    """Returns the ids that each gives."""
    import sentencepiece
    from paddlenlp import transformers

    from tests.nlp.ranks import runs

    write_ranks(root / "ranks")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    # PaddleNLP's Qwen2 gives all tokens that are added later one id.
    tokens = [*letters, "an", "<|endoftext|>", "<|eot_id|>", "<|im_end|>", "<own>", "<pad>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    write(root, {"vocab.json": json.dumps(vocabulary), "merges.txt": "#version: 0.2\na n\n"})
    with (root / "pieces").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["band and sand"]),
            model_writer=file,
            model_type="bpe",
            minloglevel=2,
            vocab_size=270,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
        )
    tokenizers = {
        "llama3": (transformers.Llama3Tokenizer(str(root / "ranks")), TEXTS),
        "qwen2": (transformers.Qwen2Tokenizer(str(root / "vocab.json"), str(root / "merges.txt")), TEXTS),
        "llama": (
            transformers.LlamaTokenizer(str(root / "pieces")),
            ["band and 2<|eot_id|>and a", "sand<own> and"],
        ),
    }
    ids = {}
    for name, (tokenizer, texts) in tokenizers.items():
        tokenizer.add_special_tokens({"eos_token": "<|eot_id|>", "pad_token": "<pad>"})
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_end|>", "<own>"]})
        runs.llama(1, vocab_size=len(tokenizer)).save_pretrained(str(root / "saved" / name))
        tokenizer.save_pretrained(str(root / "saved" / name))
        export(root / "saved" / name, root / name, "off")
        end = tokenizer.convert_tokens_to_ids(tokenizer.eos_token)
        ids[name] = {text: tokenizer(text)["input_ids"] for text in texts}, end
    return ids


def tokenize_in_transformers(root, texts):
    from transformers import AutoTokenizer

    found = {}
    for name in texts:
        tokenizer = AutoTokenizer.from_pretrained(f"{root}/{name}")
        found[name] = {text: tokenizer(text)["input_ids"] for text in texts[name]}, tokenizer.eos_token_id
    own = AutoTokenizer.from_pretrained(f"{root}/own", trust_remote_code=True)
    messages = [{"role": "user", "content": "a"}]
    chats = [own.apply_chat_template(messages, chat_template=n, tokenize=False) for n in (None, "tool_use")]
    return found, own("a")["input_ids"], chats


@pytest.mark.slow
def test_transformers_tokenizes_as_training_did(start, tmp_path):
    (wanted,) = launcher.call(export_paddlenlps_tokenizers, tmp_path, nproc=1, preload=launcher.PADDLENLP)
    export(start, tmp_path / "own", "fp8")
    texts = {name: list(ids) for name, (ids, _) in wanted.items()}
    found, own, chats = in_serving(tokenize_in_transformers, tmp_path, texts)
    for name, (ids, end) in wanted.items():
        assert found[name] == [ids, end], name
    assert (own, chats) == ([1, 0], ["plain a", "tools a"])
