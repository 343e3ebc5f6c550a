"""Time forward and backward on the CPU, beside Paddle's own layers in float32, and print Markdown tables.

Usage: python scripts/bench_cpu.py [SECTION ...] [--repeats N]
OMP_NUM_THREADS sets the threads of both sides.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import paddle
from paddle.nn import functional

import paddle_fp4 as fp4
from paddle_fp4.comm.rows import joined
from paddle_fp4.core.tensor import message_of
from paddle_fp4.nn.memory import measure_kept
from paddle_fp4.ops import describe

TOKENS, WIDTH, HIDDEN = 1024, 1024, 2816
RECIPES = ("off", "fp8", "fp4", "msamp", "mxfp4", "nvfp4", "nvfp4_qat")
Forward = Callable[[paddle.Tensor], paddle.Tensor]


def median_milliseconds(
    forwards: dict[str, Forward], inputs: list[paddle.Tensor], repeats: int
) -> dict[str, float]:
    """Take turns, so that a change in the machine's speed falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in forwards}
    grads = [paddle.randn(next(iter(forwards.values()))(x).shape) for x in inputs]
    for turn in range(repeats + 1):
        x, grad = inputs[turn % len(inputs)], grads[turn % len(inputs)]
        for name, forward in forwards.items():
            start = time.perf_counter()
            paddle.autograd.backward([forward(x)], [grad])
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def error(found: paddle.Tensor, expected: paddle.Tensor, limit: float) -> float:
    size = float((found - expected).norm() / expected.norm())
    if not size < limit:
        raise SystemExit(f"A result is wrong by {size:.1%}, so its speed means nothing.")
    return size


def linears(x: paddle.Tensor, repeats: int) -> None:
    stock = paddle.nn.Linear(WIDTH, HIDDEN)
    layers = {recipe: fp4.Linear(WIDTH, HIDDEN, recipe=recipe) for recipe in RECIPES}
    for layer in layers.values():
        layer.weight.set_value(stock.weight)
    errors = {
        name: error(layer(x), stock(x), 1e-5 if name == "off" else 0.3) for name, layer in layers.items()
    }
    times = median_milliseconds({"stock": stock, **layers}, [x], repeats)
    print("| linear | ms | speed over `nn.Linear` | speed over `off` | output error |")
    print("| --- | --- | --- | --- | --- |")
    print(f"| `nn.Linear` | {times['stock']:.0f} | 1 | | |")
    for name in RECIPES:
        ratios = f"{times['stock'] / times[name]:.2f} | {times['off'] / times[name]:.2f}"
        print(f"| `{name}` | {times[name]:.0f} | {ratios} | {errors[name]:.1%} |")


def mlps(x: paddle.Tensor, repeats: int) -> None:
    print(
        "| MLP | fused ms | unfused ms | speed | MB saved at level 0, 1, 2 |\n| --- | --- | --- | --- | --- |"
    )
    activations = {"gelu": lambda h: functional.gelu(h, approximate=True), "swiglu": functional.swiglu}
    for name, activation in activations.items():
        for recipe in ("off", "fp4"):
            mlp = fp4.MLP(WIDTH, HIDDEN, activation=name, recipe=recipe)
            unfused = lambda x, mlp=mlp, activation=activation: mlp.fc2(activation(mlp.fc1(x)))  # noqa: E731
            error(mlp(x), unfused(x), 0.01)
            times = median_milliseconds({"fused": mlp, "unfused": unfused}, [x], repeats)
            saved = []
            for mlp.checkpoint_lvl in range(3):
                saved.append(f"{measure_kept(mlp, partial(mlp, x))[1] / 1e6:.1f}")
            cells = f"{times['fused']:.0f} | {times['unfused']:.0f} | {times['unfused'] / times['fused']:.2f}"
            print(f"| {name}, `{recipe}` | {cells} | {', '.join(saved)} |")


