"""Quantize and expand give the CPU's bits."""

from itertools import product

import numpy as np
import pytest

from paddle_fp4.core.tensor import BUFFERS
from tests.gpu.samples import FLOATS, SHAPES, TRANSFORMS, bits_of, finite_patterns, hard_rows, normal, source

FORMATS = ("e2m1", "e1m2", "e4m3", "e5m2")
GRANULARITIES = ("tensor", "token", "channel")
ROUNDINGS = ("nearest_even", "nearest_up", "stochastic")
BLOCKS = (
    {"format": "mxfp4", "granularity": "block", "scaling": "floor"},
    {"format": "mxfp4", "granularity": "block", "scaling": "rceil"},
    {"format": "nvfp4", "granularity": "block"},
    {"format": "nvfp4", "granularity": "tile"},
)
SEED = np.array([-0x123456789ABCDEF], np.int64)


def quantize(ops, x, inputs=None, **options):
    options = {"format": "e2m1", "granularity": "token", "compensate": True, "salt": 7} | options
    operand = options["granularity"] == "token" and options["format"] in ("e2m1", "e1m2")
    return ops.run("quantize", {"x": x, "seed": SEED, **(inputs or {})}, operand=operand, **options)


def round_trip(ops, x, **options):
    out = quantize(ops, x, **options)
    buffers = {name: out.get(name) for name in BUFFERS}
    layout = {"format": options["format"], "granularity": options["granularity"], "cols": x.shape[1]}
    for transpose in (False, True):
        ops.run("expand", buffers, expansion="values", transpose=transpose, dtype=x.dtype.name, **layout)
        if "bounds" not in out or "folded_scales" in out:
            ops.run("expand", buffers, expansion="operand", transpose=transpose, **layout)


@pytest.mark.parametrize(("format", "granularity"), list(product(FORMATS, GRANULARITIES)))
def test_every_shape(anywhere, format, granularity):
    for shape, dtype in product(SHAPES, FLOATS):
        round_trip(anywhere, normal(shape, dtype), format=format, granularity=granularity)


@pytest.mark.parametrize("options", BLOCKS, ids=lambda options: "-".join(options.values()))
def test_block_formats(anywhere, options):
    for shape, dtype in product(SHAPES, FLOATS):
        round_trip(anywhere, normal(shape, dtype), **options)
    for dtype, rounding in product(FLOATS, ROUNDINGS):
        round_trip(anywhere, hard_rows(300, dtype), rounding=rounding, **options)


def test_nvfp4_with_an_agreed_amax_and_a_tensor_scale_for_each_row(both):
    layout = {"format": "nvfp4", "granularity": "block"}
    out = quantize(both, normal([70, 50]), {"amax": bits_of(9.5)}, **layout)
    out["tensor_scale"] = np.abs(normal([70, 1]))
    both.run("expand", out, cols=50, transpose=True, **layout)


@pytest.mark.parametrize(("format", "rounding"), list(product(FORMATS, ROUNDINGS)))
def test_every_16_bit_value_and_the_neighbours_of_every_tie(both, format, rounding):
    largest = {"e2m1": 6, "e1m2": 7, "e4m3": 448, "e5m2": 57344}[format]
    # bf16 holds every tie of these formats.
    ties = finite_patterns("bfloat16").astype(np.float32)
    neighbours = np.concatenate([np.nextafter(ties, 0), np.nextafter(ties, ties * np.float32(1.001))])
    for x in (finite_patterns("bfloat16"), finite_patterns("float16"), neighbours):
        # This amax makes the multiplier 1.
        quantize(both, x, {"amax": bits_of(largest)}, format=format, granularity="tensor", rounding=rounding)


@pytest.mark.parametrize(("dtype", "cols"), list(product(FLOATS, (2, 9, 100, 1001, 4096, 14336))))
def test_clamping_by_token(both, dtype, cols):
    x = hard_rows(cols, dtype)
    round_trip(both, x, format="e2m1", granularity="token", below=cols // 100, above=max(cols // 100, 1))
    quantize(both, x, format="e1m2", below=cols // 2, above=(cols - 1) // 2, scaling="pow2")
    quantize(both, x, format="e4m3", below=cols // 30, above=0)
    quantize(both, x, below=cols // 100, above=cols // 99, rounding="nearest_up", compensate=False)
    quantize(both, x, rounding="stochastic")


@pytest.mark.parametrize(("dtype", "cols"), [("bfloat16", 32768), ("bfloat16", 32771), ("float32", 16385)])
def test_rows_at_and_past_the_size_of_shared_memory(both, dtype, cols):
    x = hard_rows(cols, dtype)
    round_trip(both, x, format="e2m1", granularity="token", below=cols // 100, above=cols // 100)


@pytest.mark.parametrize(("dtype", "granularity"), list(product(FLOATS, GRANULARITIES)))
def test_clamping_in_every_granularity(anywhere, dtype, granularity):
    rows = hard_rows(333, dtype)
    samples = [rows[:14], rows[:16], rows, rows[7:8]] if granularity == "tensor" else [rows]
    for x, format in product(samples, ("e2m1", "e5m2")):
        x = x.T if granularity == "channel" else x
        round_trip(anywhere, x, format=format, granularity=granularity, below=5, above=3)
        quantize(anywhere, x, format=format, granularity=granularity, above=3, compensate=False)
        quantize(anywhere, x, format=format, granularity=granularity, scaling="pow2", rounding="stochastic")


def test_clamping_of_many_channels_and_of_a_tensor_of_many_blocks(both):
    x = normal([20, 2100], "bfloat16")
    round_trip(both, x, format="e2m1", granularity="channel", below=2, above=1)
    round_trip(both, x, format="e2m1", granularity="tensor", below=420, above=419)


@pytest.mark.parametrize("transform", TRANSFORMS[1:])
def test_transforms(anywhere, transform):
    for cols, dtype in product((3, 37, 136), FLOATS):
        inputs, options = source(transform, 9, cols, dtype)
        x = inputs.pop("x")
        for granularity in GRANULARITIES:
            quantize(anywhere, x, inputs, granularity=granularity, **options)
            if transform != "hadamard":
                quantize(anywhere, x, inputs, granularity=granularity, below=1, above=1, **options)
        for block in BLOCKS[1:]:
            quantize(anywhere, x, inputs, rounding="stochastic", **block, **options)


@pytest.mark.parametrize("seed", range(4))
def test_random_widths_and_ranks(both, seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        cols = int(2 ** rng.uniform(1, 13))
        below = int(cols * rng.random() ** 4)
        above = int((cols - below) * rng.random() ** 4)
        quantize(both, hard_rows(cols, rng.choice(FLOATS)), below=below, above=above)
