import argparse

import pytest

from paddle_fp4.config import keys as config
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.options import VARIABLES
from paddle_fp4.core.settings import Settings


@pytest.fixture
def parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--learning_rate", type=float)
    parser.add_argument("--buffer_MB", type=int)
    parser.add_argument("--save_strategy", choices=["no", "steps"])
    parser.add_argument("--names", nargs="+")
    return parser


# A text and its value, for the options where "1" does not mean 1.
NOT_ONE = {
    "FP4_RECIPE": ("fp8", "fp8"),
    "FP4_SWITCH_RECIPE": ("fp8", "fp8"),
    "FP4_SKIP": ("a", ("a",)),
    "FP4_COMM": ("peer", "peer"),
    "FP4_WIRE": ("8", 8),
    "FP4_OVERRIDES": ("a=fp8", {"a": "fp8"}),
    "FP4_REUSE_WEIGHTS": ("1", "operands"),
    "FP4_WEIGHT_GRADIENT": ("1", "fp8"),
}


@pytest.mark.parametrize("name", VARIABLES)
def test_every_flag_is_a_key_and_an_argument_in_any_spelling(name):
    bare = name.removeprefix("FLAGS_")
    text, value = NOT_ONE.get(bare, ("1", 1))
    ours = {bare.lower(): value}
    for key in (name, name.lower(), bare.upper(), bare.title(), f"flags_{bare}"):
        assert config.split_config({key: text, "other": 2}) == (ours, {"other": 2})
        for words in ([f"--{key}", text], [f"--{key}={text}"]):
            assert config.split_arguments(["x", *words, "--other", "2"]) == (ours, ["x", "--other", "2"])


def test_the_last_argument_wins_and_a_bare_switch_is_on():
    words = ["--fp4_recipe", "fp8", "--fp4_skip", "a", "b", "--npu_mc2", "--FP4-RECIPE", "off"]
    expected = {"fp4_recipe": "off", "fp4_skip": ("a", "b"), "npu_mc2": True}
    assert config.split_arguments(words) == (expected, [])


def test_two_spellings_of_a_flag_must_agree():
    with pytest.raises(ConfigError, match="fp4_recipe is set twice"):
        config.split_config({"fp4_recipe": "fp4", "FLAGS_FP4_RECIPE": "fp8"})


def test_the_config_beats_the_environment(monkeypatch):
    monkeypatch.setenv("FLAGS_FP4_RECIPE", "fp8")
    recipe = Settings.parse({"fp4_recipe": "FP4", "fp4_clip": "0.97", "fp4_dge": "False"}).recipe
    assert (recipe.name, recipe.clip, recipe.dge) == ("fp4", 0.97, False)
    assert Settings.parse().recipe.name == "fp8"


def test_nan_is_a_bad_value_not_a_second_one():
    with pytest.raises(ConfigError, match="nan"):
        Settings.parse(config.split_config({"fp4_clip": float("nan")})[0])


def test_the_start_of_a_key_passes_only_where_the_parser_takes_it(parser):
    config.reject_unknown_keys(["--learning", "1"], parser)
    parser.allow_abbrev = False
    with pytest.raises(ConfigError, match="nearest valid one is 'learning_rate'"):
        config.reject_unknown_keys(["--learning", "1"], parser)


def test_other_keys_take_the_parsers_letter_case(parser):
    keys = {"Learning_Rate": "-1e-3", "buffer_mb": 4.0, "save_strategy": "No", "names": ["a", "b"], "x": None}
    values = parser.parse_args(config.config_to_arguments(keys, parser))
    assert vars(values) == {
        "learning_rate": -1e-3,
        "buffer_MB": 4,
        "save_strategy": "no",
        "names": ["a", "b"],
    }


@pytest.mark.parametrize(
    ("key", "nearest"),
    [("lerning_rate", "learning_rate"), ("fp4recipe", "fp4_recipe"), ("fp4_recipie", "fp4_recipe")],
)
def test_a_misspelt_key_gets_the_nearest_one(parser, key, nearest):
    with pytest.raises(ConfigError, match=f"{key}.*{nearest}"):
        config.reject_unknown_keys(config.split_arguments([f"--{key}", "1"])[1], parser)


@pytest.mark.parametrize(
    ("key", "meant"), [("lr", "learning_rate"), ("model", "model_name_or_path"), ("wire", "fp4_wire")]
)
def test_a_short_name_gets_the_key_that_it_stands_for(parser, key, meant):
    parser.allow_abbrev = False
    for name in ("--lora", "--model_type", "--model_name_or_path"):
        parser.add_argument(name)
    with pytest.raises(ConfigError, match=f"nearest valid one is '{meant}'"):
        config.reject_unknown_keys([f"--{key}", "1"], parser)


@pytest.mark.parametrize("words", [["--fp4_skip", "q_proj", "tiny.yaml"], ["--fp4_distill", "tiny.JSON"]])
def test_a_config_is_not_taken_for_a_keys_value(words):
    with pytest.raises(ConfigError, match="Put the config before the keys"):
        config.split_arguments(words)


@pytest.mark.parametrize(
    ("words", "patterns"),
    [
        (['["q_proj","layers.[0-3]"]'], ("q_proj", "layers.[0-3]")),
        (["['q_proj']"], ("q_proj",)),
        (["[q_proj,", "k_proj]"], ("q_proj", "k_proj")),
        (["[qk]_proj,layers.[0-3]"], ("[qk]_proj", "layers.[0-3]")),
        (["[0-3]"], ("[0-3]",)),
    ],
)
def test_patterns_may_be_written_as_a_configs_list(words, patterns):
    assert config.split_arguments(["--fp4_skip", *words]) == ({"fp4_skip": patterns}, [])


def test_a_list_that_a_yaml_sets_twice_must_agree(tmp_path):
    (tmp_path / "a.yaml").write_text("fp4_skip: [a]\nfp4_skip: [a]")
    assert config.of_command_line([str(tmp_path / "a.yaml")]) == {"fp4_skip": ("a",)}
    (tmp_path / "a.yaml").write_text("fp4_skip: [a]\nfp4_skip: [b]")
    with pytest.raises(ConfigError, match="fp4_skip is set twice"):
        config.of_command_line([str(tmp_path / "a.yaml")])
