"""The kernels and steps on one GPU, beside the peers that suit it, as Markdown. It needs torch and no Paddle.

python -m benchmarks.gpu.speed [SECTION ...] [--dry-run]
"""

from __future__ import annotations

import argparse
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.gpu.bench import Bench, check, relative_error
from benchmarks.gpu.cards import HAS_TORCHAO, Card, using_gemm
from benchmarks.gpu.model import (
    Bf16Linear,
    Block,
    KernelLinear,
    initialize,
    new_history,
    normalize,
    torchao_linear,
)
from benchmarks.gpu.steps import ExpertsProblem, LinearProblem, MlpProblem, Step, record_calls
from benchmarks.shapes import SHAPES
from benchmarks.tables import print_table
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.core.source import HADAMARD_SIGNS

# Of each product under fp4: both operands' encodings, and whether its sums must be promoted.
USES = {
    "output": ("e4m3", "e4m3", False),
    "input gradient": ("e5m2", "e4m3", False),
    "weight gradient": ("e4m3", "e5m2", True),
}
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
MICRO_BATCHES = 8


def name_of(shape: tuple[int, ...]) -> str:
    return ", ".join(map(str, shape))


class Contender(NamedTuple):
    make: Callable[[], Step]
    gemm: str | None = None  # PADDLE_FP4_GEMM
    once: Callable[[], Step] | None = None  # makes what runs once for all the micro-batches


def contenders(problem: LinearProblem, card: Card) -> dict[str, Contender]:
    found, recipe = {"bf16": Contender(problem.bf16)}, card.recipe
    if card.has_fp8:
        found["three FP8 GEMMs alone"] = Contender(problem.bare_gemms)
    found |= {f"torchao {name}": Contender(partial(problem.torchao, name)) for name in card.torchao_recipes}
    found |= {name: Contender(partial(problem.product, name)) for name in ("fp8", "fp4", recipe)}
    for gemm in card.fp8_gemms[1:]:
        found |= {f"{name}, {gemm}": found[name]._replace(gemm=gemm) for name in ("fp8", "fp4")}
    for keep in ("packed", "operands"):
        found[f"{recipe}, weight kept {keep} for {MICRO_BATCHES}"] = Contender(
            partial(problem.product, recipe, keep), once=partial(problem.preparation, recipe, keep)
        )
    found[f"{recipe}, into main_grad"] = Contender(partial(problem.product, recipe, main_grad=True))
    return found


def linear(bench: Bench) -> None:
    timers = {"rested": bench.time, "back to back": bench.wall_time}
    speeds: dict[tuple[str, str], list[float]] = defaultdict(list)  # over bf16, by contender and timer

    def rows() -> Iterator[list[object]]:
        for shape in SHAPES:
            plain: dict[str, float] = {}  # bf16 comes first
            for name, (make, gemm, once) in contenders(LinearProblem(bench, shape), bench.card).items():
                row: list[object] = [name_of(shape), name]
                with using_gemm(gemm):
                    step = make()
                    for kind, timer in timers.items():
                        ms = timer(step) + (timer(once()) / MICRO_BATCHES if once else 0)
                        speed = plain.setdefault(kind, ms) / ms
                        speeds[name, kind].append(speed)
                        row += ms, speed
                yield row

    title = "Linear forward and backward: one step from a rested card, and steps back to back, host included"
    columns = [f"{kind}, {figure}" for kind in timers for figure in ("ms", "over bf16")]
    print_table(title, ["tokens, in, out", "linear", *columns], rows())

    means = {key: statistics.geometric_mean(ratios) for key, ratios in speeds.items()}
    columns = [f"{kind}, {figure}" for kind in timers for figure in ("geometric mean", "worst shape")]
    summary = (
        [name, *(figure for kind in timers for figure in (means[name, kind], min(speeds[name, kind])))]
        for name in dict.fromkeys(name for name, _ in speeds)
    )
    print_table("The linear's speed over bf16", ["linear", *columns], summary)
    print()
    for (recipe, peer, goal), kind in itertools.product(bench.card.goals, timers):
        speed = means[recipe, kind] / means[peer, kind]
        print(f"- {kind.capitalize()}, {recipe} runs at {speed:.2f} x {peer}. The goal is {goal}.")


