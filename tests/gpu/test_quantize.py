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
    {"format": "nvfp4", "granularity": "block", "scaling": "pow2"},
    {"format": "nvfp4", "granularity": "tile", "scaling": "pow2"},
    {"format": "nvfp4", "granularity": "block", "scaling": "mse"},
)
SEED = np.array([-0x123456789ABCDEF], np.int64)


def can_be_operand(options):
    has_outliers = options["compensate"] and options.get("below", 0) + options.get("above", 0)
    return not has_outliers or (options["granularity"] == "token" and options["format"] in ("e2m1", "e1m2"))


def quantize(ops, x, inputs=None, **options):
    options = {"format": "e2m1", "granularity": "token", "compensate": True, "salt": 7} | options
    return ops.run(
        "quantize", {"x": x, "seed": SEED, **(inputs or {})}, **{"operand": can_be_operand(options)} | options
    )


def round_trip(ops, x, **options):
    has_operand = can_be_operand({"compensate": True} | options)
    out = quantize(ops, x, transposed_operand=has_operand, **options)
    buffers = {name: out.get(name) for name in (*BUFFERS, "records")}
    layout = {"format": options["format"], "granularity": options["granularity"], "cols": x.shape[1]}
    if "records" in out:
        layout |= {
            "capacity": options.get("below", 0) + options.get("above", 0),
            "outlier_dtype": x.dtype.name,
        }
    for transpose in (False, True):
        ops.run("expand", buffers, expansion="values", transpose=transpose, dtype=x.dtype.name, **layout)
        if has_operand:
            ops.run("expand", buffers, expansion="operand", transpose=transpose, **layout)
    if has_operand and "records" in out:
        ops.run("expand", buffers, expansion="operand", values=False, **layout)


def shapes_and_dtypes(turn):
    """Every shape in one dtype. Three turns give every pair."""
    return [(shape, FLOATS[(index + turn) % 3]) for index, shape in enumerate(SHAPES)]


@pytest.mark.parametrize(("format", "granularity"), list(product(FORMATS, GRANULARITIES)))
def test_every_shape(anywhere, format, granularity):
    layout = {"format": format, "granularity": granularity}
    for shape, dtype in shapes_and_dtypes(FORMATS.index(format)):
        round_trip(anywhere, normal(shape, dtype), **layout)
        quantize(anywhere, normal(shape, dtype), with_codes=False, transposed_operand=True, **layout)


@pytest.mark.parametrize("options", BLOCKS, ids=lambda options: "-".join(options.values()))
def test_block_formats(anywhere, options):
    turn = BLOCKS.index(options)
    for shape, dtype in shapes_and_dtypes(turn) + shapes_and_dtypes(turn + 1)[-3:]:
        round_trip(anywhere, normal(shape, dtype), **options)
        quantize(anywhere, normal(shape, dtype), with_codes=False, transposed_operand=True, **options)
    for dtype, rounding in product(FLOATS, ROUNDINGS):
        round_trip(anywhere, hard_rows(299, dtype), rounding=rounding, **options)
        quantize(anywhere, hard_rows(299, dtype), rounding=rounding, operand=False, **options)


def test_mxfp4_operands_of_blocks_in_every_binade(both):
    binades = 2.0 ** -np.repeat(np.arange(40), 32)
    for x in (normal([3, 1280]) * binades, normal([40, 70]) * binades[::32, None], normal([2, 16400])):
        round_trip(both, x.astype(np.float32), **BLOCKS[0])


@pytest.mark.parametrize(
    "options",
    [
        {"format": "e2m1", "granularity": "token", "below": 3, "above": 4},
        {"format": "e4m3", "granularity": "token", "below": 1, "above": 2},
        {"format": "e4m3", "granularity": "token"},
        BLOCKS[0],
        BLOCKS[2],
    ],
    ids=lambda options: options["format"],
)
def test_records(anywhere, options):
    for cols, dtype in zip((304, 37, 130), FLOATS, strict=True):
        round_trip(anywhere, hard_rows(cols, dtype), as_records=True, **options)


def test_outliers_stored_in_any_order_give_the_same_operand(both):
    layout = {"format": "e2m1", "granularity": "token"}
    out = quantize(both, hard_rows(700, "bfloat16"), below=20, above=20, transposed_operand=True, **layout)
    buffers = {name: out.get(name) for name in BUFFERS}
    for name in ("outlier_index", "outlier_value"):
        buffers[name][::2] = buffers[name][::2, ::-1].copy()
    again = both.run("expand", buffers, expansion="operand", transpose=True, cols=700, **layout)
    assert (again["out"] == out["transposed_operand"]).all()


