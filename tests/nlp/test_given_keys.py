"""Keys that a script was given reach its Trainer, however it rebuilds its arguments, or the run fails."""

import copy
import dataclasses
import json
import os
import sys
import unittest

import paddle
import pytest

from harness import launcher
from paddle_fp4.config.errors import ConfigError
from tests.paddlefleet.library import FOLDER


@dataclasses.dataclass
class ModelArguments:
    width: int = 16


def forked(function, *args):
    return launcher.call(function, *args, nproc=1, preload=launcher.PADDLENLP)[0]


def new_model():
    return paddle.nn.Sequential(paddle.nn.Linear(16, 16))


def start(folder):
    from paddlenlp.trainer import PdArgumentParser, TrainingArguments

    from paddle_fp4.integrations.script import hook

    sys.argv[1:] = []
    hook().activate()
    stock = {"output_dir": str(folder), "device": "cpu", "report_to": "none"}
    return PdArgumentParser(TrainingArguments), stock


def rebuilt_arguments(folder):
    from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments

    parser, stock = start(folder)
    as_typed = {"refined_recompute": ""}  # PaddleNLP makes a dict of it, and then does not take that

    def recipe(args):
        return getattr(getattr(Trainer(new_model(), args=args).model[0], "recipe", None), "name", None)

    def parsed(values):
        return parser.parse_dict(values | as_typed)[0]

    def replaced(args, **changes):
        return dataclasses.replace(args, **as_typed | changes)

    def through_a_file(args):
        plain = {key: value for key, value in vars(args).items() if isinstance(value, str | int | float)}
        return parsed(json.loads(json.dumps(plain)))

    def in_two_parsers(_):
        words = [f"--{key}={value}" for key, value in stock.items()]
        _, rest = PdArgumentParser(ModelArguments).parse_args_into_dataclasses(
            [*words, "--fp4_recipe=fp8"], return_remaining_strings=True
        )
        return parser.parse_args_into_dataclasses(rest)[0]

    ways = {
        "parsed from asdict": lambda args: parsed(dataclasses.asdict(args)),
        "parsed from vars": lambda args: parsed(vars(args)),
        "parsed from one field": lambda args: parsed(stock | {"output_dir": args.output_dir}),
        "built from a field": lambda args: TrainingArguments(args.output_dir, device="cpu"),
        "replaced": lambda args: replaced(args, output_dir=str(folder / "other")),
        "replaced twice": lambda args: replaced(replaced(args, seed=1), seed=2),
        "copied": copy.copy,
        "through a file": through_a_file,
        "in two parsers": in_two_parsers,
    }
    for name, rebuild in ways.items():
        (args,) = parser.parse_dict(stock | {"fp4_recipe": "fp8", "logging_dir": str(folder / "logs")})
        (baseline,) = parser.parse_dict(dict(stock))
        assert recipe(rebuild(args)) == "fp8", name
        assert recipe(baseline) is None and recipe(replaced(baseline)) is None, name
    assert recipe(parsed(dataclasses.asdict(args) | {"fp4_recipe": "nvfp4"})) == "nvfp4"


def test_rebuilt_arguments_keep_their_keys_and_a_baselines_get_none(tmp_path):
    forked(rebuilt_arguments, tmp_path)


def other_keys(folder):
    from paddlenlp.trainer import PdArgumentParser, TrainingArguments

    from paddle_fp4.integrations.script import hook

    config = {"output_dir": str(folder), "logging_dir": "a b", "device": "cpu", "report_to": ["none"]}
    config |= {"learning_rate": 3e-05, "max_steps": -1, "do_eval": True, "recompute": "false", "seed": "7"}
    config |= {"label_names": ["a", "b"], "save_strategy": "no", "run_name": "0100", "warmup_rat": 0.1}

    def parsed(keys):
        (folder / "config.json").write_text(json.dumps(config | keys))
        (args,) = PdArgumentParser(TrainingArguments).parse_json_file(folder / "config.json")
        return args

    stock = parsed({})
    hook().activate()
    ours = parsed({"fp4_recipe": "fp4:dge=0", "fp4_overrides": {"a": "fp8"}, "fp4_skip": ["b", "c"]})
    assert ours.fp4_keys == {"fp4_recipe": "fp4:dge=0", "fp4_overrides": {"a": "fp8"}, "fp4_skip": ("b", "c")}
    assert dataclasses.asdict(ours) == dataclasses.asdict(stock) and ours.warmup_ratio == 0.1


