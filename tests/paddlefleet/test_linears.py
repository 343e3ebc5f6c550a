"""PaddleFleet's stand-in, converted, beside itself unconverted."""

import copy
import itertools
import pickle

import paddle
import pytest
from numpy.testing import assert_array_equal
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_fp4 as fp4
from harness import device, launcher
from paddle_fp4.cli.memory import measure_kept
from paddle_fp4.integrations.trainer.checkpoint import detach_state
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order
from tests.paddlefleet.library import MLP, RecomputeWithoutOutput
from tests.paddlefleet.parts import KINDS, assert_same, config, converted, linear, step
from tests.reference import relative_error
from tests.tensors import RECIPES, array, normal, run_backward, tensor

BIASES = [{"bias": False}, {"skip_bias_add": False}, {"skip_bias_add": True}]
OPTIONS = {
    "Linear": [{}, {"gather_output": True}, {"is_expert": True}],
    "ColumnParallelLinear": [{}, {"gather_output": True}, {"disable_grad_reduce": True}, {"is_expert": True}],
    "RowParallelLinear": [{}, {"input_is_parallel": False}, {"is_expert": True, "skip_bias_add": True}],
}
X = normal(6, 2, 32)


def tensor_parallel_group():
    if paddle.distributed.get_world_size() == 1:
        return None
    let_ranks_leave_in_any_order()
    paddle.distributed.init_parallel_env()
    return paddle.distributed.new_group([0, 1])


def input_for(layer, differs):
    whole = not getattr(layer, "input_is_parallel", True)
    width = layer.input_size if whole else layer.weight.shape[0]
    return normal(6, 2, width, seed=paddle.distributed.get_rank() if differs and not whole else 0)


def as_trained(layer, fused):
    MixPrecisionLayer(layer, "bfloat16")
    if fused:
        layer.gradient_accumulation_fusion = True
        layer.weight.main_grad = paddle.ones(layer.weight.shape, "float32")
    return layer


def compare_every_option(dtype="float32", tolerance=1e-5):
    group, count = tensor_parallel_group(), 0

    def compare(build, *more, **named):
        nonlocal count
        stock, ours = build(), converted(build())
        x = input_for(getattr(stock, "up_gate_proj", stock), sequence or kind == "RowParallelLinear")
        with paddle.amp.auto_cast(dtype != "float32", level="O2", dtype="bfloat16"):
            for _ in range(2):  # the second adds to the first's gradients
                found, expected = (step(layer, x, *more, dtype=dtype, **named) for layer in (ours, stock))
        assert_same(found, expected, f"case {count}: {kind}, {sequence=}, {named}", tolerance)
        count += 1

    for sequence, kind in itertools.product((False, True), (*KINDS, "MLP")):
        settings = config(sequence_parallel=sequence, params_dtype=dtype)

        def build(kind=kind, settings=settings, **options):
            if kind == "MLP":
                return MLP(settings, tp_group=group, **options)
            return linear(kind, settings, tp_group=group, **options)

        if kind == "MLP":
            compare(build)
            compare(lambda: build(is_expert=True))
            assert [part.reason for part in fp4.convert(build(), "off").fusions] == [""]
            continue
        for bias, options in itertools.product(BIASES, OPTIONS[kind]):
            if not (sequence and "input_is_parallel" in options):  # which PaddleFleet refuses
                compare(lambda options=bias | options: build(**options))
        if kind == "ColumnParallelLinear":
            compare(build, runtime_gather_output=True)
            compare(lambda: build(gather_output=True), runtime_gather_output=False)
        if kind != "Linear":
            compare(lambda: as_trained(build(bias=False), fused=True))
        if dtype != "float32":
            compare(lambda: as_trained(build(), fused=False))
    return count


def test_under_off_each_option_gives_the_stock_result_on_one_rank(kernels):
    assert compare_every_option() == 69


def test_under_off_each_option_gives_the_stock_result_on_two_ranks():
    assert launcher.call(compare_every_option) == [69, 69]


def test_and_in_bf16_o2_on_two_devices():
    # Stock rounds the product, the bias's sum and each rank's part, to 2^-9 of a value each.
    assert device.call(compare_every_option, "bfloat16", 2**-6, nproc=2, kernels="native") == [75, 75]


