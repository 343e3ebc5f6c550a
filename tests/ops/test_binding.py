"""The custom ops as Paddle sees them, and how their binding is built."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

import paddle_fp4
from paddle_fp4.core.tracing.tracer import Tracer
from paddle_fp4.ops import binding, ops_for
from paddle_fp4.ops.native import run_custom_op
from paddle_fp4.paddle_api.headers import compile_against

ROWS = None  # the size that is unknown to the static graph
MATRIX = ([ROWS, 301], "bfloat16")
CALLS = [
    ("amax", {"x": MATRIX}, {}),
    (
        "quantize",
        {"x": MATRIX},
        {
            "granularity": "token",
            "below": 3,
            "above": 3,
            "compensate": True,
            "group_size": 301,
            "operand": True,
        },
    ),
    (
        "quantize",
        {"x": ([ROWS, 40000], "float16")},
        {"granularity": "token", "below": 1, "compensate": True, "group_size": 40000},
    ),
    ("quantize", {"x": MATRIX}, {"format": "nvfp4", "granularity": "tile", "transform": "hadamard"}),
    ("quantize", {"x": MATRIX, "history": ([16], "int32")}, {"format": "e4m3"}),
    (
        "expand",
        {"codes": ([ROWS, 9], "uint8"), "scales": ([ROWS], "float32")},
        {"granularity": "token", "cols": 17, "dtype": "float16"},
    ),
    (
        "expand",
        {"codes": ([ROWS, 9], "uint8"), "scales": ([ROWS, 1], "uint8")},
        {"format": "mxfp4", "granularity": "block", "cols": 17, "expansion": "operand", "transpose": True},
    ),
    (
        "cast_transpose",
        {"x": MATRIX},
        {"format": "e5m2", "untransposed": True, "transposed": True, "sums": True},
    ),
    ("evaluate", {"x": ([ROWS, 10], "float16")}, {"transform": "swiglu", "sums": True}),
    (
        "gemm",
        {"a": MATRIX, "b": ([7, 304], "uint8")},
        {"depth": 301, "b_encoding": "e4m3", "dtype": "bfloat16"},
    ),
    ("evaluate", {"x": MATRIX}, {"transpose": True, "amaxes": True}),
    ("balance", {"input_amaxes": ([ROWS], "int32"), "gradient_amaxes": ([ROWS], "int32")}, {}),
    ("dge", {"dge_weight": MATRIX}, {}),
    ("sum", {"parts": ([2, ROWS, 5], "float16")}, {}),
]


@pytest.mark.parametrize("op, inputs, options", CALLS)
@pytest.mark.parametrize("known", [True, False])
def test_inferred_shapes_and_dtypes_are_what_the_op_gives(op, inputs, options, known):
    def eager(rows):
        given = {
            name: paddle.ones([rows if n is ROWS else n for n in shape], dtype)
            for name, (shape, dtype) in inputs.items()
        }
        return ops_for(next(iter(given.values()))).run(op, given, **options)

    small, large = eager(20), eager(50)
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            rows = 20 if known else -1
            given = {
                name: paddle.static.data(name, [rows if n is ROWS else n for n in shape], dtype)
                for name, (shape, dtype) in inputs.items()
            }
            inferred = {
                name: (list(v.shape), v.dtype) for name, v in run_custom_op(op, given, options).items()
            }
    finally:
        paddle.disable_static()
    assert inferred == {
        name: (
            [a if known or a == b else -1 for a, b in zip(t.shape, large[name].shape, strict=True)],
            t.dtype,
        )
        for name, t in small.items()
    }


def test_a_refused_call_is_an_exception():
    x = paddle.ones([2, 4])
    with pytest.raises(ValueError, match="fp4_quantize: format=int4 is not one of"):
        ops_for(x).run("quantize", {"x": x}, format="int4")


@pytest.mark.parametrize("route", ["custom op", "program"])
@pytest.mark.parametrize(
    "inputs, options, words",
    [
        ({}, {"compensat": True}, "no option named compensat. It has: .* compensate "),
        ({}, {"below": 0.5}, "below is not a whole number"),
        ({}, {"format": 3}, "format is not one of"),
        ({"histroy": 1}, {}, "no input named histroy"),
    ],
)
def test_unknown_or_mistyped_arguments_are_errors(route, inputs, options, words):
    x = paddle.ones([2, 4])
    ops = ops_for(x)
    if route == "program":
        ops = Tracer(ops)
        x = ops.argument(x)
    with pytest.raises(ValueError, match=words):
        ops.run("quantize", {"x": x} | dict.fromkeys(inputs, x), **options)


def test_another_paddle_build_gets_another_binding(monkeypatch):
    paths = {binding.binding_path()}
    for module, name in ((paddle, "__version__"), (paddle.version, "commit")):
        monkeypatch.setattr(module, name, "other")
        paths.add(binding.binding_path())
    assert len(paths) == 3


@pytest.mark.parametrize(
    ("helper_names", "headers_need", "built_as"), [(17, 17, 201703), (20, 17, 202002), (17, 20, 202002)]
)
def test_paddles_headers_get_the_standard_that_they_need(tmp_path, helper_names, headers_need, built_as):
    (tmp_path / "utils/cpp_extension").mkdir(parents=True)
    (tmp_path / "utils/cpp_extension/extension_utils.py").write_text(
        f"suffix = 'c++{helper_names}' if newer else 'c++14'"
    )
    (tmp_path / "include").mkdir()
    (tmp_path / "include/api.h").write_text("template <class> concept Any = true;" * (headers_need == 20))
    source, program = tmp_path / "main.cc", tmp_path / "main"
    source.write_text('#include <cstdio>\n#include "api.h"\nint main() { std::printf("%ld", __cplusplus); }')
    assert compile_against(tmp_path, [str(source), "-o", str(program)]) is None
    assert int(subprocess.check_output([program])) == built_as
    source.write_text("#error broken")
    assert "As C++20:" in compile_against(tmp_path, [str(source), "-o", str(program)])


def start(cache, **variables):
    code = "import paddle, paddle_fp4 as fp4; print(fp4.quantize(paddle.to_tensor([6.0, 1.0])).codes.item())"
    environment = os.environ | {"PADDLE_FP4_CACHE": str(cache)} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment, **pipes
    )


@pytest.mark.slow
def test_ranks_that_start_together_rebuild_a_truncated_binding_once(tmp_path):
    binding.load_binding()
    whole = binding.binding_path()
    folder = shutil.copytree(whole.parent, tmp_path / "ca ché" / whole.parent.name)
    os.truncate(folder / whole.name, whole.stat().st_size // 2)
    results = [process.communicate() for process in [start(tmp_path / "ca ché"), start(tmp_path / "ca ché")]]
    assert [out.strip() for out, _ in results] == [str(0x27)] * 2, results
    assert sum("Building the paddle_fp4 binding" in err for _, err in results) == 1


def test_without_a_compiler_it_says_why_it_is_slow(tmp_path):
    chosen, insisted = (
        start(tmp_path, CXX="no-such-compiler", PADDLE_FP4_KERNELS=path) for path in ("auto", "native")
    )
    out, err = chosen.communicate()
    assert out.strip() == str(0x27) and "portable path" in err and "'no-such-compiler' was not found" in err
    assert "'no-such-compiler' was not found" in insisted.communicate()[1] and insisted.returncode == 1


def test_paddle_2_is_refused_with_what_to_install(monkeypatch):
    monkeypatch.setattr(paddle, "__version__", "2.6.2")
    with pytest.raises(ImportError, match=r"needs PaddlePaddle 3, and 2.6.2 is installed.*pip install"):
        paddle_fp4.__getattr__("quantize")
