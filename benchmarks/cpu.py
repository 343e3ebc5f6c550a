"""Time forward and backward on the CPU, in turn with torch, and print Markdown tables.

Usage: python -m benchmarks.cpu [SECTION ...] [--repeats N]
OMP_NUM_THREADS sets the threads of both sides. The default is one.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import platform
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import paddle
import torch
from paddle.nn import functional

import paddle_fp4 as fp4
from benchmarks.tables import print_table
from benchmarks.timing import Call, median_ms, wall_clock
from paddle_fp4.cli.memory import measure_kept
from paddle_fp4.comm.rows import to_records
from paddle_fp4.core.tensor import message_of
from paddle_fp4.ops import describe

TOKENS, WIDTH, HIDDEN = 1024, 1280, 2560
RECIPES = ("off", "fp8", "fp4", "msamp", "mxfp4", "nvfp4", "nvfp4_qat")
TORCH_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
Forward = Callable[[paddle.Tensor], paddle.Tensor]


def random_input(tokens: int, width: int, dtype: str = "float32") -> paddle.Tensor:
    x = paddle.randn([tokens, width]).astype(dtype)
    x.stop_gradient = False
    return x


def paddle_step(layer: paddle.nn.Layer, inputs: list[paddle.Tensor], forward: Forward | None = None) -> Call:
    """Return a forward and backward, which takes the next of `inputs` and then frees the gradients."""
    run, parameters = forward or layer, layer.parameters()
    batches = itertools.cycle([(x, paddle.randn(run(x).shape).astype(x.dtype)) for x in inputs])

    def step() -> None:
        x, grad = next(batches)
        paddle.autograd.backward([run(x)], [grad])
        for tensor in (x, *parameters):
            tensor.clear_gradient(set_to_zero=False)

    return step


def torch_step(dtype: torch.dtype, tokens: int, width: int, out: int, experts: int = 0) -> Call:
    """The same for torch: one linear with a bias, or a loop over experts that have none."""
    linears = torch.nn.ModuleList(
        torch.nn.Linear(width, out, bias=not experts, dtype=dtype) for _ in range(experts or 1)
    )
    x = torch.randn(tokens * len(linears), width, dtype=dtype, requires_grad=True)
    grad = torch.randn(len(x), out, dtype=dtype)

    def step() -> None:
        if experts:
            y = torch.cat([linear(part) for linear, part in zip(linears, x.split(tokens), strict=True)])
        else:
            y = linears[0](x)
        y.backward(grad)
        linears.zero_grad()
        x.grad = None

    return step


def error(found: paddle.Tensor, expected: paddle.Tensor, limit: float) -> float:
    size = float((found.astype("float32") - expected).norm() / expected.norm())
    if not size < limit:
        raise SystemExit(f"A result is wrong by {size:.1%}, so its speed means nothing.")
    return size


def contending_torch_steps() -> dict[str, Call]:
    """Leave out a dtype that is far slower on a few tokens: emulated bf16 takes seconds a step."""
    trials = {name: torch_step(dtype, 32, WIDTH, HIDDEN) for name, dtype in TORCH_DTYPES.items()}
    times = median_ms(trials, 3)
    print("\ntorch on 32 tokens:", ", ".join(f"{ms:.0f} ms in {name}" for name, ms in times.items()))
    return {
        f"torch, {name}": torch_step(dtype, TOKENS, WIDTH, HIDDEN)
        for name, dtype in TORCH_DTYPES.items()
        if times[name] < 5 * min(times.values())
    }


def bf16_linear(recipe: str) -> paddle.nn.Layer:
    layer = fp4.Linear(WIDTH, HIDDEN, recipe=recipe)
    layer.to(dtype="bfloat16")
    return layer


def linears(repeats: int) -> None:
    x = random_input(TOKENS, WIDTH, "bfloat16")
    steps, errors = {}, {}
    for recipe in RECIPES:
        layer = bf16_linear(recipe)
        expected = functional.linear(*(part.astype("float32") for part in (x, layer.weight, layer.bias)))
        errors[f"`{recipe}`"] = f"{error(layer(x), expected, 0.003 if recipe == 'off' else 0.3):.1%}"
        steps[f"`{recipe}`"] = paddle_step(layer, [x])
    peers = contending_torch_steps()
    times = median_ms(peers | steps, repeats)
    peer_ms = min(times[name] for name in peers)
    rows = [[name, f"{ms:.0f}", f"{peer_ms / ms:.2f}", errors.get(name, "")] for name, ms in times.items()]
    print_table("A linear, with bf16 tensors", ["linear", "ms", "speed over torch", "output error"], rows)


@cache
def _fp4_step() -> Call:
    return paddle_step(bf16_linear("fp4"), [random_input(TOKENS, WIDTH, "bfloat16")])


def _time_fp4_step(threads: int) -> float:
    os.environ["OMP_NUM_THREADS"] = str(threads)  # the kernels read it once, at their first use
    paddle.set_device("cpu")
    return wall_clock(_fp4_step())


def threads(repeats: int) -> None:
    """A process's number of threads is fixed, so two processes take turns."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:
        contenders = {
            "one": lambda: first.submit(_time_fp4_step, 1).result(),
            "two": lambda: second.submit(_time_fp4_step, 2).result(),
        }
        times = median_ms(contenders, 2 * repeats, clock=lambda timed_step: timed_step())
    row = ["`fp4`", f"{times['one']:.0f}", f"{times['two']:.0f}", f"{times['one'] / times['two']:.2f}"]
    print_table("Threads", ["linear", "one thread, ms", "two threads, ms", "speed"], [row])


