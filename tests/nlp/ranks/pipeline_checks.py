"""On two pipeline stages: the keys mean what they mean in one process."""

import sys
from pathlib import Path
from unittest import mock

import paddle
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from paddlenlp.peft import LoRAConfig, LoRAModel

import paddle_fp4 as fp4
from paddle_fp4.core import passes
from paddle_fp4.nn import QuantizedLinear
from tests.nlp.ranks import runs

folder = Path(sys.argv[1])
fp4.enable_cpu_fleet()
args = runs.arguments(
    folder, pipeline_parallel_degree=2, gradient_accumulation_steps=2, max_steps=20, recompute=True
)


def from_both(value):
    values = []
    paddle.distributed.all_gather_object(values, value)
    return values


def recipes_by_key(model):
    """By the weights' names in a checkpoint, which PaddleNLP works out itself."""
    model = model.model if isinstance(model, LoRAModel) else model
    owners = {id(layer.weight): layer for layer in model.sublayers() if isinstance(layer, QuantizedLinear)}
    return {key: owners[id(value)].recipe for key, value in model.state_dict().items() if id(value) in owners}


def check_each_key_selects_the_same_layers():
    def with_lora(model):
        return LoRAModel(model, LoRAConfig(target_modules=[".*q_proj"], r=2, tensor_parallel_degree=1))

    everything = {"fp4_skip": "layers.1.mlp", "fp4_keep_last": 1, "fp4_overrides": {"layers.2": "mxfp4"}}
    cases = [
        ({"fp4_skip": "layers.0,layers.2.mlp"}, {}, 18),
        ({"fp4_keep_first": 1}, {}, 21),
        ({"fp4_keep_last": 1}, {}, 21),
        ({"fp4_keep_first": 3}, {}, 7),
        ({"fp4_overrides": {"layers.3.*.down_proj": "mxfp4", "layers.1": "off"}}, {}, 28),
        ({"fp4_skip": "layer.3", "fp4_overrides": {"down_prj": "off"}}, {}, 28),
        ({"fp4_fuse": 0}, {}, 28),
        (everything, {"virtual_pp_degree": 2}, 18),
        (everything, {"tie_word_embeddings": True}, 18),
        (everything, {"lora": True}, 18),
    ]
    for keys, options, count in cases:
        whole, stage = (runs.llama(4, stages, **options) for stages in (False, True))
        if "lora" in options:
            whole, stage = with_lora(whole), with_lora(stage)
        with runs.started_with(keys):
            expected, report = fp4.convert(whole), fp4.convert(stage)
        first, second = from_both((recipes_by_key(stage), report.entries))
        assert first[0] | second[0] == recipes_by_key(whole), (keys, options)
        assert len(expected.converted) == count, keys
        assert set(first[1] + second[1]) == set(expected.entries), keys
        assert set(sum(from_both(report.fusions), ())) == set(expected.fusions), keys
        assert report.warnings == expected.warnings, keys
        assert len(report.warnings) == 2 * ("down_prj" in str(keys)) + (count < 14), keys


def check_fleets_own_pipeline_counts_blocks_over_all_stages():
    for virtual in (1, 2):
        blocks = [LayerDesc(paddle.nn.TransformerEncoderLayer, 8, 2, 8) for _ in range(4)]
        stage = PipelineLayer(blocks, 2, seg_method="layer:Transformer", num_virtual_pipeline_stages=virtual)
        names = from_both(fp4.convert(stage, skip="self_attn", keep_first=1, keep_last=1).converted)
        assert sorted(names[0] + names[1]) == ["1.linear1", "1.linear2", "2.linear1", "2.linear2"]


def check_one_stage_can_convert_by_itself():
    stage = runs.llama(2, stages=True)
    if paddle.distributed.get_rank() == 1:
        assert fp4.convert(stage).converted[0] == "llama.layers.1.self_attn.q_proj"


def check_reusing_weights_changes_no_loss():
    def train(**keys):
        with mock.patch.object(passes, "prepare", wraps=passes.prepare) as prepare:
            switch = {"fp4_recipe": "fp4", "fp4_switch_step": 10, "fp4_switch_recipe": "fp8"}
            return runs.Run(lambda: runs.llama(2, stages=True, recompute=True), args, switch | keys), prepare

    (reused, prepared), (plain, unprepared) = train(), train(fp4_reuse_weights=0)
    assert (prepared.call_count, unprepared.call_count) == (20 * 7, 0)
    assert len(plain.losses) == 20 and reused.losses == plain.losses and reused.same_weights(plain)
    assert plain.losses[20] != plain.losses[1]


runs.run_checks(globals(), sys.argv[2:])