def profile(bench: Bench) -> None:
    def rows(shape: tuple[int, int, int]) -> Iterator[tuple[object, ...]]:
        problem, recipe = LinearProblem(bench, shape), bench.card.recipe
        whole = bench.time(problem.product(recipe))
        for call in record_calls(problem, recipe):
            ms, share = bench.time_op(call.op, call.inputs, call.options)
            rate = f"{share:.0%} of copy"
            if call.op == "gemm":
                a, b = call.inputs["a"], call.inputs["b"]
                work = 2 * len(a) * len(b) * (call.options["depth"] or 2 * a.shape[1])
                rate = f"{work / ms / 1e9:.0f} TFLOP/s"
            yield call.label, ms, f"{ms / whole:.0%}", rate

    for shape in SHAPES:
        title = f"An {bench.card.recipe} step at {name_of(shape)}"
        print_table(title, ["call", "ms", "of the step", "rate"], rows(shape))


def clamping(bench: Bench) -> None:
    kinds: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "Gaussian": lambda x: x,
        "heavy-tailed": lambda x: x * torch.randn_like(x).exp(),
        "sorted": lambda x: x.sort().values,
        "sparse": lambda x: x * (torch.randn_like(x) > 2.5),
        "constant": lambda x: x[:, :1].expand_as(x).contiguous(),
    }

    def row(width: int) -> Iterator[object]:
        yield width
        x, clamped = bench.random(bench.size(16384), bench.size(width)), max(bench.size(width) // 100, 1)
        options = {
            "format": "e2m1",
            "granularity": "token",
            "compensate": True,
            "operand": True,
            "as_records": True,
        }
        options |= {"below": clamped, "above": clamped}
        for kind in kinds.values():
            values = kind(x)
            bench.check_against_cpu("quantize", {"x": values[:1024]}, options)
            yield "{:.3f} ({:.0%})".format(*bench.time_op("quantize", {"x": values}, options))

    title = "Quantize 16384 rows with clamping, compensation and the operand: ms (share of copy bandwidth)"
    print_table(title, ["width", *kinds], map(row, (4096, 8192, 14336)))


def kernels(bench: Bench) -> None:
    x = bench.random(bench.size(16384), bench.size(8192))
    amax = bench.ops.run("amax", {"x": x})["amax"]
    mxfp4 = {"format": "mxfp4", "granularity": "block", "scaling": "floor"}
    nvfp4 = {"format": "nvfp4", "granularity": "block"}
    rotated = nvfp4 | {"transform": "hadamard", "signs": HADAMARD_SIGNS, "rounding": "stochastic"}
    cast = {"format": "e5m2", "untransposed": True, "transposed": True}
    full_history = amax.expand_as(new_history(bench.device)).contiguous()
    cases = {
        "amax": ("amax", {}, {}),
        "transpose": ("evaluate", {}, {"transpose": True}),
        "cast and transpose, two reads": ("cast_transpose", {}, cast),
        "cast and transpose, sampled": ("cast_transpose", {}, cast | {"scaling": "sampled"}),
        "cast and transpose, delayed": ("cast_transpose", {"history": full_history}, cast),
        "e2m1 by token, no clamp": ("quantize", {}, {"format": "e2m1", "granularity": "token"}),
        "e2m1 by channel, two reads": ("quantize", {}, {"format": "e2m1", "granularity": "channel"}),
        "SwiGLU, e2m1 by token": ("quantize", {}, {"granularity": "token", "transform": "swiglu"}),
        "mxfp4": ("quantize", {}, mxfp4),
        "nvfp4, amax given": ("quantize", {"amax": amax}, nvfp4),
        "nvfp4, two reads": ("quantize", {}, nvfp4),
        "nvfp4, amax given, Hadamard, stochastic": ("quantize", {"amax": amax, "seed": amax.long()}, rotated),
    }

    def rows() -> Iterator[tuple[object, ...]]:
        for name, (op, inputs, options) in cases.items():
            bench.check_against_cpu(op, {"x": x[:1024], **inputs}, options)
            ms, share = bench.time_op(op, {"x": x, **inputs}, options)
            yield name, ms, f"{share:.0%}"
        if not HAS_TORCHAO:
            return
        from torchao.prototype.mx_formats.mx_tensor import to_mx
        from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

        scale = x.abs().amax().float() / 2688
        for name, options, peer in [
            ("torchao mxfp4", mxfp4, lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32)),
            ("torchao nvfp4, amax given", nvfp4, lambda x: nvfp4_quantize(x, 16, scale)),
        ]:
            work, own = partial(bench.compile(peer), x), bench.ops.run("quantize", {"x": x}, **options)
            # Compiled arithmetic may break a tie differently.
            check(name, work()[1].view(torch.uint8), own["codes"], 0.01)
            ms = bench.time(work)
            yield (
                name,
                ms,
                f"{(x.nbytes + own['codes'].nbytes + own['scales'].nbytes) / ms / bench.copy_rate:.0%}",
            )

    print_table("Kernels on 16384 x 8192 bf16", ["kernel", "ms", "share of copy bandwidth"], rows())