def mlp_rows(repeats: int) -> Iterator[list[str]]:
    x = random_input(TOKENS, WIDTH)
    activations = {"gelu": lambda h: functional.gelu(h, approximate=True), "swiglu": functional.swiglu}
    for name, activation in activations.items():
        for recipe in ("off", "fp4"):
            mlp = fp4.MLP(WIDTH, HIDDEN, activation=name, recipe=recipe)
            unfused = lambda x, mlp=mlp, activation=activation: mlp.fc2(activation(mlp.fc1(x)))  # noqa: E731
            error(mlp(x), unfused(x), 0.01)
            times = median_ms(
                {"fused": paddle_step(mlp, [x]), "unfused": paddle_step(mlp, [x], unfused)}, repeats
            )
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


def mlps(repeats: int) -> None:
    header = ["MLP", "fused ms", "unfused ms", "speed", "MB saved at level 0, 1, 2"]
    print_table("An MLP, in fp32", header, mlp_rows(repeats))


def host(repeats: int) -> None:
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

    def time_chains(layers: dict[str, paddle.nn.Layer], token_counts: list[int]) -> dict[str, float]:
        inputs = [random_input(tokens, 16) for tokens in token_counts]
        return median_ms({name: paddle_step(layer, inputs) for name, layer in layers.items()}, 30 * repeats)

    same, bare = time_chains(chains, [2]), time_chains(unbiased, [2])
    varied = time_chains(chains, list(range(1, 65)))
    rows = []
    for name in chains:
        cells = (f"{times[name] / times['`nn.Linear`']:.1f}" for times in (same, varied, bare))
        rows.append([name, f"{1e3 * same[name] / 16:.0f}", *cells])
    ratios = ["over `nn.Linear`", "with 1 to 64 tokens in turn", "without a bias"]
    print_table("The host's time", ["16 linears of 16 x 16", "us each, 2 tokens", *ratios], rows)


class Loop(paddle.nn.Layer):
    """Experts as separate linears, with an equal share of the tokens each."""

    def __init__(self, make: Callable[[], paddle.nn.Layer], weights: paddle.Tensor) -> None:
        super().__init__()
        self.linears = paddle.nn.LayerList([make() for _ in weights])
        for linear, weight in zip(self.linears, weights, strict=True):
            linear.weight.set_value(weight)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        parts = x.split(len(self.linears))
        return paddle.concat([linear(part) for linear, part in zip(self.linears, parts, strict=True)])


def expert_rows(repeats: int) -> Iterator[list[object]]:
    for count, width, out, tokens, turns in ((64, 32, 32, 4, 30 * repeats), (16, 1024, 1408, 256, repeats)):
        weights, x = paddle.randn([count, width, out]), random_input(count * tokens, width)
        stock = Loop(partial(paddle.nn.Linear, width, out, bias_attr=False), weights)
        ours = Loop(partial(fp4.Linear, width, out, bias_attr=False, recipe="off"), weights)
        steps = {
            "torch": torch_step(torch.float32, tokens, width, out, experts=count),
            "stock": paddle_step(stock, [x]),
            "loop": paddle_step(ours, [x]),
        }
        expected = stock(x).detach()
        for recipe, limit in (("off", 1e-5), ("fp4", 0.3)):
            layer = fp4.GroupedLinear(count, width, out, recipe)
            layer.weight.set_value(weights)
            forward = partial(layer, tokens_per_expert=[tokens] * count)
            error(forward(x), expected, limit)
            steps[recipe] = paddle_step(layer, [x], forward)
        times = median_ms(steps, turns)
        cells = (f"{ms:.4g} ({times['loop'] / ms:.2f})" for ms in times.values())
        yield [f"{count} of {width} x {out}", tokens, *cells]


def experts(repeats: int) -> None:
    contenders = [
        "loop in torch, ms",
        "loop of `nn.Linear`",
        "loop under `off`",
        "grouped `off`",
        "grouped `fp4`",
    ]
    print_table("Experts, in fp32", ["experts", "tokens", *contenders], expert_rows(repeats))
    x = paddle.randn([256, 4096]).astype("bfloat16")
    sent = message_of(to_records(fp4.quantize(x, clip=0.99))).numpy().nbytes
    print("\nIn brackets is the speed over the loop under `off`.")
    print(f"A packed dispatch at width 4096 sends {sent / x.numpy().nbytes:.1%} of bf16's bytes.")


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", cpuinfo, re.MULTILINE))
    if "model name" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    sections = {section.__name__: section for section in (linears, threads, experts, mlps, host)}
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(sections)}; default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"{', '.join(sorted(unknown))} is not one of: {', '.join(sections)}")
    repeats = arguments.repeats
    paddle.set_device("cpu")
    paddle.seed(0)
    thread_count = int(os.environ["OMP_NUM_THREADS"])  # Paddle sets it if it is unset
    torch.set_num_threads(thread_count)
    print(f"{processor()}; {describe()[0][1]}; torch {torch.__version__}")
    print(f"{TOKENS} x {WIDTH} x {HIDDEN}; threads: {thread_count}; median of {repeats}")
    for name in arguments.sections or sections:
        sections[name](repeats)


if __name__ == "__main__":
    main()
