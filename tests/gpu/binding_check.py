"""Run by scripts/check_gpu_binding.sh under a GPU build of Paddle."""

import ctypes
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import paddle

from harness.mirror import assert_close, assert_same_bits
from harness.numpy_ops import NumpyOps
from paddle_fp4.core.devices import load_cuda
from paddle_fp4.core.library import DIRECTORY, NativeUnavailableError, library_path, native
from tests.gpu.samples import bits_of, normal

STREAM_SYMBOL = "_ZNK6paddle6Tensor6streamEv"

# The package needs Paddle 3, so only the file that builds the binding is run, and given its one call.
sys.modules["paddle_fp4.paddle_api.kernels"] = SimpleNamespace(
    register_custom_ops=paddle.base.core.load_op_meta_info_and_register_op
)
_binding = runpy.run_path(str(DIRECTORY.parent / "ops/binding.py"))
binding_path, load_binding = _binding["binding_path"], _binding["load_binding"]


def check_ops(device):
    """Paddle 2.6 refuses an empty output, so the custom ops get only calls that produce all of theirs."""
    reference, x = NumpyOps(), normal([50, 256])
    layout = {"format": "e2m1", "granularity": "token"}
    packed = reference.run("quantize", {"x": x}, below=2, above=2, compensate=True, as_records=True, **layout)
    layout |= {"cols": 256, "capacity": 4, "expansion": "operand"}
    copies = {"format": "e5m2", "untransposed": True, "transposed": True, "sums": True}
    calls = [
        ("amax", {"x": x}, {}),
        ("expand", packed, layout),
        ("evaluate", {"x": x}, {"transpose": True, "sums": True, "amaxes": True}),
        ("cast_transpose", {"x": x, "history": bits_of(3, 5)}, copies),
        ("dge", {"dge_weight": x}, {}),
        ("gemm", {"a": x, "b": x[:9]}, {"depth": 256}),
    ]
    paddle.set_device(device)
    for op, inputs, options in calls:
        input_names, output_names = native().signature(op)
        text = " ".join(f"{name}={1 if value is True else value}" for name, value in options.items())
        tensors = [paddle.to_tensor(inputs[name]) if name in inputs else None for name in input_names]
        wanted, outputs = reference.run(op, inputs, **options), []
        if op != "expand":
            outputs = zip(
                output_names, paddle.base.core.eager._run_custom_op(f"fp4_{op}", *tensors, text), strict=True
            )
        # Recorded programs reach Paddle's tensors by another way than the custom ops.
        given = dict(zip(input_names, tensors, strict=True))
        direct = native().Device("cpu" if device == "cpu" else "cuda", load_binding()).run(op, given, options)
        for name, got in [*outputs, *direct.items()]:
            if op == "gemm" or name == "column_sums":
                assert_close(got.numpy(), wanted[name], 1e-5, name)
            else:
                assert_same_bits(got.numpy(), wanted[name], name)
    print(f"{len(calls)} ops through the binding on the {device} match those on NumPy's arrays.")


def main():
    assert paddle.is_compiled_with_cuda(), "this is not a GPU build of Paddle"
    load_binding()
    binding = binding_path()
    print(f"The binding builds and loads with paddlepaddle-gpu {paddle.__version__}.")
    # The reference is weak, so a wrong name would load without complaint.
    assert STREAM_SYMBOL.encode() in binding.read_bytes(), "the binding finds its stream some other way"
    assert hasattr(ctypes.CDLL(str(Path(paddle.__file__).parent / "base/libpaddle.so")), STREAM_SYMBOL)
    print("Paddle exports the function that gives a tensor's stream.")
    check_ops("cpu")

    assert library_path("cuda").exists(), "the CUDA library is not built"
    try:
        print(f"The CUDA library loads: {load_cuda()}.")
    except NativeUnavailableError as error:
        # Any other error means that the library itself is broken.
        assert "failed to find a GPU" in str(error), error
        print(f"The CUDA library loads beside Paddle. No kernel ran. {error}")
    else:
        check_ops("gpu")


if __name__ == "__main__":
    main()