def wire(bench: Bench) -> None:
    tokens, width = bench.size(32768), bench.size(4096)
    x, bias = bench.random(tokens, width), bench.random(width)
    encoded = bench.ops.run("wire_encode", {"values": x})["out"]

    def cases(rows: int) -> Iterator[tuple[str, str, dict, dict]]:
        def parts(count: int) -> torch.Tensor:
            return encoded[:rows].repeat(count, 1, 1)

        decoded = {"cols": width, "dtype": "bfloat16"}
        yield "encode", "wire_encode", {"values": x[:rows]}, {}
        yield "encode fp32", "wire_encode", {"values": x[:rows].float()}, {}
        yield "decode", "wire_sum", {"parts": parts(1)}, decoded | {"saturate": True}
        for count in (2, 4, 8):
            yield f"add {count} parts", "wire_sum", {"parts": parts(count)}, decoded
        terms = {"bias": bias, "addend": x[:rows]}
        yield "add 2 parts, a bias and a residual", "wire_sum", {"parts": parts(2), **terms}, decoded
        yield "add 4 parts and encode", "wire_sum", {"parts": parts(4)}, {"cols": width, "encode": True}

    def rows() -> Iterator[tuple[object, ...]]:
        for _, *call in cases(256):
            bench.check_against_cpu(*call)
        for count in (tokens, tokens // 4):
            for name, *call in cases(count):
                ms, share = bench.time_op(*call)
                yield count, name, ms, f"{share:.0%}"

    header = ["tokens", "kernel", "ms", "share of copy bandwidth"]
    print_table("The 8-bit wire format at width 4096, in bf16", header, rows())


def peak_megabytes(bench: Bench, work: Callable[[], object]) -> object:
    """Above what was allocated before."""
    work()
    if bench.dry_run:
        return "-"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) // 10**6


def tokens(bench: Bench) -> None:
    recipe = bench.card.recipe

    def row(count: int) -> tuple[object, ...]:
        problem = LinearProblem(bench, (count, 4096, 4096))
        step = problem.product(recipe)
        plain, ms = bench.time(problem.bf16()), bench.time(step)
        return count, plain, ms, plain / ms, peak_megabytes(bench, step)

    header = ["tokens", "bf16, ms", f"{recipe}, ms", "speed over bf16", f"{recipe}'s peak, MB"]
    print_table("A 4096 x 4096 linear by tokens", header, map(row, (512, 2048, 8192, 81920)))


def recipes(bench: Bench) -> None:
    problem = LinearProblem(bench, SHAPES[0])
    plain = bench.time(problem.bf16())
    rows = ((recipe, ms := bench.time(problem.product(recipe)), plain / ms) for recipe in PRESETS)
    print_table(f"Each recipe's step at {name_of(SHAPES[0])}", ["recipe", "ms", "speed over bf16"], rows)


