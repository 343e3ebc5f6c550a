from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle

from tests.tensors import array, normal, tensor


class Reference:
    """AdamW as Loshchilov and Hutter give it, in float64."""

    def __init__(self, weight, beta1=0.9, beta2=0.999, epsilon=1e-8, decay=0.01):
        self.weight, self.settings = np.array(weight, np.float64), (beta1, beta2, epsilon, decay)
        self.first = self.second = self.steps = 0

    def step(self, gradient, rate):
        beta1, beta2, epsilon, decay = self.settings
        gradient = np.asarray(gradient, np.float64)
        self.steps += 1
        self.first = beta1 * self.first + (1 - beta1) * gradient
        self.second = beta2 * self.second + (1 - beta2) * gradient**2
        first, second = self.first / (1 - beta1**self.steps), self.second / (1 - beta2**self.steps)
        self.weight -= rate * (decay * self.weight + first / (np.sqrt(second) + epsilon))


def parameter(values, dtype="float32", name=None):
    values = tensor(values, dtype)
    made = paddle.base.framework.EagerParamBase.from_tensor(values)
    if name:
        made.name = name
    return made


def give_gradients(parameters, seed, size=1.0):
    """Return the gradients too, rounded to their dtype."""
    for number, weight in enumerate(parameters):
        dtype = str(weight.dtype).split(".")[-1].lower()
        weight.grad = tensor(size * normal(*weight.shape, seed=100 * seed + number), dtype)
    return [array(weight.grad) for weight in parameters]


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def moment(optimizer, weight, number):
    entries = type(optimizer).to_stock(optimizer.state_dict())
    (key,) = (key for key in entries if key.startswith(weight.name) and key.endswith(f"moment{number}_0"))
    return entries[key].numpy()


def enabled_scaler(scale):
    """Paddle switches a GradScaler off on the CPU, though its kernels run there."""
    on_a_gpu = SimpleNamespace(_expected_place=SimpleNamespace(is_gpu_place=lambda: True))
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer", return_value=on_a_gpu):
        return paddle.amp.GradScaler(init_loss_scaling=scale, decr_every_n_nan_or_inf=1)