def compare_recipes_with_our_own_layers():
    group = tensor_parallel_group()
    for recipe, sequence, kind in itertools.product(RECIPES, (False, True), KINDS[1:]):
        paddle.seed(0)
        layer = converted(linear(kind, config(sequence_parallel=sequence), tp_group=group), recipe)
        name = kind.replace("Parallel", "SequenceParallel") if sequence else kind
        whole = {"gather_output": False} if "Column" in kind else {"input_is_parallel": True}
        twin = getattr(fp4, name)(32, 64, has_bias=True, mp_group=group, recipe=recipe, **whole)
        assert twin.set_state_dict(layer.state_dict()) == ([], [])
        twin.register_forward_post_hook(lambda _, inputs, y: (y, None))
        x = input_for(layer, sequence or "Row" in kind)
        assert_same(step(layer, x), step(twin, x), f"{recipe}, {name}", tolerance=0)
    layer.weight.stop_gradient = True
    fp4.convert(layer, "fp4")
    fp4.freeze(layer)
    with pytest.raises(ValueError, match="no sharded state dict"):
        layer.sharded_state_dict()
    detach_state(paddle.nn.Sequential(layer))  # as under a Trainer, which saves no packed weight
    assert list(layer.sharded_state_dict()) == ["bias"]


def test_every_recipe_runs_as_in_our_own_parallel_layers():
    launcher.call(compare_recipes_with_our_own_layers)


def change_options_after_convert():
    group = tensor_parallel_group()
    for kind in KINDS[1:]:
        stock, layer = (linear(kind, config(sequence_parallel=True), tp_group=group) for _ in range(2))
        converted(layer)
        for either in (stock, layer):
            either.sequence_parallel, either.allreduce_dgrad = False, True
        x = input_for(stock, "Row" in kind)
        assert_same(step(layer, x), step(stock, x), kind)


def test_an_option_that_is_set_after_convert_holds():
    launcher.call(change_options_after_convert)


def bytes_kept_for_each_own_token():
    group, found = tensor_parallel_group(), {}

    def kept(layer, tokens):
        x = tensor(normal(tokens, 32), grad=True)
        return measure_kept(layer, lambda: layer(x))[1]

    for recipe in ("stock", "off", "fp8", "nvfp4"):
        layer = linear(KINDS[1], config(sequence_parallel=True), tp_group=group)
        if recipe != "stock":
            converted(layer, recipe)
        found[recipe] = (kept(layer, 128) - kept(layer, 64)) / 64
    mlp = converted(MLP(config(sequence_parallel=True), tp_group=group), mlp_checkpoint=2)
    return found | {"fused MLP": (kept(mlp, 128) - kept(mlp, 64)) / 64}


def test_a_column_layer_keeps_only_its_own_tokens_under_sequence_parallelism():
    # 32 values a token: in float32, in 8 bits, and in 4 bits with their scales, padded to 16 bytes.
    expected = {"stock": 128, "off": 128, "fp8": 32, "nvfp4": 32, "fused MLP": 128}
    assert launcher.call(bytes_kept_for_each_own_token) == [expected] * 2


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_weight_that_the_caller_gives(kind):
    results = []
    for layer in (converted(linear(kind)), linear(kind)):
        tied = tensor(normal(64, 32), grad=True)
        results.append(step(layer, X, tied.T) | {"tied": (array(tied.grad), tied.dtype)})
        with pytest.raises(RuntimeError, match="shape"):
            layer(tensor(X), weight=tied)
    assert_same(*results)


@pytest.mark.parametrize("kind", KINDS)
def test_frozen_weights_and_copies(kind):
    stock, layer = linear(kind, skip_bias_add=True), converted(linear(kind, skip_bias_add=True))
    stock.weight.stop_gradient = layer.weight.stop_gradient = True
    assert_same(step(layer, X), step(stock, X))
    y = array(converted(layer, "nvfp4")(tensor(X))[0])
    assert 0.01 < relative_error(y, array(stock(tensor(X))[0])) < 0.2
    assert isinstance(layer, type(stock)) and "recipe=nvfp4" in repr(layer)
    fp4.freeze(layer)
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_array_equal(array(twin(tensor(X))[0]), y)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_its_own_accumulation_needs_no_hook_on_the_weight(kind):
    def build():
        layer = linear(kind)
        layer.gradient_accumulation_fusion, layer.weight.main_grad = True, paddle.ones([32, 64])
        return layer

    found = step(converted(build()), X)
    assert found["weight.grad"] is None
    assert_same(found, step(build(), X))


@pytest.mark.parametrize("shape", [(12, 32), (6, 2, 32)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_recompute_without_output_changes_nothing(recipe, shape):
    def train(span):
        paddle.seed(0)
        first, second = converted(MLP(config()), recipe), converted(linear("RowParallelLinear"), recipe)
        found = []
        for scale in (1, 30, 0.1):  # so that each step's delayed scales differ
            x = tensor(scale * normal(*shape), grad=True)
            with fp4.reuse_weights():
                y, _ = second(span.recompute(lambda x: first(x)[0], x) if span else first(x)[0])
                if span:
                    span.discard_output_and_register_recompute(y)
                run_backward(y, normal(*y.shape))
            found += y, x.grad
        for layer in (first, second):
            found += [*(parameter.grad for parameter in layer.parameters()), *layer.buffers()]
        return [x.numpy() for x in found]

    for found, expected in zip(train(RecomputeWithoutOutput()), train(None), strict=True):
        assert_array_equal(found, expected)