def test_nvfp4_with_an_agreed_amax_and_a_tensor_scale_for_each_row(both):
    layout = {"format": "nvfp4", "granularity": "block"}
    out = quantize(both, normal([70, 50]), {"amax": bits_of(9.5)}, **layout)
    buffers = {"codes": out["codes"], "scales": out["scales"], "tensor_scale": np.abs(normal([70, 1]))}
    both.run("expand", buffers, cols=50, transpose=True, **layout)


@pytest.mark.parametrize(("format", "rounding"), list(product(FORMATS, ROUNDINGS)))
def test_every_16_bit_value_and_the_neighbours_of_every_tie(both, format, rounding):
    largest = {"e2m1": 6, "e1m2": 7, "e4m3": 448, "e5m2": 57344}[format]
    # bf16 holds every tie of these formats.
    ties = finite_patterns("bfloat16").astype(np.float32)
    neighbours = np.concatenate([np.nextafter(ties, 0), np.nextafter(ties, ties * np.float32(1.001))])
    for x in (finite_patterns("bfloat16"), finite_patterns("float16"), neighbours):
        # This amax makes the multiplier 1.
        quantize(both, x, {"amax": bits_of(largest)}, format=format, granularity="tensor", rounding=rounding)


def test_rows_of_every_16_bit_value_and_of_the_floats_around_each_step(both):
    # A 6 in each row makes its multiplier 1.
    steps = (np.arange(1, 24, dtype=np.float32) / 4).view(np.int32)
    around = (steps[:, None] + np.arange(-8, 8, dtype=np.int32)).view(np.float32)
    for x in (finite_patterns("bfloat16"), finite_patterns("float16"), np.concatenate([around, -around])):
        x = x[np.abs(x).max(axis=1) < 6]
        rows = np.pad(x, [(0, -len(x) % 8), (0, 16)], constant_values=6)
        quantize(both, rows)
        quantize(both, np.ascontiguousarray(rows.T), granularity="channel", transposed_operand=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_weight_of_whole_chunks_with_hard_channels(both, dtype):
    channels = hard_rows(139, dtype)
    weight = np.ascontiguousarray(np.concatenate([channels, channels[:4]]).T)
    for scaling, codes, operand in product(("exact", "pow2", "rounded_up"), (True, False), (True, False)):
        wanted = {"with_codes": codes, "operand": operand, "transposed_operand": True}
        quantize(both, weight, granularity="channel", scaling=scaling, **wanted)


def test_stochastic_rounding_beside_its_thresholds(both):
    # A value's threshold depends on its place alone, so bisection finds the two floats on either side.
    def codes(bits):
        options = {"granularity": "tensor", "rounding": "stochastic", "operand": False}
        packed = quantize(both, bits.view(np.float32), {"amax": bits_of(6)}, **options)["codes"]
        return np.stack([packed & 15, packed >> 4], axis=-1).reshape(bits.shape)

    grid = bits_of(0, 0.5, 1, 1.5, 2, 3, 4, 6)[:, None].repeat(128, axis=1)
    low, high, lower_code = grid[:-1], grid[1:], np.arange(7)[:, None]
    while (high - low > 1).any():
        middle = low + (high - low) // 2
        stays = codes(middle) == lower_code
        low, high = np.where(stays, middle, low), np.where(stays, high, middle)
    assert (codes(low) == lower_code).all() and (codes(high) == lower_code + 1).all()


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
    clamping = {"below": cols // 100, "above": cols // 100, "as_records": dtype == "float32"}
    round_trip(both, x, format="e2m1", granularity="token", **clamping)


@pytest.mark.parametrize(("dtype", "granularity"), list(product(FLOATS, GRANULARITIES)))
def test_clamping_in_every_granularity(anywhere, dtype, granularity):
    rows = hard_rows(333, dtype)
    samples = [rows[:15], rows[:17], rows, rows[7:8]] if granularity == "tensor" else [rows]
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
    for cols, dtype in zip((3, 37, 144, 136), (*FLOATS[::-1], "float16"), strict=True):
        inputs, options = source(transform, 9, cols, dtype)
        x = inputs.pop("x")
        for granularity in GRANULARITIES:
            quantize(anywhere, x, inputs, granularity=granularity, **options)
            if not transform.endswith("hadamard"):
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
