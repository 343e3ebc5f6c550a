"""Time forward and backward on the CPU, beside Paddle's own layers in float32, and print Markdown tables.

Usage: python -m benchmarks.cpu [SECTION ...] [--repeats N]
OMP_NUM_THREADS sets the threads of both sides.
"""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial

import paddle
from paddle.nn import functional

import paddle_fp4 as fp4
from benchmarks.tables import print_table
from benchmarks.timing import median_ms
from paddle_fp4.cli.memory import measure_kept
from paddle_fp4.comm.rows import joined
from paddle_fp4.core.tensor import message_of
from paddle_fp4.ops import describe

TOKENS, WIDTH, HIDDEN = 1024, 1024, 2816
RECIPES = ("off", "fp8", "fp4", "msamp", "mxfp4", "nvfp4", "nvfp4_qat")
Forward = Callable[[paddle.Tensor], paddle.Tensor]


def time_steps(forwards: dict[str, Forward], inputs: list[paddle.Tensor], repeats: int) -> dict[str, float]:
    """Return the ms of each one's forward and backward. Each goes through `inputs` in turn."""
    any_forward = next(iter(forwards.values()))
    batches = [(x, paddle.randn(any_forward(x).shape)) for x in inputs]

    def step(forward: Forward, batches: Iterator[tuple[paddle.Tensor, paddle.Tensor]]) -> None:
        x, grad = next(batches)
        paddle.autograd.backward([forward(x)], [grad])

    steps = {name: partial(step, forward, itertools.cycle(batches)) for name, forward in forwards.items()}
    return median_ms(steps, repeats)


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
    times = time_steps({"stock": stock, **layers}, [x], repeats)
    rows = [["`nn.Linear`", f"{times['stock']:.0f}", "1", "", ""]]
    for name in RECIPES:
        speeds = (f"{times[baseline] / times[name]:.2f}" for baseline in ("stock", "off"))
        rows.append([f"`{name}`", f"{times[name]:.0f}", *speeds, f"{errors[name]:.1%}"])
    header = ["linear", "ms", "speed over `nn.Linear`", "speed over `off`", "output error"]
    print_table("A linear", header, rows)


def mlp_rows(x: paddle.Tensor, repeats: int) -> Iterator[list[str]]:
    activations = {"gelu": lambda h: functional.gelu(h, approximate=True), "swiglu": functional.swiglu}
    for name, activation in activations.items():
        for recipe in ("off", "fp4"):
            mlp = fp4.MLP(WIDTH, HIDDEN, activation=name, recipe=recipe)
            unfused = lambda x, mlp=mlp, activation=activation: mlp.fc2(activation(mlp.fc1(x)))  # noqa: E731
            error(mlp(x), unfused(x), 0.01)
            times = time_steps({"fused": mlp, "unfused": unfused}, [x], repeats)
            saved = []
            for mlp.checkpoint_lvl in range(3):
                saved.append(f"{measure_kept(mlp, partial(mlp, x))[1] / 1e6:.1f}")
            cells = (f"{ms:.0f}" for ms in times.values())
            yield [
                f"{name}, `{recipe}`",
                *cells,
                f"{times['unfused'] / times['fused']:.2f}",
                ", ".join(saved),
            ]


def mlps(x: paddle.Tensor, repeats: int) -> None:
    header = ["MLP", "fused ms", "unfused ms", "speed", "MB saved at level 0, 1, 2"]
    print_table("An MLP", header, mlp_rows(x, repeats))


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
    x = paddle.randn([64, 16])
    same, bare = (
        time_steps(each, [x[:2].detach().requires_grad_()], 30 * repeats) for each in (chains, unbiased)
    )
    varied = time_steps(chains, [x[:n].detach().requires_grad_() for n in range(1, 65)], 30 * repeats)
    rows = []
    for name in chains:
        cells = (f"{times[name] / times['`nn.Linear`']:.1f}" for times in (same, varied, bare))
        rows.append([name, f"{1e3 * same[name] / 16:.0f}", *cells])
    ratios = ["over `nn.Linear`", "with 1 to 64 tokens in turn", "without a bias"]
    print_table("The host's time", ["16 linears of 16 x 16", "us each, 2 tokens", *ratios], rows)


def _loop(make: Callable[[], paddle.nn.Layer], weights: paddle.Tensor) -> Forward:
    layers = [make() for _ in weights]
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight.set_value(weight)
    return lambda x: paddle.concat(
        [one(part) for one, part in zip(layers, x.split(len(layers)), strict=True)]
    )


def expert_rows(repeats: int) -> Iterator[list[object]]:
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
        times = time_steps(forwards, [x], turns)
        cells = (f"{ms:.3g} ({times['stock'] / ms:.2f})" for ms in times.values())
        yield [f"{count} of {width} x {out}", tokens, *cells]


def experts(_: paddle.Tensor, repeats: int) -> None:
    contenders = ["loop of `nn.Linear`, ms", "loop under `off`", "grouped `off`", "grouped `fp4`"]
    print_table("Experts", ["experts", "tokens", *contenders], expert_rows(repeats))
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
        sections[name](x, repeats)


if __name__ == "__main__":
    main()
