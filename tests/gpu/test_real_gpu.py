"""What only a real GPU can show: full sizes, streams and graph capture."""

import pytest

from harness.guarded import guarded_torch_ops
from harness.mirror import Mirror
from paddle_fp4.core import linear, passes
from paddle_fp4.core.layer import BackwardArgs, ForwardArgs, LayerConfig, Needs
from paddle_fp4.core.quantize import Noise
from paddle_fp4.core.recipe import PRESETS
from tests.gpu.devices import skip_without_gpu
from tests.gpu.samples import factors, normal
from tests.gpu.test_arithmetic import multiply

ALL = Needs(input=True, weight=True, bias=True)
# One block of rows is repeated until there are more than 2^31 values.
BLOCK_ROWS, COLS, COPIES = 128, 4096, 4100


@pytest.fixture
def torch():
    return skip_without_gpu()


@pytest.fixture
def ops(torch):
    from harness.torch_ops import TorchOps

    return TorchOps()


@pytest.fixture
def block(torch, ops):
    if torch.cuda.mem_get_info()[1] < 30 << 30:
        pytest.skip("needs 30 GB of GPU memory")
    return torch.randn(BLOCK_ROWS, COLS, device=ops.device).bfloat16()


def assert_repeats(large, small, transposed=False):
    copies = large.reshape(small.shape[0], COPIES, -1).transpose(0, 1) if transposed else large
    assert bool((copies.reshape(COPIES, *small.shape) == small).all())


@pytest.mark.parametrize(
    "options",
    [
        {"format": "e2m1", "granularity": "token", "below": 40, "above": 40, "compensate": True},
        {"format": "e4m3", "granularity": "channel"},
        {"format": "nvfp4", "granularity": "tile"},
    ],
    ids=lambda options: options["granularity"],
)
def test_huge_quantize_and_expand(ops, block, options):
    small, large = (ops.run("quantize", {"x": x}, **options) for x in (block, block.repeat(COPIES, 1)))
    assert_repeats(large["codes"], small["codes"])
    for expansion, transpose in [("values", False), ("operand", True)]:
        how = {"format": options["format"], "granularity": options["granularity"], "cols": COLS}
        how |= {"expansion": expansion, "transpose": transpose, "dtype": "bfloat16"}
        assert_repeats(*(ops.run("expand", packed, **how)["out"] for packed in (large, small)), transpose)


def test_huge_selection(ops, block):
    layout = {"format": "e2m1", "granularity": "tensor"}
    small, large = (
        ops.run("quantize", {"x": block.repeat(n, 1)}, below=9 * n, above=7 * n, compensate=True, **layout)
        for n in (1, COPIES)
    )
    assert int(large["outlier_index"].max()) >= BLOCK_ROWS * COLS * (COPIES - 1)
    how = layout | {"cols": COLS, "dtype": "bfloat16"}
    assert_repeats(*(ops.run("expand", packed, **how)["out"] for packed in (large, small)))


def test_huge_cast(ops, block):
    options = {"format": "e5m2", "untransposed": True, "transposed": True}
    small, large = (ops.run("cast_transpose", {"x": x}, **options) for x in (block, block.repeat(COPIES, 1)))
    assert_repeats(large["untransposed"], small["untransposed"])
    assert_repeats(large["transposed"], small["transposed"], transposed=True)


