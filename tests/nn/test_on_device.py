"""A layer on the simulated device, beside Paddle's own: auto_cast, places, main_grad and the peak."""

import itertools

import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_fp4 as fp4
from harness import device
from tests.reference import relative_error
from tests.tensors import RECIPES, array, normal, rounded, run_backward, tensor

every_path = pytest.mark.parametrize("path", device.KERNELS)


def linear(recipe, weight, bias=None, dtype="float32"):
    paddle.seed(0)
    layer = paddle.nn.Linear(*weight.shape, bias_attr=None if bias is not None else False)
    layer.weight.set_value(weight)
    if bias is not None:
        layer.bias.set_value(bias)
    layer.to(dtype=dtype)
    if recipe != "stock":
        fp4.convert(layer, recipe)
    return layer


def dtypes_follow_stock():
    weight, bias, x = normal(24, 8), normal(8), normal(5, 24)
    lists = [{}, {"use_promote": False}, {"custom_white_list": ["elementwise_add"]}]
    lists += [{"custom_black_list": [name]} for name in ("matmul_v2", "elementwise_add", "softmax")]
    halves = ("float32", "bfloat16")
    for level, options, own_bias, dtype, given in itertools.product(
        ("O1", "O2", "OD"), lists, (None, bias), halves, halves
    ):
        with paddle.amp.auto_cast(level=level, dtype="bfloat16", **options):
            found, stock = (
                linear(name, weight, own_bias, dtype)(tensor(x, given)) for name in ("off", "stock")
            )
        assert found.dtype == stock.dtype, (level, options, own_bias is None, dtype, given)
        exact = options.get("custom_black_list") == ["matmul_v2"]
        assert relative_error(array(found), array(stock)) < (1e-6 if exact else 2**-7)


@every_path
def test_the_output_has_the_dtype_of_paddles_own_linear(path):
    device.call(dtypes_follow_stock, kernels=path)


def excluded_layer():
    def run(converted):
        paddle.seed(0)
        model = paddle.nn.Sequential(paddle.nn.Linear(16, 16), paddle.nn.Linear(16, 16))
        if converted:
            fp4.convert(model, "off")
        paddle.amp.decorate(model, level="O2", dtype="bfloat16", excluded_layers=[model[1]])
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            y = model(tensor(normal(3, 16)))
        y.sum().backward()
        return [t.dtype for t in (y, *model.parameters(), *(p.grad for p in model.parameters()))]

    assert run(True) == run(False) and run(True)[0] == paddle.float32


@every_path
def test_a_layer_left_out_of_o2_gives_float32(path):
    device.call(excluded_layer, kernels=path)


def float32_parameters():
    for recipe, level, dtype in itertools.product(RECIPES, ("O1", "O2"), ("bfloat16", "float16")):
        x, w, grad = (rounded(normal(*shape), dtype) for shape in ((20, 120), (120, 15), (20, 15)))
        results = []
        for enable in (False, True):
            layer, given = linear(recipe, w, normal(15)), tensor(x, grad=True)
            with paddle.amp.auto_cast(enable, level=level, dtype=dtype, use_promote=False):
                y = layer(given)
            run_backward(y, grad)
            gradients = given.grad, layer.weight.grad, layer.bias.grad
            assert all(gradient.dtype == paddle.float32 for gradient in gradients)
            results.append([array(t) for t in (y, *gradients)])
        assert y.dtype == getattr(paddle, dtype if level == "O2" else "float32")
        yield recipe, dtype, results


def float32_parameters_under_auto_cast(path):
    for recipe, dtype, (expected, found) in float32_parameters():
        # Paddle's own matmul rounds to 16 bits, and the portable path then scales or adds the bias.
        if path == "portable" and (recipe == "off" or dtype == "bfloat16"):
            assert relative_error(found[0], expected[0]) < 2**-8
        else:
            assert_allclose(found[0], expected[0], rtol=2**-8)
        for gradient, exact in zip(found[1:], expected[1:], strict=True):
            if path == "portable" and recipe == "off":
                assert_allclose(gradient, exact, rtol=2**-8, atol=1e-5)
            else:
                assert_allclose(gradient, exact, atol=1e-5)


@every_path
def test_auto_cast_with_float32_parameters(path):
    device.call(float32_parameters_under_auto_cast, path, kernels=path)


def main_grad_keeps_float32():
    weight = rounded(normal(120, 24), "bfloat16")
    # nvfp4 rounds the rotated input to the input's dtype, and `off` does as Paddle's own linear.
    for recipe in ("fp4", "fp8", "msamp", "mxfp4"):
        exact, layer = linear(recipe, weight), linear(recipe, weight, dtype="bfloat16")
        MixPrecisionLayer(layer, "bfloat16")
        for step in range(2):
            x, grad = (rounded(normal(20, width, seed=step), "bfloat16") for width in (120, 24))
            run_backward(exact(tensor(x)), grad)
            run_backward(layer(tensor(x, "bfloat16")), grad)
        assert_allclose(array(layer.weight.main_grad), array(exact.weight.grad), atol=1e-4, err_msg=recipe)


@every_path
def test_a_quantized_product_reaches_main_grad_unrounded(path):
    device.call(main_grad_keeps_float32, kernels=path)


def inputs_on_other_devices():
    for recipe, frozen in (("stock", False), ("off", False), ("fp4", False), ("fp4", True)):
        layer, results = linear(recipe, normal(24, 8), normal(8)), []
        if frozen:
            layer.weight.stop_gradient = True
            fp4.freeze(layer)
        for x in (tensor(normal(5, 24)), tensor(normal(5, 24)).cpu()):
            x.stop_gradient = False
            y = layer(x)
            y.sum().backward()
            assert y.place.is_custom_place() and x.grad.place.is_custom_place()
            results.append([array(y), array(x.grad)])
        for found, expected in zip(*results, strict=True):
            assert_array_equal(found, expected)
    with pytest.raises(ValueError, match=r"x is on Place\(npu:0\) and weight on Place\(cpu\)"):
        linear("fp4", normal(24, 8)).to("cpu")(tensor(normal(5, 24)))


@every_path
def test_an_input_on_the_host_is_moved_to_the_layer(path):
    device.call(inputs_on_other_devices, kernels=path)


def peak_of_an_unquantized_mlp():
    mlp = fp4.MLP(256, 896, activation="swiglu", bias1=False, bias2=False, recipe="off").to(dtype="bfloat16")
    x, grad = tensor(normal(512, 256), "bfloat16", grad=True), tensor(normal(512, 256, seed=1), "bfloat16")
    mlp(x).backward(grad)
    before = paddle.device.memory_allocated()
    paddle.device.reset_max_memory_allocated()
    mlp(x).backward(grad)
    return paddle.device.max_memory_allocated() - before


def test_an_unquantized_mlp_makes_no_float32_copies():
    # Gate, up and activation with their gradients; y, its gradient and the input's; the weights' gradients.
    values = 6 * 512 * 896 + 3 * 512 * 256 + 3 * 256 * 896
    assert device.call(peak_of_an_unquantized_mlp)[0] <= 2 * values
