import dataclasses
import itertools
import json
import os

import pytest

from paddle_fp4 import Recipe
from paddle_fp4.config import options
from paddle_fp4.config.keys import of_command_line, of_recipe_argument
from paddle_fp4.core.recipe import describe, parse
from paddle_fp4.core.settings import Settings


def from_env(**variables):
    os.environ.update(variables)
    return Recipe.from_env()


def test_the_defaults():
    assert Settings.parse().recipe is None
    assert dataclasses.astuple(Recipe.from_env()) == ("fp4", True, True, True, 0.99, True)
    assert dataclasses.astuple(Recipe.preset("msamp")) == ("msamp", True, True, True, 0.99, False)


def test_a_recipe_is_frozen_and_takes_overrides():
    recipe = Recipe.preset("fp4", clip=0.97, dge=False, fp4_compensate=False)
    assert (recipe.clip, recipe.dge, recipe.compensate) == (0.97, False, False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.clip = 1


@pytest.mark.parametrize("text", ["0", "false", "OFF", " No "])
def test_an_operand_can_stay_in_fp8(text):
    assert from_env(FLAGS_FP4_ACTIVATION=text).scheme.input[0].format == "e4m3"
    recipe = from_env(FLAGS_FP4_ACTIVATION="Yes", FLAGS_FP4_WEIGHT=text)
    assert (recipe.scheme.input[0].format, recipe.scheme.weight[0].format, recipe.dge) == (
        "e2m1",
        "e4m3",
        False,
    )


def test_ms_amps_variables_switch_on_just_their_parts():
    assert from_env(MSAMP_USE_WEIGHT_SIMULATE_FP4="0").name == "fp4"
    assert from_env(MSAMP_USE_ACTIVATION_SIMULATE_FP4="1") == Recipe.preset("msamp", weight=False)
    assert from_env(MSAMP_USE_WEIGHT_SIMULATE_FP4="1") == Recipe.preset("msamp", dge=False)
    assert from_env(MSAMP_USE_WEIGHT_DIFFERENTIABLE_GRADIENT_ESTIMATOR="1") == Recipe.preset("msamp")


def test_an_option_with_no_effect_is_reported(caplog):
    assert Recipe.preset("off", clip=0.97) == Recipe.preset("off")
    assert "clip=0.97 has no effect under the recipe off" in caplog.text


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"FLAGS_FP4_RECIPE": "fp5"}, "FLAGS_FP4_RECIPE='fp5'.*fp4, fp8"),
        ({"FLAGS_FP4_DGE": "maybe"}, "FLAGS_FP4_DGE='maybe'.*1, true"),
        ({"FLAGS_FP4_CLIP": "0.3"}, r"FLAGS_FP4_CLIP=0.3 is outside \(0.5, 1\]"),
        ({"FLAGS_FP4_CLIP": "high"}, "FLAGS_FP4_CLIP='high' is not a number"),
        ({"FLAGS_FP4_RECIPY": "fp4"}, "Did you mean 'fp4_recipe'"),
        ({"FLAGS_fp4_recipe": "fp4"}, "Write it as FLAGS_FP4_RECIPE"),
        ({"FLAGS_FP4_WEIGHT": "0", "FLAGS_FP4_DGE": "1"}, "dge=True needs FP4 weights"),
        ({"FLAGS_FP4_RECIPE": "fp8", "FLAGS_FP4_DGE": "1"}, "dge=True needs FP4 weights"),
        ({"MSAMP_USE_WEIGHT_DIFFERENTIABLE_GRADIENT_ESTIMATOR": "1"}, "dge=True needs FP4 weights"),
    ],
)
def test_bad_variables_are_named(variables, message):
    with pytest.raises(ValueError, match=message):
        from_env(**variables)


def test_bad_overrides_are_named():
    with pytest.raises(ValueError, match=r"option='clamp'.*weight, activation"):
        Recipe.preset(clamp=0.9)
    with pytest.raises(TypeError, match="dge='no' is not a switch"):
        Recipe.preset(dge="no")