@pytest.mark.parametrize("no_fp8", ["0", "1"])
@pytest.mark.parametrize(("depth", "cols"), [(COLS, 16), (16, COLS)], ids=["operand", "output"])
def test_huge_gemm(ops, block, monkeypatch, no_fp8, depth, cols):
    monkeypatch.setenv("PADDLE_FP4_NO_FP8", no_fp8)
    # Small whole numbers add up exactly in any order.
    a, b = block[:, :depth].round(), block.repeat(COLS // BLOCK_ROWS, 1)[:cols, :depth].round()
    large = ops.run("gemm", {"a": a.repeat(COPIES, 1), "b": b}, depth=depth, dtype="bfloat16")["out"]
    assert_repeats(large, (a.double() @ b.double().T).bfloat16())


@pytest.mark.parametrize("spare", [0, 9, 1000], ids=["no_spare", "some_spare", "all_spare"])
@pytest.mark.parametrize(
    ("kinds", "dtype", "matrices"),
    [
        *((kinds, "bfloat16", {}) for kinds in ("e4m3 e4m3", "e5m2 e5m2", "bfloat16 bfloat16")),
        ("e5m2 e4m3", "bfloat16", {"addend": "bfloat16"}),
        ("e4m3 e4m3", "float16", {"addend": "float16"}),
        ("e4m3 e5m2", "bfloat16", {"dge_weight": "bfloat16"}),
        ("e4m3 e5m2", "float32", {"dge_weight": "float32"}),
        ("e4m3 e5m2", "float32", {"dge_weight": "bfloat16", "addend": "float32"}),
        ("e5m2 e5m2", "float32", {"addend": "float32"}),
        ("bfloat16 bfloat16", "float32", {}),
    ],
)
def test_tma_epilogues_over_several_tiles_a_multiprocessor(torch, kinds, dtype, matrices, spare):
    """Small products take narrow tiles, and never use an epilogue's shared memory twice."""
    rows, cols = 2040, 4088
    inputs = {name: normal([rows, cols], kind) for name, kind in matrices.items()}
    inputs |= {"a_scales": factors(rows), "b_scales": factors(cols), "bias": normal([cols], dtype)}
    options = {"dtype": dtype, "in_place": matrices.get("addend") == "float32", "spare_processors": spare}
    multiply(Mirror(guarded_torch_ops("cuda")), kinds.split(), (rows, cols, 144), inputs=inputs, **options)


@pytest.mark.parametrize("no_fp8", ["0", "1"])
@pytest.mark.parametrize("recipe", ["fp4", "mxfp4"])
def test_a_step_with_more_tiles_than_multiprocessors(torch, monkeypatch, recipe, no_fp8):
    monkeypatch.setenv("PADDLE_FP4_NO_FP8", no_fp8)
    ops, config = Mirror(guarded_torch_ops("cuda")), LayerConfig(PRESETS[recipe])
    x, weight = normal([4096, 2100], "bfloat16"), normal([2100, 2048], "bfloat16")
    (y,), saved, _ = linear.forward(ops, x, [ForwardArgs(config, weight, factors(2048), ALL)], "bfloat16")
    (grad_weight,) = linear.backward(ops, saved, [BackwardArgs(config, y, ALL)], grad_residual=x).grad_weights
    assert grad_weight.shape == weight.shape


@pytest.mark.parametrize("recipe", PRESETS)
def test_a_captured_step_repeats_the_eager_one_on_new_data(torch, ops, recipe):
    """Capture fails if a kernel waits for the GPU or strays from its stream."""
    config = LayerConfig(PRESETS[recipe])
    shapes = (300, 512), (512, 200), (300, 200)
    x, weight, grad = (torch.randn(shape, device=ops.device).bfloat16() for shape in shapes)
    history = torch.full([2], -1, dtype=torch.int32, device=ops.device)
    noise = Noise(torch.tensor([3], device=ops.device))

    def step():
        (y,), saved, _ = linear.forward(ops, x, [ForwardArgs(config, weight, None, ALL, history)], "bfloat16")
        result = linear.backward(ops, saved, [BackwardArgs(config, grad, ALL, history, noise)])
        return [y, result.grad_input, *result.grad_weights, *result.grad_biases]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(3):
        for tensor in (x, weight, grad):
            tensor.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step()))
        history.copy_(torch.tensor([5.0, 4.0]).view(torch.int32))


def test_capturing_experts_is_refused(torch, ops):
    weights = torch.randn(2, 128, 128, device=ops.device).bfloat16()
    with pytest.raises(RuntimeError, match="can't capture stacked"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        passes.prepare(ops, LayerConfig(PRESETS["fp4"]), weights, "bfloat16")