def host(_: paddle.Tensor, repeats: int) -> None:
    """At two tokens only the host's work is left, which a GPU would wait for too."""
    makers = {"`nn.Linear`": paddle.nn.Linear}
    makers |= {f"`{name}`": partial(fp4.Linear, recipe=name) for name in ("off", "fp8", "fp4")}
    chains, unbiased = (
        {
            name: paddle.nn.Sequential(*(make(16, 16, bias_attr=bias) for _ in range(16)))
            for name, make in makers.items()
        }
        for bias in (None, False)
    )
    ratios = "over `nn.Linear` | with 1 to 64 tokens in turn | without a bias"
    print(f"| 16 linears of 16 x 16 | us each, 2 tokens | {ratios} |\n| --- | --- | --- | --- | --- |")
    x = paddle.randn([64, 16])
    same, bare = (
        median_milliseconds(each, [x[:2].detach().requires_grad_()], 30 * repeats)
        for each in (chains, unbiased)
    )
    varied = median_milliseconds(
        chains, [x[:n].detach().requires_grad_() for n in range(1, 65)], 30 * repeats
    )
    for name in chains:
        cells = (f"{times[name] / times['`nn.Linear`']:.1f}" for times in (same, varied, bare))
        print(f"| {name} | {1e3 * same[name] / 16:.0f} | {' | '.join(cells)} |")


def _loop(make: Callable[[], paddle.nn.Layer], weights: paddle.Tensor) -> Forward:
    layers = [make() for _ in weights]
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight.set_value(weight)
    return lambda x: paddle.concat(
        [one(part) for one, part in zip(layers, x.split(len(layers)), strict=True)]
    )


def experts(_: paddle.Tensor, repeats: int) -> None:
    print("| experts | tokens | loop of `nn.Linear`, ms | loop under `off` | grouped `off` | grouped `fp4` |")
    print("| --- | --- | --- | --- | --- | --- |")
    for count, width, out, tokens, turns in ((64, 32, 32, 4, 30 * repeats), (16, 1024, 1408, 256, repeats)):
        weights, x = paddle.randn([count, width, out]), paddle.randn([count * tokens, width]).requires_grad_()
        forwards = {
            "stock": _loop(partial(paddle.nn.Linear, width, out, bias_attr=False), weights),
            "loop": _loop(partial(fp4.Linear, width, out, bias_attr=False, recipe="off"), weights),
        }
        for recipe, limit in (("off", 1e-5), ("fp4", 0.3)):
            layer = fp4.GroupedLinear(count, width, out, recipe)
            layer.weight.set_value(weights)
            forwards[recipe] = partial(layer, tokens_per_expert=[tokens] * count)
            error(forwards[recipe](x), forwards["stock"](x), limit)
        times = median_milliseconds(forwards, [x], turns)
        cells = " | ".join(f"{ms:.3g} ({times['stock'] / ms:.2f})" for ms in times.values())
        print(f"| {count} of {width} x {out} | {tokens} | {cells} |")
    x = paddle.randn([256, 4096]).astype("bfloat16")
    sent = message_of(joined(fp4.quantize(x, clip=0.99))).numpy().nbytes
    print("\nIn brackets is the speed over the first loop.")
    print(f"A packed dispatch at width 4096 sends {sent / x.numpy().nbytes:.1%} of bf16's bytes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    sections = {section.__name__: section for section in (linears, mlps, host, experts)}
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(sections)}; default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"{', '.join(sorted(unknown))} is not one of: {', '.join(sections)}")
    repeats = arguments.repeats
    paddle.set_device("cpu")
    paddle.seed(0)
    x = paddle.randn([TOKENS, WIDTH])
    x.stop_gradient = False
    threads = os.environ["OMP_NUM_THREADS"]  # Paddle sets it if it is unset
    print(f"{TOKENS} x {WIDTH} x {HIDDEN}; {describe()[0][1]}; threads: {threads}; median of {repeats}")
    for name in arguments.sections or sections:
        print()
        sections[name](x, repeats)


if __name__ == "__main__":
    main()