def test_config_values_go_over_the_environment_for_that_config_alone():
    os.environ.update(FLAGS_FP4_RECIPE="fp8", FLAGS_FP4_KEEP_LAST="1")
    before = dict(os.environ)
    with pytest.raises(ValueError, match="fp4_comm_timeout=-1"):
        Settings.parse({"fp4_recipe": "nvfp4", "fp4_comm_timeout": -1})
    found = Settings.parse(
        {
            "FP4_Recipe": False,
            "npu_mc2_recompute": "true",
            "flags_fp4_skip": ["a", "b.*"],
            "fp4_keep_last": "",
        }
    )
    assert found == Settings(recipe=Recipe.preset("off"), recipe_text="off", regather=True, skip=("a", "b.*"))
    of_environment = Settings(recipe=Recipe.preset("fp8"), recipe_text="fp8", keep_last=1)
    assert Settings.parse() == Settings.from_env() == of_environment
    assert dict(os.environ) == before and options.key_of("learning_rate") is None


def test_only_what_paddlenlp_reads_is_copied_to_the_environment():
    os.environ.update(FLAGS_NPU_MC2_Recompute="yes")
    before = dict(os.environ)
    options.share_with_paddlenlp({"fp4_recipe": "fp8", "fp4_comm": "peer", "npu_mc2": True})
    assert dict(os.environ) == before | {"FLAGS_NPU_MC2": "1", "FLAGS_NPU_MC2_Recompute": "1"}


def test_a_scripts_command_line_serves_only_calls_with_no_config():
    with options.script_started_with({"fp4_recipe": "fp8"}):
        assert Recipe.from_env().name == Settings.from_env().recipe.name == "fp8"
        assert Settings.parse({"fp4_fuse": 0}).recipe is None
    assert Settings.from_env().recipe is None


def test_settings_follow_the_environment_and_are_frozen():
    first = Settings.from_env()
    os.environ["FLAGS_FP4_COMM_TIMEOUT"] = "7"
    assert (first.timeout, Settings.from_env().timeout) == (1800, 7)
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.timeout = 1


OVERRIDES = (("down_proj", Recipe.preset("fp4", dge=False)), ("layers.0", Recipe.preset("off")))


@pytest.mark.parametrize(
    "field, written, value",
    [
        ("fuse", "no", False),
        ("mlp_checkpoint", 2.0, 2),
        ("keep_last", "02", 2),
        ("mlp_fp8", 1.0, True),
        ("reuse_weights", None, "auto"),
        ("reuse_weights", 0, "off"),
        ("reuse_weights", True, "operands"),
        ("reuse_weights", "Packed", "packed"),
        ("weight_gradient", True, "fp8"),
        ("weight_gradient", "FP8", "fp8"),
        ("weight_gradient", 0, "off"),
        ("switch_step", 1, 1),
        ("switch_step", "1e3", 1000),
        ("switch_step", 0.9, 0.9),
        ("switch_step", "75%", 0.75),
        ("switch_recipe", False, Recipe.preset("off")),
        ("switch_recipe", "FP4:DGE=off", Recipe.preset("fp4", dge=False)),
        ("overrides", {"down_proj": "fp4:dge=0", "layers.0": False}, OVERRIDES),
        ("overrides", "down_proj=fp4:dge=0, layers.0=off", OVERRIDES),
        ("overrides", ["down_proj=fp4:dge=0", "layers.0=off"], OVERRIDES),
    ],
)
def test_keys_become_typed_fields(field, written, value):
    settings = Settings.parse({"fp4_switch_step": 5, "fp4_switch_recipe": "fp8", f"fp4_{field}": written})
    found = getattr(settings, field)
    assert found == value and type(found) is type(value)
    # Parsed keys are written to JSON, for a worker or a resumed run, and must mean the same when read back.
    keys = options.parse_keys({f"fp4_{field}": written})
    assert repr(options.parse_keys(json.loads(json.dumps(keys)))) == repr(keys)


