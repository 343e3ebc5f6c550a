"""Calls of the optimizer's ops on NumPy arrays, for every implementation to repeat. No Paddle."""

import itertools

import ml_dtypes
import numpy as np

from harness.mirror import assert_same_bits

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
FLOATS = (np.float32, BF16, np.float16)
RULE = {"beta1": 0.9, "beta2": 0.999, "step_size": 3e-3, "epsilon": 1e-8, "decay": 1e-4}


def spread(count, seed):
    """Values of sizes far enough apart to reach a block's subnormal codes, and zeros."""
    generator = np.random.default_rng([seed, count])
    values = generator.standard_normal(count) * 2.0 ** generator.integers(-22, 3, count)
    return np.where(generator.random(count) < 0.05, 0, values).astype(np.float32)


def to_blocks(values, blocks):
    rows = np.zeros((blocks, 128), np.float32)
    rows.reshape(-1)[: values.size] = values
    scales = 2.0 ** np.ceil(np.log2(np.maximum(np.abs(rows).max(1), 1e-20) / 448))
    return (rows / scales[:, None]).astype(E4M3).view(np.uint8), scales.astype(np.float32)


def from_blocks(codes, scales):
    return (codes.view(E4M3).astype(np.float64) * scales[:, None]).reshape(-1)


def gradient_inputs(count, form):
    if form != "blocks":
        return {"gradient": spread(count, 1).astype(form)}
    # A block more than needed, as when they are padded for a number of ranks.
    return dict(
        zip(("gradient", "gradient_scales"), to_blocks(spread(count, 1), count // 128 + 2), strict=True)
    )


def adamw_inputs(count, weight, gradient, in_blocks):
    first, values = spread(count, 2), spread(count, 3)
    inputs = {"weight": values.astype(weight), **gradient_inputs(count, gradient)}
    inputs["factor"] = np.float32([0.37])
    if weight == np.float16 or (weight == BF16 and not in_blocks):
        inputs["master"] = values
    if not in_blocks:
        return inputs | {"moment1": first, "moment2": first**2}
    codes, scales = to_blocks(first, -(-count // 128))
    return inputs | {"moment1": codes, "moment1_scales": scales, "moment2": (first**2).astype(BF16)}


def every_call():
    """Yields (op, inputs, options)."""
    forms = (*FLOATS, "blocks")
    for count, weight, gradient, in_blocks in itertools.product((512, 301), FLOATS, forms, (True, False)):
        yield "adamw", adamw_inputs(count, weight, gradient, in_blocks), RULE | {"seed": count << 30}
    for count, extreme in itertools.product((1, 2304), (np.nan, -np.inf, 1e19, 5.8e20, 1e21, -3e38, 1e-30)):
        inputs = adamw_inputs(count, BF16, np.float32, True)
        inputs["gradient"][-1] = extreme
        del inputs["factor"]
        yield "adamw", inputs, RULE | {"seed": 1}
    addends = dict(zip(("addends", "addend_scales"), to_blocks(spread(15 * 128, 4), 15), strict=True))
    for dtype, flush in itertools.product(FLOATS, (False, True)):
        values = {"values": spread(390, 5).astype(dtype).reshape(3, 130)}
        yield (
            "pack_blocks",
            values | ({} if flush else addends),
            {"blocks": 5, "seed": 7, "salt": 3, "flush": flush},
        )
    yield "pack_blocks", addends, {"blocks": 5, "alpha": 1 / 3}
    extremes = np.float32([np.nan, np.inf, 3.3e38, 2.9e38, 448, 449, 1e-36, 0, -0.0])
    yield (
        "pack_blocks",
        {"values": np.outer(extremes, np.linspace(0.1, 1, 128, dtype=np.float32))},
        {"blocks": 9},
    )
    for form in forms:
        yield "block_squares", gradient_inputs(301, form), {}


def results(run, op, inputs, options):
    """Return the outputs, with the inputs as the call has left them."""
    copies = {name: array.copy() for name, array in inputs.items()}
    return run(op, copies, **options) | copies


def assert_same(got, wanted, label):
    assert got.keys() == wanted.keys()
    for name, expected in wanted.items():
        if name == "out":  # each device adds squares in its own order
            np.testing.assert_allclose(got[name], expected, rtol=1e-6, err_msg=label)
        else:
            assert_same_bits(got[name], expected, f"{name} of {label}")