def mlp(bench: Bench) -> None:
    problem = MlpProblem(bench, (8192, 4096, 14336))

    def rows() -> Iterator[tuple[object, ...]]:
        plain = bench.time(problem.bf16())
        yield "bf16, compiled", plain, 1.0
        for recipe in ("fp8", bench.card.recipe):
            ms = bench.time(problem.product(recipe))
            yield recipe, ms, plain / ms

    print_table("A 4096 by 14336 SwiGLU MLP at 8192 tokens", ["recipe", "ms", "speed over bf16"], rows())


def experts(bench: Bench) -> None:
    problem, recipe = ExpertsProblem(bench, 16, (32768, 4096, 3072)), bench.card.recipe
    goals = {"fp4": "1.2", "fp4, weights reused": "1.4"} if bench.card.sm == 90 else {}

    def rows() -> Iterator[tuple[object, ...]]:
        plain = bench.time(problem.bf16())
        yield "torch's grouped bf16", plain, 1.0, ""
        for name in ("fp8", recipe):
            ms = bench.time(problem.product(name))
            yield name, ms, plain / ms, goals.get(name, "")
        once = bench.time(problem.preparation(recipe, "operands")) / MICRO_BATCHES
        name, ms = f"{recipe}, weights reused", bench.time(problem.product(recipe, "operands")) + once
        yield name, ms, plain / ms, goals.get(name, "")

    title = "16 experts of 4096 by 3072, with 32,768 tokens spread unevenly"
    print_table(title, ["recipe", "ms", "speed over bf16", "goal"], rows())


def kept_bytes(block: torch.nn.Module, forward: Callable[[], torch.Tensor]) -> int:
    """Each storage that is saved for backward counts once. The parameters don't."""
    sizes = {}

    def note(x: torch.Tensor) -> torch.Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        forward()
    return sum(
        size for address, size in sizes.items() if address not in {p.data_ptr() for p in block.parameters()}
    )


def block(bench: Bench) -> None:
    width, hidden = bench.size(4096), bench.size(14336)
    x, times = bench.random(2, width, width).requires_grad_(), {}
    kinds = {"bf16": (Bf16Linear, {}), "bf16, compiled": (Bf16Linear, {})}
    for name in bench.card.torchao_recipes:
        kinds[f"torchao {name}, compiled"] = partial(torchao_linear, name), {}
    kinds["fp8, MLP level 0"] = partial(KernelLinear, bench.ops, "fp8"), {}
    for how, options in {"0": {}, "0, in FP8": {"save_fp8": True}, "2": {"checkpoint_lvl": 2}}.items():
        kinds[f"{bench.card.recipe}, MLP level {how}"] = (
            partial(KernelLinear, bench.ops, bench.card.recipe),
            options,
        )

    def row(name: str) -> tuple[object, ...]:
        make, options = kinds[name]
        model = initialize(Block(make, width, hidden, 32, 8, **options)).to(bench.device, torch.bfloat16)
        # All have the same attention kernel and compiled norms. torch can't compile our passes.
        if not name.endswith("compiled"):
            model.normalize = bench.compile(normalize)
        run = bench.compile(model) if name.endswith("compiled") else model

        def step() -> object:
            return torch.autograd.grad(run(x), [x, *model.parameters()], x)

        times[name] = bench.time(step)
        return (
            name,
            times[name],
            times["bf16"] / times[name],
            kept_bytes(model, partial(run, x)) / 1e6,
            peak_megabytes(bench, step),
        )

    header = ["linears", "ms", "speed over bf16", "MB kept for backward", "peak MB above weights and input"]
    print_table("A Llama-3-8B block's forward and backward at 8192 tokens", header, map(row, kinds))