@pytest.mark.parametrize(
    "values, message",
    [
        *(
            ({"fp4_switch_step": step}, "share of the run")
            for step in (0, -1, 1.0, 2.5, "100%", "nan", "inf")
        ),
        ({"fp4_switch_step": 5}, "fp4_switch_recipe is not set"),
        ({"fp4_switch_recipe": "off"}, "fp4_switch_step is not set"),
        ({"fp4_switch_recipe": "fp4:dge"}, "fp4_switch_recipe: .*name=value"),
        ({"fp4_switch_recipe": "fp4:dge=0:dge=1"}, "sets dge twice"),
        ({"fp4_recipe": "fp5:dge=0"}, "fp4_recipe: recipe='fp5' is not known"),
        ({"fp4_recipe": "fp4:dge"}, "fp4_recipe: .*name=value"),
        ({"fp4_recipe": "fp4:clip=0.3"}, r"fp4_recipe: clip=0.3 is outside \(0.5, 1\]"),
        ({"fp4_recipe": "fp4:skip=a"}, "fp4_recipe: option='skip' is not known"),
        ({"fp4_recipe": "fp8:dge=1"}, "dge=True needs FP4 weights"),
        ({"fp4_recipe": "fp4:dge=0", "FP4_DGE": 1}, "fp4_recipe=fp4:dge=0 and fp4_dge=True set one option"),
        ({"fp4_overrides": "down_proj"}, "does not map layer names to recipes"),
        ({"fp4_overrides": {"a": "fp5"}}, "fp4_overrides: recipe='fp5'"),
        ({"fp4_overrides": {"a": "fp8:dge=1"}}, "fp4_overrides: dge=True needs"),
        ({"fp4_overrides": {"a": "fp8:skip=b"}}, "option='skip'"),
        ({"fp4_recipe": ","}, "fp4_recipe=',' is not known"),
        ({"fp4_keep_first": -1}, "whole number of blocks"),
        ({"fp4_mlp_checkpoint": 3}, "0, 1, 2"),
    ],
)
def test_bad_keys_are_named(values, message):
    with pytest.raises(ValueError, match=message):
        Settings.parse(values)


GENTLE = Recipe.preset("fp4", clip=0.97, dge=False)


def test_the_main_recipe_may_be_a_text_in_a_key_and_in_a_variable():
    assert Settings.parse({"fp4_recipe": " FP4:DGE=off: clip=0.97"}).recipe == GENTLE
    assert Settings.parse({"fp4_recipe": "fp4:dge=0", "fp4_clip": 0.97, "fp4_dge": "no"}).recipe == GENTLE
    assert from_env(FLAGS_FP4_RECIPE="fp4:clip=0.97:dge=0") == Settings.from_env().recipe == GENTLE
    with pytest.raises(ValueError, match="set one option to different values"):
        from_env(FLAGS_FP4_DGE="1")
    msamp = Settings.parse(
        {"fp4_recipe": "msamp:clip=0.9", "fp4_dge": "", "msamp_use_weight_simulate_fp4": 1}
    )
    assert msamp.recipe == Recipe.preset("msamp", activation=False, dge=False, clip=0.9)


@pytest.mark.parametrize(
    "earlier, later, recipe",
    [
        ({"fp4_dge": 1, "fp4_clip": 0.97}, {"fp4_recipe": "fp4:dge=0"}, "fp4:dge=0:clip=0.97"),
        ({"fp4_recipe": "fp4:dge=0:clip=0.97"}, {"fp4_dge": 1}, "fp4:clip=0.97"),
        ({"fp4_recipe": "fp4:dge=0:clip=0.97"}, {"fp4_clip": ""}, "fp4:dge=0"),
        ({"fp4_recipe": "fp4:dge=0:clip=0.97"}, {"fp4_recipe": "fp4"}, "fp4"),
        ({"fp4_recipe": "fp4:dge=1"}, {"fp4_recipe": "fp8"}, "fp8"),
    ],
)
def test_the_later_source_sets_an_option_whether_in_the_text_or_as_a_key(earlier, later, recipe, tmp_path):
    def as_words(config):
        return [f"--{key}={value}" for key, value in config.items()]

    config = tmp_path / "config.json"
    config.write_text(json.dumps(earlier))
    for words in ([str(config), *as_words(later)], as_words(earlier) + as_words(later)):
        assert describe(Settings.parse(of_command_line(words)).recipe) == recipe
    os.environ.update({f"FLAGS_{key.upper()}": str(value) for key, value in earlier.items()})
    assert describe(Settings.parse(later).recipe) == recipe


