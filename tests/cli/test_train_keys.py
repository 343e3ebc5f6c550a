"""Each key of `train` takes effect, is refused or is reported, and a run that fails early harms nothing."""

import json
import shutil
from unittest import mock

import pytest

from harness import launcher

TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY |= {"max_seq_length": 8, "global_batch_size": 64, "max_steps": 1, "device": "cpu"}
REFUSED = [
    ({"num_train_epochs": 1, "max_steps": None}, "Give --steps instead"),
    ({"do_train": False}, "train always trains"),
    ({"fp16": True}, "fp16 on the CPU"),
    ({"sharding": "foo"}, "sharding='foo' is not known"),
    ({"fp16_opt_level": "O9"}, "fp16_opt_level='O9' is not known"),
    ({"sep_parallel_degree": 2}, "does not support sep_parallel_degree=2"),
    ({"learning_rate": "inf"}, "learning_rate=inf must be a finite number"),
    ({"max_grad_norm": "nan"}, "max_grad_norm=nan must be a finite number"),
    ({"weight_decay": -1}, "weight_decay=-1.0 must be 0 or more"),
    ({"adam_beta1": 1}, "adam_beta1=1.0 must be 0 or more, and below 1"),
    ({"seed": -1}, "seed=-1 must be 0 or more"),
    ({"seed": 2**32}, "below 4294967296"),
]
UNUSED = {"num_train_epochs": 3, "lora_rank": 4, "bf16": True, "sharding": "stage1", "do_predict": True}
UNUSED |= {"sequence_parallel": True, "save_total_limit": 1, "eval_steps": 5, "power": 2}


def _outcomes(root):
    from paddle_fp4.cli.tasks import EVENTS, Worker, train_keys, training
    from paddle_fp4.cli.tasks.trainer import RunTrainer
    from paddle_fp4.config.errors import ConfigError

    def train(name, **keys):
        """The run's summary or its error, and what it said."""
        scratch = root / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        job = {"flags": {"fp4_recipe": "off"}, "settings": TINY | {"output_dir": str(root / name)} | keys}
        job |= {"nproc": 1, "text_checksum": "", "model_folder": keys.get("model_name_or_path")}
        try:
            (outcome,) = training.run([job], Worker(0, scratch))
        except (ConfigError, MemoryError) as error:
            return str(error), []
        events = map(json.loads, (scratch / EVENTS).read_text().splitlines())
        return outcome, [event["warning"] for event in events if "warning" in event]

    def files(name):
        return {path: path.read_bytes() for path in (root / name).rglob("*") if path.is_file()}

    found = {"refused": [train("refused", **keys)[0] for keys, _ in REFUSED]}
    found["unused"] = train("first", **UNUSED)
    start = str(root / "first/model")
    found["resized"] = train("resized", model_name_or_path=start, hidden_size=128, model_type="qwen2")
    found["diverged"] = train("diverged", learning_rate=1e300, warmup_ratio=0)

    before = files("first")
    with mock.patch.object(RunTrainer, "training_step", side_effect=MemoryError("no memory")):
        found["failed"] = train("first", overwrite_output_dir=True)[0], files("first") == before

    (root / "first/checkpoint-1-best").mkdir()
    keys = {"lora": True, "save_steps": 1, "save_total_limit": 1}
    found["replaced"] = train("first", overwrite_output_dir=True, max_steps=2, **keys)
    checkpoint = str(root / "first/checkpoint-2")
    found["reseeded"] = train("first", resume_from_checkpoint=checkpoint, max_steps=3, seed=1, **keys)[0]
    recorded = json.loads((root / "resized/run_config.json").read_text())
    del recorded["fp4_recipe"], recorded["nproc"]
    found["recorded"] = train_keys.parse(recorded | {"output_dir": str(root)}).notes
    return found


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("keys")


@pytest.fixture(scope="module")
def outcomes(root):
    return launcher.call(_outcomes, root, nproc=1, preload=launcher.PADDLENLP)[0]


def test_a_value_that_cannot_be_honoured_is_refused(outcomes, root):
    for (_, words), error in zip(REFUSED, outcomes["refused"], strict=True):
        assert words in error
    assert not (root / "refused").exists()


def test_each_unused_key_is_named_and_no_other(outcomes):
    def named(run):
        return sorted(note.partition(" has no effect")[0] for note in outcomes[run][1])

    assert named("unused") == sorted(UNUSED)
    assert named("resized") == ["hidden_size=128", "model_type=qwen2"]
    assert named("replaced") == outcomes["recorded"] == []


def test_weights_that_are_not_finite_are_reported(outcomes, root):
    (said,) = outcomes["diverged"][1]
    assert "NaN or infinite weights" in said and outcomes["unused"][0]["weights_are_finite"]
    summary = json.loads((root / "diverged/summary.json").read_text(), parse_constant=pytest.fail)
    assert summary["weights_are_finite"] is False


def test_a_failure_in_the_first_step_leaves_the_earlier_results(outcomes):
    assert tuple(outcomes["failed"]) == ("no memory", True)


def test_the_limit_on_checkpoints_spares_a_users_folder(outcomes, root):
    assert sorted(path.name for path in root.glob("first/checkpoint-*")) == [
        "checkpoint-1-best",
        "checkpoint-2",
    ]


def test_a_resumed_adapter_keeps_the_seed_of_its_new_base(outcomes):
    assert "made with seed=42, and this run has 1" in outcomes["reseeded"]
