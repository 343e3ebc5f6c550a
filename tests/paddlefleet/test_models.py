"""What is refused, what is fused, what the report says, and the keys, all on PaddleFleet's stand-in."""

import json
from types import SimpleNamespace

import paddle
import pytest

import paddle_fp4 as fp4
from harness.launcher import launch
from paddle_fp4.cli.memory import measure_kept
from paddle_fp4.integrations import startup
from paddle_fp4.integrations.trainer.monitor import FP4Monitor
from tests.paddlefleet.library import FOLDER, MLP, GroupedMLPExpert, layers
from tests.paddlefleet.parts import KINDS, assert_same, config, converted, linear, step
from tests.tensors import normal, tensor

X = normal(6, 2, 32)


def refusal(layer):
    cls = type(layer)
    (entry,) = fp4.convert(layer, "fp4").entries
    assert (type(layer) is cls) == bool(entry.reason)
    return entry.reason


@pytest.mark.parametrize("kind", KINDS)
def test_an_option_that_cannot_be_honoured_is_named(kind, monkeypatch):
    for option, value in {
        "cpu_offloading": True,
        "defer_embedding_wgrad_compute": True,
        "gpt_model_use_experimental_version": True,
        "p2p_overlap_dw_calc": ["moe_shared_expert_down_proj"],
        "use_accuracy_compatible": True,
    }.items():
        assert f"has {option} on" in refusal(linear(kind, config(**{option: value})))
    monkeypatch.setenv("FLAGS_use_accuracy_compatible_kernel", "1")
    assert "FLAGS_use_accuracy_compatible_kernel" in refusal(linear(kind))


def test_experts_that_paddlefleet_does_not_call_are_left_alone():
    def expert(**options):
        settings = config(**{"expert_model_parallel_size": 2} | options)
        return linear("RowParallelLinear", settings, is_expert=True, skip_bias_add=True)

    assert "Set moe_use_fusion_node: false and moe_expert_fusion: false" in refusal(expert())
    assert not refusal(expert(moe_use_fusion_node=False))
    assert not refusal(expert(moe_token_dispatcher_type="alltoall"))
    assert not refusal(expert(expert_model_parallel_size=1))
    unsummed = expert(moe_use_fusion_node=False)
    unsummed.skip_bias_add = False
    assert "explicit_expert_comm without skip_bias_add" in refusal(unsummed)


@pytest.mark.parametrize("recipe", ["off", "fp8"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_its_own_fp8_is_refused_before_any_layer_changes(recipe, everywhere):
    mlp = MLP(config(fp8="e4m3", full_fp8_computation=everywhere))
    model = paddle.nn.Sequential(paddle.nn.Linear(8, 8), mlp)
    with pytest.raises(ValueError, match=r"1\.up_gate_proj has fp8='e4m3', which is PaddleFleet's own FP8"):
        fp4.convert(model, recipe)
    assert type(model[0]) is paddle.nn.Linear
    assert fp4.convert(model, recipe, skip="1").converted == ["0"]


@pytest.mark.parametrize("build", [MLP, lambda settings: GroupedMLPExpert(3, settings)])
def test_its_own_4_bit_experts_are_refused(build):
    with pytest.raises(ValueError, match="has use_w4a8=True, which is PaddleFleet's own 4-bit training"):
        fp4.convert(build(config(use_w4a8=True)), "nvfp4")


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_without_one_of_its_attributes_is_refused_or_runs_without_it(kind):
    refused = set()
    for name in vars(linear(kind)).keys() - vars(paddle.nn.Layer()).keys():
        layer = linear(kind)
        del vars(layer)[name]
        if reason := refusal(layer):
            assert f"lacks {name}," in reason
            refused.add(name)
        else:
            step(layer, X)
    assert {"config", "skip_bias_add"} <= refused


def test_a_layer_that_is_not_as_it_was_read_is_left_alone(monkeypatch):
    class Head(layers.ColumnParallelLinear):
        def forward(self, inputs):
            return super().forward(inputs["hidden_states"], self.weight.T)

    head, transposed = linear(KINDS[1]), linear(KINDS[1])
    head.__class__, transposed.weight = Head, transposed.create_parameter([64, 32])
    assert "own forward" in refusal(head)
    assert "is not [input_size, output_size_per_partition]" in refusal(transposed)
    assert "no weight" in refusal(linear(KINDS[1], skip_weight_param_allocation=True))
    newer = (lambda self, input_, residual=None: None).__code__
    monkeypatch.setattr(layers.RowParallelLinear.forward, "__code__", newer)
    assert "takes residual" in refusal(linear(KINDS[2]))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, ""),
        ({"use_bias": True}, "up_gate_proj has a bias"),
        ({"gated_linear_unit": False}, "its config.gated_linear_unit is False"),
        ({"activation_func_clamp_value": 0.5}, "its config.activation_func_clamp_value is 0.5"),
        ({"glu_linear_offset": 1.0}, "its config.glu_linear_offset is 1.0"),
        ({"hidden_act": paddle.nn.functional.gelu}, "its activation is not SwiGLU"),
    ],
)
def test_an_mlp_is_fused_or_says_why_not(options, reason):
    stock, mlp = MLP(config(**options)), MLP(config(**options))
    assert [part.reason for part in fp4.convert(mlp, "off").fusions] == [reason]
    assert_same(step(mlp, X), step(stock, X))
    scale = tensor(normal(6, 2))
    assert_same(step(mlp, X, per_token_scale=scale), step(stock, X, per_token_scale=scale))


