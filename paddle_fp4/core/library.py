"""The native op library through its C interface (custom_ops/include/api.h)."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path

from paddle_fp4.core.protocols import Array

DIRECTORY = Path(__file__).resolve().parents[1] / "custom_ops"
# In the order of DType in include/types.h.
DTYPES = ("float32", "bfloat16", "float16", "uint8", "int16", "int32", "int64")

_ALLOCATOR = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class NativeUnavailableError(RuntimeError):
    """The native kernels can't run here. The message says why."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 4),
    )


class _Context(ctypes.Structure):
    _fields_ = (("stream", ctypes.c_void_p), ("allocate", _ALLOCATOR), ("owner", ctypes.c_void_p))


def library_path(name: str) -> Path:
    return DIRECTORY / f"libpaddle_fp4_{name}.so"


@cache
def library() -> ctypes.CDLL:
    path = library_path("ops")
    if not path.exists():
        raise NativeUnavailableError(
            f"{path} is not built. Install the package with pip, or run "
            "`python setup.py build_ext --inplace` in its checkout."
        )
    loaded = ctypes.CDLL(str(path))
    for name in ("load_device", "describe_device", "infer", "run", "op_inputs", "op_outputs"):
        getattr(loaded, f"fp4_{name}").restype = ctypes.c_char_p
    return loaded


def load_device(name: str, path: Path, setting: str = "") -> str:
    """Make a device library's kernels available under `name`, and return their description."""
    error = library().fp4_load_device(name.encode(), bytes(path), setting.encode())
    if error:
        raise NativeUnavailableError(error.decode())
    return str(library().fp4_describe_device(name.encode()).decode())


@cache
def signature(op: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of an op's inputs and outputs."""
    inputs, outputs = library().fp4_op_inputs(op.encode()), library().fp4_op_outputs(op.encode())
    if inputs is None:
        raise ValueError(f"There is no op named {op!r}.")
    return tuple(inputs.decode().split()), tuple(outputs.decode().split())


def format_options(options: Mapping[str, object]) -> str:
    return _format_options(tuple(options.items()))


@lru_cache(maxsize=4096)
def _format_options(options: tuple[tuple[str, object], ...]) -> str:
    given = ((name, value) for name, value in options if value is not None)
    return " ".join(f"{name}={int(value) if isinstance(value, bool) else value}" for name, value in given)


class BufferOps(ABC):
    """`Ops` over any framework's buffers. It lets the product's steps run where Paddle is absent."""

    def __init__(self, device: str) -> None:
        self.device = device

    @abstractmethod
    def dtype(self, array: Array) -> str: ...

    @abstractmethod
    def empty(self, shape: list[int], dtype: str) -> Array: ...

    @abstractmethod
    def contiguous(self, array: Array) -> Array: ...

    @abstractmethod
    def address(self, array: Array) -> int: ...

    def stream(self) -> int:
        return 0

    def run(self, op: str, inputs: Mapping[str, Array | None], **options: object) -> dict[str, Array]:
        input_names, output_names = signature(op)
        held = {name: self.contiguous(array) for name, array in inputs.items() if array is not None}
        given = (_Tensor * len(input_names))(*(self._describe(held.get(name)) for name in input_names))
        produced = (_Tensor * len(output_names))()
        call = (op.encode(), given, format_options(options).encode(), produced)
        if error := library().fp4_infer(*call):
            raise ValueError(error.decode())

        outputs = {}
        for name, tensor in zip(output_names, produced, strict=True):
            if tensor.rank >= 0:
                outputs[name] = self.empty(tensor.shape[: tensor.rank], DTYPES[tensor.dtype])
                tensor.data = self.address(outputs[name])
        scratch, failures = [], []

        def allocate(_: int, size: int) -> int:
            try:
                scratch.append(self.empty([max(size, 1)], "uint8"))
            except Exception as failure:  # it can't cross the C call
                failures.append(failure)
                return 0
            return self.address(scratch[-1])

        context = _Context(self.stream(), _ALLOCATOR(allocate), None)
        if error := library().fp4_run(*call, self.device.encode(), ctypes.byref(context)):
            raise failures[0] if failures else RuntimeError(error.decode())
        return outputs

    def _describe(self, array: Array | None) -> _Tensor:
        if array is None:
            return _Tensor(rank=-1)
        return _Tensor(
            self.address(array), DTYPES.index(self.dtype(array)), len(array.shape), (*array.shape,)
        )
