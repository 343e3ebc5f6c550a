import dataclasses
import os

import pytest

from paddle_fp4 import Recipe
from paddle_fp4.core import flags


def from_env(**variables):
    os.environ.update(variables)
    return Recipe.from_env()


def test_the_defaults():
    assert Recipe.requested() is None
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


def test_config_values_go_over_the_environment_all_or_none():
    os.environ["FLAGS_FP4_RECIPE"] = "fp8"
    with pytest.raises(ValueError, match="fp4_comm_timeout=-1"):
        flags.export({"fp4_recipe": "nvfp4", "fp4_comm_timeout": -1})
    assert flags.read("FLAGS_FP4_RECIPE") == "fp8"
    flags.export({"FP4_Recipe": False, "npu_mc2_recompute": "true", "flags_fp4_skip": ["a", "b.*"]})
    names = "FLAGS_FP4_RECIPE", "FLAGS_NPU_MC2_Recompute", "FLAGS_FP4_SKIP"
    assert [flags.read(name) for name in names] == ["off", True, ("a", "b.*")]
    assert flags.flag_name("learning_rate") is None
