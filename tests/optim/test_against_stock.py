"""Drives stock AdamW and ours through the same random sequences of Paddle's public operations."""

import copy
import itertools

import numpy as np
import paddle
import pytest
from paddle import distributed as dist
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

import paddle_fp4 as fp4
from tests.optim.common import enabled_scaler, relative_error
from tests.tensors import array, normal, run_backward, tensor

LAYERS, WIDTH = 3, 64
CLIPS = (lambda: paddle.nn.ClipGradByGlobalNorm(100.0), lambda: paddle.nn.ClipGradByNorm(100.0), lambda: None)
# An 8-bit rounding is off by 3.7%, and an idle layer's first moment can add up 17 of them.
ROUNDING = 0.037 * 17**0.5


class Run:
    """A model whose gradients do not depend on its weights, so that rounding can't make two runs diverge."""

    def __init__(self, kind, wrapper, seed, folder):
        self.folder = str(folder)
        self.model = model = paddle.nn.LayerList(paddle.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        for number, layer in enumerate(model):
            layer.weight.set_value(normal(WIDTH, WIDTH, seed=number) / 10)
        if kind == "fp8 gradients":
            fp4.convert(model, "off")
        groups = [
            {"params": model[0].parameters(), "weight_decay": 0.5, "beta1": 0.8},
            {"params": model[1:].parameters(), "learning_rate": 0.5, "epsilon": 30.0},
        ]
        self.optimizer = (paddle.optimizer.AdamW if kind == "stock" else fp4.AdamW)(
            0.1,
            # Adam hides a gradient's size unless epsilon is large.
            epsilon=10.0,
            parameters=groups if seed % 2 else model.parameters(),
            grad_clip=CLIPS[seed // 2 % 3](),
        )
        self.scaler = enabled_scaler(8.0) if wrapper == "scaler" else None
        if kind == "fp8 gradients":
            self.optimizer.use_fp8_gradients(model, scaler=self.scaler)
        if wrapper == "main_grad":
            MixPrecisionLayer(model, "bfloat16")
            self.optimizer = MixPrecisionOptimizer(self.optimizer)

    def weights(self):
        return [array(weight) for weight in self.model.parameters()]

    def backward(self, layers, size, seed):
        size *= self.scaler._scale.item() if self.scaler else 1
        for number in layers:
            x, grad = (normal(8, WIDTH, seed=10 * seed + 2 * number + side) for side in range(2))
            run_backward(self.model[number](tensor(x, grad=True)), size * grad)

    def step(self):
        if self.scaler:
            self.scaler.step(self.optimizer), self.scaler.update()
        else:
            self.optimizer.step()

    def minimize(self, chosen):
        parameters = [self.model.parameters()[number] for number in chosen]
        arguments = (self.optimizer,) if self.scaler else ()
        (self.scaler or self.optimizer).minimize(*arguments, paddle.ones([]), parameters=parameters)

    def clear_grad(self, set_to_zero):
        self.optimizer.clear_grad(set_to_zero)

    def clear_the_model(self, set_to_zero):
        self.model.clear_gradients(set_to_zero)

    def freeze(self, number, frozen):
        self.model.parameters()[number].stop_gradient = frozen

    def set_lr(self, rate):
        self.optimizer.set_lr(rate)

    def clip_in_place(self):
        paddle.nn.utils.clip_grad_norm_(self.model.parameters(), 50.0)

    def deepcopy(self):
        self.model, self.optimizer, self.scaler = copy.deepcopy((self.model, self.optimizer, self.scaler))

    def state(self, form):
        if form == "sharded":
            return self.optimizer.sharded_state_dict(self.model.sharded_state_dict())
        return self.optimizer.state_dict()

    def save(self, form):
        (paddle.save if form == "file" else dist.save_state_dict)(self.state(form), f"{self.folder}/{form}")

    def load(self, form):
        if form == "file":
            self.optimizer.set_state_dict(paddle.load(f"{self.folder}/{form}"))
        else:
            dist.load_state_dict(self.state(form), f"{self.folder}/{form}")


def operations(kind, wrapper, seed):
    """Yield (method, arguments...). What is left out either fails in stock Paddle, or has its own test."""
    random = np.random.default_rng([seed, len(kind), len(wrapper)])
    counter, grouped = itertools.count(), seed % 2

    def chance(share):
        return bool(random.random() < share)

    def some(count):
        return [number for number in range(count) if chance(0.6)] or [0]

    def one_step():
        for _ in range(random.integers(3)):
            yield "backward", some(LAYERS), random.choice([0.1, 1, 10]), next(counter)
            if chance(0.2):
                yield random.choice(["clear_grad", "clear_the_model"]), chance(0.5)
        if wrapper == "scaler" and chance(0.2):
            yield "backward", range(LAYERS), np.inf, 0
        # A scaler would unscale a frozen weight's old gradient at every step.
        if wrapper != "scaler" and chance(0.4):
            yield "freeze", random.integers(2 * LAYERS), chance(0.5)
        if kind != "fp8 gradients" and wrapper == "none" and chance(0.2):
            yield ("clip_in_place",)
        # Stock `minimize` knows no `main_grad`, and keeps the settings of the last group that took a step.
        minimizes = wrapper != "main_grad" and not grouped and chance(0.4)
        yield ("minimize", some(2 * LAYERS)) if minimizes else ("step",)
        # An overflow that is not cleared would skip every later step.
        if wrapper == "scaler" or chance(0.6):
            yield "clear_grad", chance(0.7)
        if chance(0.2):
            yield "set_lr", float(random.uniform(0.03, 0.3))

    def steps(count):
        for _ in range(count):
            yield from one_step()

    # Stock AdamW can't be copied once it has taken a step, nor can MixPrecisionOptimizer at all.
    if wrapper != "main_grad" and chance(0.5):
        yield ("deepcopy",)
    yield from steps(6)
    # Stock AdamW loads only a state that has every parameter.
    yield from (("freeze", number, False) for number in range(2 * LAYERS))
    yield from (("backward", range(LAYERS), 1, next(counter)), ("step",), ("clear_grad", chance(0.5)))
    form = ("file", "sharded", "in place")[seed % 3]
    yield from (("save", form), *steps(3), ("load", form), *steps(4))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("wrapper", ["none", "main_grad", "scaler"])
@pytest.mark.parametrize("kind", ["full gradients", "fp8 gradients"])
def test_every_operation_moves_the_weights_as_under_stock(kind, wrapper, seed, tmp_path):
    runs = [Run(each, wrapper, seed, tmp_path / each) for each in (kind, "stock")]
    history = []
    for name, *arguments in operations(kind, wrapper, seed):
        history.append((str(name), *arguments))
        moves = []
        for run in runs:
            before = run.weights()
            getattr(run, name)(*arguments)
            moves.append([new - old for new, old in zip(run.weights(), before, strict=True)])
        for number, (got, wanted) in enumerate(zip(*moves, strict=True)):
            label = f"parameter {number} after {history}"
            if not wanted.any():
                assert not got.any(), label
            else:
                # A bias keeps float32 moments, and sees FP8 gradients only through the clipping norm.
                bias_limit = 5e-3 if kind == "fp8 gradients" else 1e-3
                assert relative_error(got, wanted) < (ROUNDING if got.ndim == 2 else bias_limit), label
                assert np.vdot(got, wanted) / np.vdot(wanted, wanted) == pytest.approx(1, abs=0.01), label
        if wrapper == "scaler":
            assert runs[0].scaler._scale.item() == runs[1].scaler._scale.item(), history
