import paddle
import pytest
from numpy.testing import assert_array_equal

import paddle_fp4 as fp4
from tests.tensors import array, normal, tensor


class Doubled(paddle.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Named(paddle.nn.Linear):
    def title(self):
        return "kept"


def build():
    layers = {name: paddle.nn.Linear(8, 8) for name in ("first", "lm_head", "not_lm_head", "patched")}
    blocks = paddle.nn.LayerList([paddle.nn.Sequential(paddle.nn.Linear(8, 8)) for _ in range(11)])
    model = paddle.nn.LayerDict({**layers, "doubled": Doubled(8, 8), "named": Named(8, 8), "blocks": blocks})
    model["patched"].forward = lambda x: x
    return model


def test_it_keeps_parameters_hooks_and_keys():
    model, calls = build(), []
    first, parameters, keys = model["first"], model.parameters(), list(model.state_dict())
    first.register_forward_post_hook(lambda *_: calls.append(1))
    fp4.convert(model)
    assert model["first"] is first and type(first) is fp4.Linear
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    twin = fp4.Linear(8, 8)
    twin.set_state_dict(first.state_dict())
    assert_array_equal(array(first(tensor(normal(3, 8)))), array(twin(tensor(normal(3, 8)))))
    assert calls == [1]


def test_the_report_gives_each_linear_its_fate():
    model = build()
    report = fp4.convert(model, "fp8")
    left = {entry.name: entry.reason for entry in report.entries if not entry.converted}
    assert left.keys() == {"lm_head", "patched", "doubled"}
    assert (
        "skip pattern" in left["lm_head"]
        and "own forward" in left["doubled"]
        and "own forward" in left["patched"]
    )
    assert str(report).splitlines()[0] == "Converted 14 of 17 linear layers to fp8:"
    assert type(model["doubled"]) is Doubled and type(model["lm_head"]) is paddle.nn.Linear
    assert isinstance(model["named"], fp4.Linear) and model["named"].title() == "kept"


def test_skip_patterns_match_whole_parts_and_the_flag_adds_to_them(monkeypatch):
    monkeypatch.setenv("FLAGS_FP4_SKIP", "first, *_head")
    converted = fp4.convert(build(), skip="blocks.1").converted
    assert converted == ["named", *(f"blocks.{i}.0" for i in range(11) if i != 1)]


def test_converting_again_changes_the_recipe_and_otherwise_keeps_the_state():
    layer = paddle.nn.Linear(4, 4)
    fp4.convert(layer, "fp8")
    layer(paddle.ones([4]))
    fp4.convert(layer, "fp8")
    assert layer.fp4_state.input.amax_history == [1]
    fp4.convert(layer, "fp4")
    assert layer.recipe.name == "fp4" and list(layer.state_dict()) == ["weight", "bias"]


def test_bad_arguments_change_nothing():
    model = build()
    for options, message in [
        ({"recipe": "x"}, "recipe='x'"),
        ({"skip": [1]}, "skip="),
        ({"backend": "x"}, "backend='x'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fp4.convert(model, **options)
    assert type(model["first"]) is paddle.nn.Linear
    with pytest.raises(TypeError, match="model is a dict"):
        fp4.convert({})