def test_fp4_keys_do_not_change_what_the_library_makes_of_the_other_keys(tmp_path):
    forked(other_keys, tmp_path)


def unprepared_trainers(folder):
    from paddlenlp.trainer import Trainer

    from paddle_fp4.integrations.script import hook

    class OwnStart(Trainer):
        def __init__(self, model, args):
            self.model, self.args = model, args

    parser, stock = start(folder)
    (args,), (baseline,) = parser.parse_dict(stock | {"fp4_recipe": "fp8"}), parser.parse_dict(dict(stock))
    for method in ("train", "evaluate"):
        with pytest.raises(ConfigError, match="this OwnStart has not applied them"):
            getattr(OwnStart(new_model(), args), method)()
    with pytest.raises(ConfigError, match=r"\(fp4_recipe\), but the script built no Trainer"):
        hook().check_keys_were_taken()
    Trainer(new_model(), args=baseline)
    with pytest.raises(ConfigError, match="no Trainer got them"):
        hook().check_keys_were_taken()
    Trainer(new_model(), args=args)
    hook().check_keys_were_taken()


def test_keys_that_no_trainer_applies_are_an_error(tmp_path):
    forked(unprepared_trainers, tmp_path)


def keys_from_elsewhere(folder):
    from paddlenlp.trainer import PdArgumentParser, Trainer

    from paddle_fp4.integrations.script import hook

    parser, stock = start(folder)
    config = stock | {"fp4_recipe": "fp8"}
    parser.parse_dict(dict(config))
    PdArgumentParser(ModelArguments).parse_dict(dict(config))
    (baseline,) = parser.parse_dict(dict(stock))
    assert type(Trainer(new_model(), args=baseline).model[0]) is paddle.nn.Linear
    os.environ["FLAGS_FP4_RECIPE"] = "nvfp4"
    assert Trainer(new_model(), args=baseline).model[0].recipe.name == "nvfp4"
    hook().check_keys_were_taken()


def test_a_config_read_twice_leaves_a_baseline_alone_and_a_variable_counts_as_taken(tmp_path):
    forked(keys_from_elsewhere, tmp_path)


@pytest.mark.parametrize(("keys", "status"), [({"fp4_recipe": "fp4"}, 2), ({"FLAGS_NPU_MC2": 1}, 0), ({}, 0)])
def test_under_the_hook_a_script_without_a_trainer_fails_and_its_files_are_whole(tmp_path, keys, status):
    script, written = tmp_path / "script.py", tmp_path / "written.txt"
    script.write_text(
        f"import sys; sys.path.append({str(FOLDER)!r})\n"
        "from paddle_fp4.nlp.startup import watch; watch()\n"
        "from paddlefleet.trainer import PdArgumentParser, TrainingArguments\n"
        f"PdArgumentParser([TrainingArguments]).parse_dict({keys | {'output_dir': 'out'}})\n"
        f"sys.left_open = open({str(written)!r}, 'w'); sys.left_open.write('all of it')\n"
    )
    result = launcher.launch(script, nproc=1, check=False)
    assert result.returncode == status and ("built no Trainer" in result.rank_logs[0]) == bool(status)
    assert written.read_text() == "all of it"


def keys_that_the_hook_could_miss(folder):
    from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments

    from paddle_fp4.integrations.script import hook

    def parsed(entries):
        stock = json.dumps({"output_dir": str(folder), "device": "cpu", "report_to": "none"})
        (folder / "config.json").write_text(f"{stock[:-1]}, {entries}}}")
        return PdArgumentParser(TrainingArguments).parse_json_file(folder / "config.json")[0]

    sys.argv[1:] = []
    os.environ["FP4_RECIPE"] = "fp4"
    del sys.modules["paddle_fp4.cli"]  # The harness imports it, and the hook stands back for our commands.
    hook()
    args = parsed('"seed": 1, "seed": 2')
    with unittest.TestCase().assertLogs("paddle_fp4") as logs:
        Trainer(new_model(), args=args)
    assert "Write it as FLAGS_FP4_RECIPE" in logs.output[0] and args.seed == 2 and not hook().is_active
    with pytest.raises(ConfigError, match="fp4_recipe is set twice"):
        parsed('"fp4_recipe": "fp4", "fp4_recipe": "fp8"')


def test_the_hook_notices_a_misnamed_variable_and_a_repeated_key(tmp_path):
    forked(keys_that_the_hook_could_miss, tmp_path)