def test_a_fused_mlp_keeps_less_and_leaves_the_last_bias_to_its_caller():
    def build():
        mlp = MLP(config())
        mlp.down_proj.bias = mlp.create_parameter([32], default_initializer=paddle.nn.initializer.Constant(3))
        return mlp

    def kept(**options):
        mlp = converted(build(), "fp4", **options)
        return measure_kept(mlp, lambda: mlp(tensor(X, grad=True)))[1]

    assert kept(mlp_checkpoint=2) < kept() < kept(fuse=False)
    assert_same(step(converted(build()), X), step(build(), X))


@pytest.mark.parametrize("name", ["up_gate_proj", "down_proj"])
@pytest.mark.parametrize("before", [False, True])
def test_hooks_in_a_fused_mlp_see_what_they_saw(name, before):
    mlps = converted(MLP(config())), MLP(config())
    for layer in (getattr(mlp, name) for mlp in mlps):
        if before:
            layer.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],))
        else:
            layer.register_forward_post_hook(lambda _, inputs, results: (2 * results[0], results[1]))
    assert_same(*(step(mlp, X) for mlp in mlps))


def test_the_report_names_stacked_experts_that_are_left_alone_with_their_share():
    model = paddle.nn.LayerDict({"shared": MLP(config()), "grouped": GroupedMLPExpert(7, config())})
    del model["grouped"].config
    report = fp4.convert(model, "nvfp4")
    assert report.quantized_share == 1 / 8
    assert " ".join(str(report).splitlines()[2].split()) == (
        "1 x grouped GroupedMLPExpert 87.5% left alone: lacks config, which paddle_fp4 relies on"
    )
    assert "Only 12.5%" in report.warnings[0] and "grouped, with 87.5%" in report.warnings[0]


def test_its_copy_of_paddleformers_has_the_originals_rows():
    experts = type("MoeExperts", (paddle.nn.Layer,), {"__module__": "paddlefleet.nn.experts"})()
    assert "has no gate_up_proj" in refusal(experts)


@pytest.mark.parametrize("fuse", [False, True])
def test_the_monitor_measures_its_linears(tmp_path, fuse):
    mlp, monitor = converted(MLP(config()), "fp4", fuse=fuse), FP4Monitor(1)
    state = SimpleNamespace(global_step=0, is_world_process_zero=True)
    events = SimpleNamespace(output_dir=tmp_path), state, None
    monitor.on_step_begin(*events, model=mlp)
    step(mlp, X)
    monitor.on_step_end(*events)
    rows = map(json.loads, (tmp_path / "fp4_monitor.jsonl").read_text().splitlines())
    snrs = {row["layer"]: row["snr_db"] for row in rows}
    assert snrs.keys() == {"up_gate_proj", "down_proj"} and all(10 < snr < 25 for snr in snrs.values())


def test_its_command_takes_the_keys_once_the_hook_is_enabled(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "path", lambda: tmp_path / "hook.pth")
    startup.enable()
    script, yaml = tmp_path / "cli.py", tmp_path / "sft.yaml"
    script.write_text(
        f"import site, sys; site.addsitedir({str(tmp_path)!r}); sys.path.append({str(FOLDER)!r})\n"
        "from paddlefleet.cli.launcher import launch; launch()\n"
    )
    yaml.write_text("output_dir: out\nfp4_recipe: nvfp4\n")
    (log,) = launch(script, "train", yaml, "fp4_overrides=down_proj=fp8", nproc=1).rank_logs
    assert "trained under ['nvfp4', 'fp8']" in log
    result = launch(script, "train", yaml, "fp8=e4m3", nproc=1, check=False)
    assert result.returncode and "PaddleFleet's own FP8" in result.rank_logs[0]