def test_a_recipes_text_keeps_every_digit():
    recipe = Recipe.preset("fp4", clip=0.99999995)
    assert parse(describe(recipe)) == Settings.parse({"fp4_recipe": "fp4:clip=0.99999995"}).recipe == recipe


def test_recipe_texts():
    assert of_recipe_argument("NVFP4:skip=a.0,B:switch_recipe=fp4:dge=0") == {
        "fp4_recipe": "nvfp4",
        "fp4_skip": ("a.0", "B"),
        "fp4_switch_recipe": "fp4:dge=0",
    }
    assert parse("fp4:clip=0.97:dge=0") == Recipe.preset("fp4", clip=0.97, dge=False)
    assert describe(Recipe.preset("fp4", clip=0.97, dge=False)) == "fp4:dge=0:clip=0.97"


@pytest.mark.parametrize("overrides", ["down=fp8,up=fp4:dge=0", '{"down": "fp8", "up": "fp4:dge=0"}'])
def test_a_recipes_options_may_come_in_any_order(overrides):
    texts = {"overrides": overrides, "switch_recipe": "fp4:clip=0.9", "switch_step": "5", "skip": "a,b"}
    wanted = {
        "fp4_recipe": "fp4",
        "fp4_overrides": {"down": "fp8", "up": "fp4:dge=0"},
        "fp4_switch_recipe": "fp4:clip=0.9",
        "fp4_switch_step": 5,
        "fp4_skip": ("a", "b"),
    }
    for order in itertools.permutations(texts):
        assert of_recipe_argument(":".join(["fp4", *(f"{key}={texts[key]}" for key in order)])) == wanted


@pytest.mark.parametrize(
    "text, overrides, own",
    [
        ("fp4:overrides=up=fp4:dge=0", {"up": "fp4:dge=0"}, None),
        ("fp4:dge=0:overrides=up=fp4", {"up": "fp4"}, False),
        ("fp4:overrides=up=fp4: Keep-Last = 1:dge=0", {"up": "fp4"}, False),
        ('fp4:overrides={"up": "fp4"}:dge=0', {"up": "fp4"}, False),
    ],
)
def test_an_option_straight_after_an_inner_recipe_belongs_to_it(text, overrides, own):
    found = of_recipe_argument(text)
    assert (found["fp4_overrides"], found.get("fp4_dge")) == (overrides, own)


def test_a_misspelt_key_after_an_inner_recipe_is_named():
    with pytest.raises(ValueError, match="Did you mean 'fp4_keep_last'"):
        of_recipe_argument("fp4:overrides=up=fp8:keep_lst=1")


@pytest.mark.parametrize("text", ["a=fp8,b=fp4,a=off", '{"a": "fp8", "b": "fp4", "a": "off"}'])
def test_a_repeated_override_counts_where_it_stands_last(text):
    assert Settings.parse({"fp4_overrides": text}).override_texts == (("b", "fp4"), ("a", "off"))


def test_a_key_inside_a_configs_recipe_is_pointed_to():
    with pytest.raises(ValueError, match="If you mean the key fp4_wire, set it by itself"):
        Settings.parse({"fp4_recipe": "fp4:wire=8"})


def test_a_variable_with_a_keys_name_gets_one_warning_and_others_none(caplog):
    os.environ.update(fp4_keep_last="1", FP4_CLIP="0.9", FP4_HOME="/opt", FP4_WIRE="")
    for _ in range(2):
        assert Settings.parse({"fp4_clip": 0.9}).keep_last == 0
    assert caplog.messages == ["The variable fp4_keep_last is not read. Write it as FLAGS_FP4_KEEP_LAST."]