def fp8_product(
    bench: Bench, use: str, shape: tuple[int, int, int], mean: int = 0
) -> tuple[torch.Tensor, torch.Tensor, Callable[[], torch.Tensor]]:
    """Return both operands, and what multiplies them. `shape` is rows, columns and depth."""
    left, right, promote = USES[use]
    rows, cols, depth = map(bench.size, shape)
    a, b = ((bench.random(n, depth) + mean).to(FP8[name]) for n, name in ((rows, left), (cols, right)))
    inputs = {"a": a.view(torch.uint8), "b": b.view(torch.uint8)}
    options = {"a_encoding": left, "b_encoding": right, "promote": promote, "dtype": "bfloat16"}
    return a, b, lambda: bench.ops.run("gemm", inputs, depth=depth, **options)["out"]


def gemms(bench: Bench) -> None:
    if not bench.card.has_fp8:
        return print("\nThis card has no FP8 GEMM to time.")
    one = torch.ones((), device=bench.device)

    def row(use: str, tokens: int, width: int, out: int) -> Iterator[object]:
        shapes = (tokens, out, width), (tokens, width, out), (width, out, tokens)
        a, b, own = fp8_product(bench, use, dict(zip(USES, shapes, strict=True))[use])
        peer = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
        yield from (name_of((tokens, width, out)), use)
        ours = [(own, gemm) for gemm in bench.card.fp8_gemms]
        for work, gemm in (*ours, (partial(peer, use_fast_accum=True), None), (peer, None)):
            with using_gemm(gemm):
                check(f"the {use}", work(), peer(), 0.01)
                rate = 2 * a.numel() * len(b) / bench.time(work)
            yield f"{rate / 1e9:.0f}"

    # Llama-2-7B's 11008 is an odd number of wide tiles, which can't go in bands that share the L2 cache.
    rows = (list(row(use, *shape)) for shape in (*SHAPES, (8192, 4096, 11008)) for use in USES)
    header = ["tokens, in, out", "product", *bench.card.fp8_gemms, "torch, fast sums", "torch, promoted sums"]
    print_table("FP8 GEMMs with one scale a side, TFLOP/s", header, rows)


def accumulation(bench: Bench) -> None:
    def row(depth: int) -> Iterator[object]:
        yield depth
        for use, mean in itertools.product(USES, (0, 1)):
            # A smaller output would not reach the wide kernel, whose sums are the fast ones.
            a, b, multiply = fp8_product(bench, use, (2048, 4096, depth), mean)
            yield f"{relative_error(multiply(), a.double() @ b.double().T):.1e}"

    header = ["depth", *(f"{use}, mean {mean}" for use in USES for mean in (0, 1))]
    print_table(
        "Relative error of the FP8 GEMM's sums, in bf16", header, map(row, (1024, 4096, 8192, 16384, 32768))
    )


def main() -> None:
    everything = (
        linear,
        profile,
        gemms,
        clamping,
        kernels,
        wire,
        tokens,
        recipes,
        mlp,
        experts,
        block,
        accumulation,
    )
    sections = {section.__name__: section for section in everything}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(sections)}; default: all")
    parser.add_argument("--dry-run", action="store_true", help="try the script on the CPU, at tiny sizes")
    parser.add_argument("--sm", type=int, help="the card whose peers a dry run takes (default: 90)")
    arguments = parser.parse_args()
    if arguments.sm and not arguments.dry_run:
        parser.error("--sm goes with --dry-run. A real run asks the card.")
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"{', '.join(sorted(unknown))} is not one of: {', '.join(sections)}")
    if not arguments.dry_run and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --dry-run tries the script without one.")

    torch.manual_seed(0)
    bench = Bench(arguments.dry_run, arguments.sm or 90)
    print(f"# {'DRY RUN, not a measurement: ' * bench.dry_run}{bench.ops.description}\n")
    print(f"torch {torch.__version__}. Copy bandwidth: {bench.copy_rate / 1e9:.2f} TB/s.")
    if not HAS_TORCHAO:
        print("torchao is not installed, so its figures are left out: pip install torchao==0.17.0.")
    for name in arguments.sections or sections:
        sections[name](bench)


if __name__ == "__main__":
    main()
