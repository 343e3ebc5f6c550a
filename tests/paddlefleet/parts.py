"""Builds the stand-in's layers with fixed weights, and runs a step of one."""

import paddle
from numpy.testing import assert_allclose

import paddle_fp4 as fp4
from paddle_fp4.core.tensor import dtype_name
from tests.paddlefleet.library import TransformerConfig, layers
from tests.tensors import array, normal, tensor

KINDS = ("Linear", "ColumnParallelLinear", "RowParallelLinear")


def initialize(parameter):
    values = 0.2 * normal(*parameter.shape, seed=paddle.distributed.get_rank())
    parameter.set_value(tensor(values, dtype_name(parameter.dtype)))


def config(**options):
    return TransformerConfig(initialize, **options)


def linear(kind, settings=None, **options):
    """Of 32 inputs and 64 outputs."""
    defaults = {"bias": True, "skip_bias_add": False}
    if kind == "RowParallelLinear":
        defaults["input_is_parallel"] = True
    cls = getattr(layers, kind)
    return cls(32, 64, config=settings or config(), init_method=initialize, **defaults | options)


def converted(layer, recipe="off", **options):
    report = fp4.convert(layer, recipe, **options)
    assert report.entries and all(entry.converted for entry in report.entries), str(report)
    return layer


def step(layer, x, *more, dtype="float32", **named):
    """Both results and every gradient, as arrays or None."""
    x = tensor(x, dtype, grad=True)
    y, bias = layer(x, *more, **named)
    outputs = [y] if bias is None else [y, bias]
    seed = 10 + paddle.distributed.get_rank()
    grads = [tensor(normal(*output.shape, seed=seed), dtype_name(output.dtype)) for output in outputs]
    paddle.autograd.backward(outputs, grads)
    found = {"y": y, "bias": bias, "dx": x.grad}
    for name, parameter in layer.named_parameters():
        found |= {f"{name}.{key}": getattr(parameter, key, None) for key in ("grad", "main_grad")}
    return {key: None if value is None else (array(value), value.dtype) for key, value in found.items()}


def assert_same(found, expected, what="", tolerance=1e-5):
    """The tolerance is a share of the largest value."""
    assert found.keys() == expected.keys()
    for key, wanted in expected.items():
        assert (found[key] is None) == (wanted is None), (what, key)
        if wanted is not None:
            values, dtype = found[key]
            assert (values.shape, dtype) == (wanted[0].shape, wanted[1]), (what, key)
            limit = tolerance * abs(wanted[0]).max()
            assert_allclose(values, wanted[0], rtol=0, atol=limit, equal_nan=False, err_msg=f"{what} {key}")
