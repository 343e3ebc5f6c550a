"""Heavy tails and data of one sign, in layers large enough for the CPU's int8 product."""

import numpy as np
import paddle
import pytest

import paddle_fp4 as fp4


def softmax_gradient(random, tokens, classes):
    odds = np.exp(0.3 * random.standard_normal((tokens, classes)))
    gradient = odds / odds.sum(1, keepdims=True)
    gradient[np.arange(tokens), random.integers(classes, size=tokens)] -= 1
    return gradient


GRADIENTS = {
    "many classes": lambda random: softmax_gradient(random, 32, 16384),
    "one loud token": lambda random: softmax_gradient(random, 16, 8192).T,
    "lognormal": lambda random: np.exp(3 * random.standard_normal((512, 512))),
    "cauchy": lambda random: random.standard_cauchy((512, 512)),
}


@pytest.mark.parametrize("recipe", ["fp4:dge=0", "mxfp4"])
@pytest.mark.parametrize("kind", GRADIENTS)
def test_native_gradients_are_as_close_as_the_portable_ones(kind, recipe, monkeypatch):
    random = np.random.default_rng(0)
    gradient = GRADIENTS[kind](random).astype("float32")
    # A direction that all classes share, and one that all tokens do, as after training.
    weight = (random.standard_normal((64, gradient.shape[1])) + random.standard_normal((64, 1))).astype(
        "float32"
    )
    x = (random.standard_normal((len(gradient), 64)) + random.standard_normal(64)).astype("float32")

    def gradients(kernels):
        monkeypatch.setenv("PADDLE_FP4_KERNELS", kernels)
        layer, tokens = fp4.Linear(*weight.shape, recipe=recipe), paddle.to_tensor(x, stop_gradient=False)
        layer.weight.set_value(weight)
        layer(tokens).backward(paddle.to_tensor(np.ascontiguousarray(gradient)))
        return tokens.grad.numpy(), layer.weight.grad.numpy()

    for native, portable in zip(gradients("native"), gradients("portable"), strict=True):
        assert np.linalg.norm(native - portable) < np.linalg.norm(portable) / 40
