import pytest

from paddle_fp4 import Recipe
from paddle_fp4.core.selection import choose, warnings_about
from paddle_fp4.core.settings import Settings

FP4, FP8, OFF = map(Recipe.preset, ("fp4", "fp8", "off"))
# In alphabetical order, as in a weight file.
LLAMA = sorted(
    [*(f"llama.layers.{i}.mlp.{part}_proj" for i in range(12) for part in ("gate", "down")), "lm_head"]
)


def left_alone(names, **options):
    return {
        name
        for name, choice in choose(Settings(recipe=FP4, **options), names).items()
        if choice.recipe is None
    }


def test_blocks_count_by_number_and_beat_overrides():
    left = left_alone(LLAMA, skip=(), keep_first=1, keep_last=2, overrides=(("down_proj", FP8),))
    assert left == {f"llama.layers.{i}.mlp.{part}_proj" for i in (0, 10, 11) for part in ("gate", "down")} | {
        "lm_head"
    }
    assert left_alone(LLAMA, keep_last=99) == set(LLAMA)


def test_each_list_of_blocks_counts_by_itself_and_experts_are_not_blocks():
    names = [
        f"{stack}.{i}.experts.{j}.fc" for stack in ("encoder", "decoder") for i in (0, 1) for j in (0, 1)
    ]
    assert left_alone(names, keep_last=1) == {name for name in names if name.split(".")[1] == "1"}


@pytest.mark.parametrize(
    "routers, others",
    [
        (["block_sparse_moe.gate"], ["block_sparse_moe.experts.0.w1"]),
        (["block_sparse_moe.gate"], []),
        (["mlp.gate", "mlp.shared_expert_gate"], ["mlp.experts.0.gate_proj", "mlp.shared_expert.gate_proj"]),
        (["mlp.gate.wg"], ["mlp.experts.0.gate", "mlp.shared_experts.gate"]),
        (["feed_forward.router"], ["feed_forward.experts.0.gate_up_fused_proj"]),
        ([], ["mlp.gate", "mlp.up", "mlp.gate_proj"]),
    ],
)
def test_routers_are_left_alone(routers, others):
    routers, others = ([f"qwen2_moe.layers.0.{name}" for name in names] for names in (routers, others))
    assert left_alone(routers + others) == set(routers)


def test_only_an_override_that_names_a_router_converts_it():
    names = ["layers.0.mlp.gate", "layers.0.mlp.experts.0.w1"]
    assert left_alone(names, overrides=(("layers.0", FP8), ("*", FP8))) == {names[0]}
    assert left_alone(names, overrides=(("mlp.gate", FP8),)) == set()


@pytest.mark.parametrize(
    "head, own_name",
    [
        ("lm_head", "lm_head"),
        ("model.lm_head.decoder", "lm_head"),
        ("3.lm_head", "lm_head"),
        ("chatglm_v2.output_layer", "output_layer"),
        ("cls.predictions.decoder", "predictions.decoder"),
        ("vocab_projector", "vocab_projector"),
    ],
)
def test_only_an_override_that_names_the_head_converts_it(head, own_name):
    names = [head, "layers.0.output_layer", "decoder.fc", "attention"]
    assert left_alone(names) == left_alone(names, overrides=(("*", FP8),)) == {head}
    assert left_alone(names, skip=("attention",)) == {head, "attention"}
    assert left_alone(names, overrides=((own_name, FP8),)) == set()


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"skip": ("lm_head", "layers.11", "embed_tokens")}, None),
        ({"skip": ("lm_head", "layer.3")}, "'layer.3' matches no layer. The nearest name is 'layers.3'."),
        ({"skip": ("lm_head", "DOWN_PROJ")}, "The nearest name is 'down_proj'."),
        ({"overrides": (("down_prj", FP8),)}, "no linear layer. The nearest name is 'down_proj'."),
        ({"overrides": (("layers.0", FP8),), "keep_first": 1}, "'layers.0' has no effect"),
        ({"skip": ("layers.0",)}, None),
        ({"skip": ("lm_head",), "overrides": (("lm_head", FP8),)}, "'lm_head' has no effect"),
        ({"skip": (), "overrides": (("lm_head", FP8),)}, None),
        ({"skip": (), "recipe": OFF}, None),
    ],
)
def test_warnings(options, expected):
    settings = Settings(**{"recipe": FP4} | options)
    found = warnings_about(settings, choose(settings, LLAMA), ["llama.embed_tokens"])
    assert [expected in warning for warning in found] == ([] if expected is None else [True]), found


def test_keeping_blocks_of_a_model_that_has_none_is_a_warning():
    settings = Settings(recipe=FP4, keep_first=1)
    (warning,) = warnings_about(settings, choose(settings, ["fc1", "fc2"]))
    assert "no linear lies in a numbered block" in warning
