"""Llama and Qwen2, fused and unfused, on one rank and on two."""

import copy
import itertools
from unittest import mock

import numpy as np
import paddle
from paddle.distributed import fleet
from paddlenlp import transformers

import paddle_fp4 as fp4
from paddle_fp4.cli.memory import measure_kept
from paddle_fp4.comm.backends import async_group_of
from paddle_fp4.nn.fuse import fuse, unfuse
from tests.distributed.ranks.common import array, run_checks
from tests.reference import relative_error
from tests.tensors import RECIPES

FAMILIES = ("Llama", "Qwen2")
# The tensor-parallel degree, and whether the sequence is split too.
LAYOUTS = ((1, False), (2, False), (2, True))
TOKENS = 16


def configure(family, layout, **options):
    sizes = {"hidden_size": 112, "intermediate_size": 208, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=32, num_hidden_layers=1)
    parallel = {"tensor_parallel_degree": layout[0], "sequence_parallel": layout[1], "seq_length": TOKENS}
    rank = paddle.distributed.get_rank() % layout[0]
    for name, value in (sizes | parallel | {"tensor_parallel_rank": rank} | options).items():
        setattr(config, name, value)
    return config


def build(family, layout, recipe="off", backend=None, wire=None, **options):
    paddle.seed(0)
    model = getattr(transformers, f"{family}Model")(configure(family, layout, **options))
    fp4.convert(model, recipe, backend=backend, wire=wire)
    return model


def step(model):
    random = np.random.default_rng(0)
    y = model(paddle.to_tensor(random.integers(32, size=[2, TOKENS])), use_cache=False, return_dict=True)[0]
    (y * paddle.to_tensor(random.standard_normal(y.shape, "float32"))).sum().backward()
    results = [array(y), *(array(parameter.grad) for parameter in model.parameters())]
    model.clear_gradients(set_to_zero=False)
    return results


def assert_same(model, limit, what, levels=(0,)):
    start = copy.deepcopy(dict(model.named_buffers()))
    unfuse(model)
    expected, keys = step(model), list(model.state_dict())
    state = {name: buffer.numpy() for name, buffer in model.named_buffers()}
    for level in levels:
        for name, buffer in model.named_buffers():
            paddle.assign(start[name], buffer)
        assert not any(fusion.reason for fusion in fuse(model, level)), what
        worst = max(map(relative_error, step(model), expected))
        assert worst <= limit, (what, level, worst)
        assert list(model.state_dict()) == keys
        for name, buffer in model.named_buffers():
            if "amax" in name or "seed" in name:
                np.testing.assert_array_equal(buffer.numpy() < 0, state[name] < 0, name)


def check_off_gives_the_unfused_gradients():
    for family, layout, joined in itertools.product(FAMILIES, LAYOUTS, (False, True)):
        options = {"fuse_attention_qkv": joined, "fuse_attention_ffn": joined}
        assert_same(build(family, layout, **options), 1e-5, (family, layout, joined), range(3))
    for backend, layout in itertools.product(("peer", "pipelined"), LAYOUTS[1:]):
        assert_same(build("Qwen2", layout, backend=backend), 1e-5, (backend, layout))


def check_with_recompute():
    for layout in LAYOUTS:
        for granularity, reentrant in (("full", True), ("full", False), ("full_attn", True)):
            options = {"recompute_granularity": granularity, "recompute_use_reentrant": reentrant}
            model = build("Llama", layout, recompute=True, **options)
            for layer in model.sublayers(include_self=True):
                layer.enable_recompute = True
            assert_same(model, 1e-5, (layout, options))


def check_each_recipe_gives_the_unfused_gradients():
    # The two activations differ in the last bit, which now and then moves a value to the next code.
    for recipe, layout in itertools.product((name for name in RECIPES if name != "off"), LAYOUTS[::2]):
        assert_same(build("Llama", layout, recipe), 1e-2, (recipe, layout), (0, 2))


def check_a_sequence_parallel_block_makes_two_gathers():
    model, counts = build("Llama", (2, True), "fp4", "collective", wire=16), []
    group = async_group_of(fleet.get_hybrid_communicate_group().get_model_parallel_group())
    step(model)
    for change in (fuse, unfuse):
        change(model)
        with mock.patch.object(group, "_start", wraps=group._start) as started:
            y = model.layers[0](
                paddle.randn([TOKENS, 112]).requires_grad_(), paddle.arange(TOKENS).tile([2, 1])
            )
            gathers = sum(call.args[1].dtype == paddle.int32 for call in started.call_args_list)
            started.reset_mock()
            y.sum().backward()
        counts.append((gathers, started.call_count))
    assert counts == [(2, 4), (5, 7)], counts


def check_what_cannot_be_fused_runs_unfused_and_says_why():
    model = build("Llama", (1, False), "fp4")
    fp4.convert(model, "fp4", overrides={"k_proj": "fp8"})
    model.layers[0].mlp.up_proj = paddle.nn.Linear(112, 208)
    assert [fusion.reason for fusion in fuse(model)] == ["their recipes differ", "up_proj is not converted"]
    found = step(model)
    unfuse(model)
    assert max(map(relative_error, found, step(model))) == 0


def check_an_input_is_shared_only_within_its_parents_call():
    model = build("Llama", (1, False))
    fuse(model)
    step(model)
    attention, x = copy.deepcopy(model).layers[0].self_attn, paddle.ones([2, 112])
    assert attention.forward.parent is attention
    attention.q_proj(x)
    attention.k_proj.weight.set_value(paddle.ones([112, 56]))
    np.testing.assert_array_equal(array(attention.k_proj(x)), np.full([2, 56], 112))


def check_a_block_of_llama_3s_proportions_keeps_less():
    """At an eighth of each of its sizes, and of 8192 tokens."""
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    }
    block = transformers.llama.modeling.LlamaDecoderLayer(configure("Llama", (1, False), **sizes))
    x, positions = paddle.randn([64, TOKENS, 512]).requires_grad_(), paddle.arange(TOKENS).tile([64, 1])
    stock = measure_kept(block, lambda: block(x, positions))[1]
    # The norms and attention keep the same whatever the linears are. Unconverted, the linears keep 6.5
    # widths a token of inputs, and SwiGLU 7, in fp32. Rows this narrow pack into 0.6 to 0.7 bytes a value.
    weights = sum(w.size for w in block.parameters() if w.ndim == 2) / 2
    for level, dropped, packed in ((0, 6.5, 6.5), (2, 13.5, 3)):
        fp4.convert(block, "fp4", mlp_checkpoint=level)
        kept = measure_kept(block, lambda: block(x, positions))[1]
        per_value = (kept - (stock - 4 * dropped * x.size) - weights) / (packed * x.size)
        assert 0.6 < per_value < 0.7, (level, per_value, kept / stock)


if __name__ == "__main__":
    fp4.enable_cpu_fleet()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"mp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    fleet.meta_parallel.model_parallel_random_seed(0)
    run_checks(globals(), "2 ranks")
    paddle.distributed.barrier()
