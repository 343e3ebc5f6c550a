import numpy as np
import paddle
import pytest

from harness.numpy_ops import NumpyOps
from paddle_fp4.core import devices
from paddle_fp4.core.library import library_path, load_device
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.portable import pieces
from paddle_fp4.optim import blocks
from tests.ops.test_portable_on_npu import kernels_of, on_the_host  # noqa: F401
from tests.optim import calls
from tests.optim.calls import BF16, E4M3, RULE, from_blocks, spread
from tests.tensors import stride_kernels

GRID = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float64)


def pack(values, seed=0, **options):
    out = NumpyOps().run(
        "pack_blocks", {"values": values}, blocks=-(-values.size // 128), seed=seed, **options
    )
    return out["codes"], out["scales"]


def upload(array):
    return paddle.to_tensor(array.view(np.uint16) if array.dtype == BF16 else array)


def test_the_portable_step_would_stay_on_an_npu(kernels_of):  # noqa: F811
    placed = {name: upload(array) for name, array in calls.adamw_inputs(301, BF16, "blocks", True).items()}

    def step():
        gradient = blocks.pack(
            placed["weight"], blocks.Fp8Blocks(placed["moment1"], placed["moment1_scales"]), 3
        )
        blocks.squares(gradient)
        blocks.run("adamw", placed, seed=1, **RULE)

    assert not on_the_host(kernels_of(step))


@pytest.mark.parametrize("strides", [True, False])
def test_paddles_two_paths_give_the_librarys_bits(kernels, strides):
    for number, (op, inputs, options) in enumerate(calls.every_call()):
        placed = {name: upload(array) for name, array in inputs.items()}
        with stride_kernels(strides):
            got = {name: x.numpy() for name, x in (blocks.run(op, placed, **options) | placed).items()}
        got = {name: x.view(BF16) if x.dtype == np.uint16 else x for name, x in got.items()}
        calls.assert_same(got, calls.results(NumpyOps().run, op, inputs, options), f"call {number}, {op}")


@pytest.mark.parametrize("strides", [True, False])
def test_the_portable_ops_give_the_same_bits_in_pieces(monkeypatch, strides):
    monkeypatch.setenv("PADDLE_FP4_KERNELS", "portable")
    monkeypatch.setattr(pieces, "PIECE", 1)  # so 32 blocks a piece
    count = 70 * 128 + 5
    addends = dict(zip(("addends", "addend_scales"), calls.to_blocks(spread(200 * 128, 4), 200), strict=True))
    forms = [(BF16, "blocks", True), (np.float16, np.float16, True), (BF16, np.float32, False)]
    cases = [("adamw", calls.adamw_inputs(count, *form), RULE | {"seed": 3}) for form in forms]
    cases += [("pack_blocks", {"values": spread(count, 5).reshape(5, -1)} | addends, {"blocks": 100})]
    cases += [("block_squares", calls.gradient_inputs(count, form), {}) for form in (BF16, "blocks")]
    for op, inputs, options in cases:
        placed = {name: upload(array) for name, array in inputs.items()}
        with stride_kernels(strides):
            got = {name: x.numpy() for name, x in (blocks.run(op, placed, **options) | placed).items()}
        got = {name: x.view(BF16) if x.dtype == np.uint16 else x for name, x in got.items()}
        calls.assert_same(got, calls.results(NumpyOps().run, op, inputs, options), op)
    values = blocks.Fp8Blocks(*map(upload, addends.values())).values([199, 128]).numpy()
    np.testing.assert_array_equal(values.ravel(), from_blocks(*addends.values())[: values.size])


def test_the_step_is_a_paddle_custom_op_too():
    inputs = calls.adamw_inputs(301, np.float32, "blocks", False)
    placed = {name: upload(array) for name, array in inputs.items()}
    ops_for(placed["weight"]).run("adamw", placed, **RULE)
    got = {name: x.numpy() for name, x in placed.items()}
    calls.assert_same(got, calls.results(NumpyOps().run, "adamw", inputs, RULE), "adamw")


@pytest.mark.parametrize("instruction_set", devices.supported_instruction_sets())
def test_every_instruction_set_gives_the_same_bits(instruction_set):
    load_device(name := f"optimizer-{instruction_set}", library_path(f"cpu_{instruction_set}"), "")
    for op, inputs, options in calls.every_call():
        got, wanted = (calls.results(ops.run, op, inputs, options) for ops in (NumpyOps(name), NumpyOps()))
        calls.assert_same(got, wanted, op)


def test_a_code_is_one_of_its_values_two_neighbours_under_the_smallest_scale_that_fits():
    values = spread(64 * 128, 0).reshape(64, 128)
    codes, scales = pack(values)
    amax = np.abs(values).max(1) / scales
    assert (np.frexp(scales)[0] == 0.5).all() and ((amax > 224) & (amax <= 448)).all()
    exact, got = np.abs(values) / scales[:, None], np.abs(codes.view(E4M3).astype(np.float64))
    below, above = GRID[np.searchsorted(GRID, exact, "right") - 1], GRID[np.searchsorted(GRID, exact)]
    assert ((got == below) | (got == above)).all()
    assert (codes >> 7 == np.signbit(values)).all()


def test_packing_has_no_bias_and_only_flush_drops_what_is_below_the_smallest_code():
    row = np.float32([448, *(-1.07) ** np.linspace(-126, 0, 127).round() * 1.3])
    values, tiny = np.tile(row, 4000), np.abs(row) < 2.0**-9
    step = np.maximum(2.0 ** np.floor(np.log2(np.abs(row))), 2.0**-6) / 8
    # A rounding's standard deviation is half a step at most.
    limit = 4 * step / 2 / 4000**0.5
    mean = from_blocks(*pack(values)).reshape(-1, 128).mean(0)
    assert (np.abs(mean - row) < limit).all() and tiny.sum() > 20
    flushed = from_blocks(*pack(values, flush=True)).reshape(-1, 128).mean(0)
    assert (flushed[tiny] == 0).all() and (flushed[~tiny] == mean[~tiny]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -3.3e38])
def test_a_block_that_is_not_finite_gets_a_nan_scale_and_spares_the_others(value):
    values = np.ones(256, np.float32)
    values[200] = value
    decoded = from_blocks(*pack(values))
    assert (decoded[:128] == 1).all() and np.isnan(decoded[128:]).all()


def test_the_steps_root_and_quotient_are_right_to_2e_5_over_the_whole_range():
    second = np.float32([0, *np.geomspace(1e-37, 1e37, 100_000)])
    for epsilon, values in ((1e-8, second), (0.0, second[1:])):
        weight, zero = np.zeros_like(values), np.zeros_like(values)
        inputs = {"weight": weight, "gradient": zero, "moment1": zero + 1, "moment2": values.copy()}
        NumpyOps().run("adamw", inputs, beta1=1, beta2=1, step_size=1, epsilon=epsilon)
        np.testing.assert_allclose(-weight, 1 / (np.sqrt(values.astype(np.float64)) + epsilon), rtol=2e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moment2": np.zeros(255, BF16)}, "moment2 must have as many values"),
        ({"moment2": np.zeros(256, np.float32)}, "moment2 is float32 and must be bfloat16"),
        ({"moment1": np.zeros((1, 128), np.uint8)}, "moment1 has too few blocks"),
        ({"moment1_scales": np.zeros(1, np.float32)}, "moment1_scales has shape"),
        ({"weight": np.zeros(256, np.float16)}, "needs a master copy"),
    ],
)
def test_buffers_that_do_not_fit_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        NumpyOps().run("adamw", calls.adamw_inputs(256, BF16, BF16, True) | change, **RULE)
