"""Reads what Paddle saved. A pickle can name any function, so only those listed here are called."""

from __future__ import annotations

import contextlib
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.paddle_api import expect_attributes

_SPLIT_TENSORS = "UnpackBigParamInfor@@"  # Before protocol 4, a tensor of over 1 GiB is saved in slices.
_PARAMETER_NAMES = "StructuredToParameterName@@"
_FLEX_RECORDS = ("Metadata", "LocalTensorMetadata", "LocalTensorIndex")


class _Dtype:
    """Stands in for `numpy.dtype`, which would let a file make an array of pointers."""

    def __init__(self, code: Any, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufcSU" and self.dtype != ml_dtypes.bfloat16:
            raise ValueError(f"it holds an array of {self.dtype}, and not of numbers")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, byte_order, *_ = state
        if byte_order == ">":
            self.dtype = self.dtype.newbyteorder(">")


class _Array:
    """Stands in for `numpy.ndarray` until its dtype has been checked."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        self.array = np.empty(0)
        self.array.__setstate__((1, shape, dtype.dtype, is_fortran, data))


class _Record:
    """Holds the fields of one of a flex checkpoint's dataclasses."""


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


def _scalar(dtype: _Dtype, data: Any) -> Any:
    return _from_buffer(data, dtype, (), "C")[()]


def _bytes(text: str = "", _encoding: str = "latin1") -> bytes:
    """Pickle protocol 2 stores bytes as text."""
    return text.encode("latin1")


def _dense_tensor(expression: Any, names: Any = None) -> Any:
    """Paddle saves a DenseTensor as `eval("data", {"data": array})`."""
    if expression != "data":
        raise ValueError(_would_run("builtins.eval"))
    return names["data"]


def _would_run(name: str) -> str:
    return f"it would run {name}, and a save may hold only tensors and plain values"


_NUMPY = {
    "multiarray._reconstruct": _Array,
    "multiarray.scalar": _scalar,
    "numeric._frombuffer": _from_buffer,
}
_BUILTINS = {"tuple": tuple, "list": list, "dict": dict, "set": set, "bytes": _bytes, "eval": _dense_tensor}
_ALLOWED: dict[str, Any] = {
    **{f"numpy.{core}.{name}": value for core in ("core", "_core") for name, value in _NUMPY.items()},
    **{f"{home}.{name}": value for home in ("builtins", "__builtin__") for name, value in _BUILTINS.items()},
    "numpy.ndarray": None,  # only ever an argument
    "numpy.dtype": _Dtype,
    "ml_dtypes.bfloat16": "bfloat16",
    "_codecs.encode": _bytes,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": defaultdict,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _ALLOWED:
            return _ALLOWED[f"{module}.{name}"]
        if module.startswith("paddle.distributed.") and name in _FLEX_RECORDS:
            return _Record
        if (module, name) == ("paddle.base.libpaddle", "GeneratorState"):  # a Trainer's random state
            return super().find_class(module, name)
        raise ValueError(_would_run(f"{module}.{name}"))


def _with_arrays(value: Any, done: dict[int, Any]) -> Any:
    """Replace the stand-ins with arrays. `done` keeps a shared container from being walked more than once."""
    if isinstance(value, _Array):
        return value.array
    if id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {key: _with_arrays(item, done) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            done[id(value)] = type(value)(_with_arrays(item, done) for item in value)
    return done.get(id(value), value)


def _load_file(file: IO[bytes], **_: Any) -> Any:
    try:
        return _with_arrays(_Unpickler(file, encoding="latin1").load(), {})
    except Exception as error:  # A damaged pickle can raise nearly anything.
        name = getattr(file, "name", "a pickle")
        raise ConfigError(f"cannot read {name}: {error}. Is the file whole, and Paddle's?") from None


def load(path: Path) -> Any:
    """Return the saved object, with NumPy arrays for its tensors."""
    with path.open("rb") as file:
        return _load_file(file)


def load_tensors(path: Path) -> dict[str, np.ndarray]:
    """Return a saved state dict."""
    state = load(path)
    if not isinstance(state, dict):
        raise ConfigError(f"{path} holds a {type(state).__name__}. It must be a state dict.")
    state.pop(_PARAMETER_NAMES, None)
    try:
        for name, parts in state.pop(_SPLIT_TENSORS, {}).items():
            state[name] = np.concatenate([state.pop(part) for part in parts["slices"]])
            state[name] = state[name].reshape(parts["OriginShape"])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ConfigError(f"cannot read {path}: the slices of a large tensor do not fit together") from None
    for name, value in state.items():
        if isinstance(value, tuple) and len(value) == 2:  # a tensor with its parameter's name
            _, value = value
            state[name] = value
        if not (isinstance(name, str) and isinstance(value, np.ndarray | np.generic)):
            raise ConfigError(f"{path} holds a {type(value).__name__} as {name}. It must be a tensor.")
    return state


@contextlib.contextmanager
def restrict_paddle_load() -> Iterator[None]:
    """Within this context, `paddle.load` too calls only the listed functions."""
    stock = pickle.load
    vars(pickle)["load"] = _load_file
    try:
        yield
    finally:
        vars(pickle)["load"] = stock


def files_of_shards(metadata: Path) -> dict[str, list[Path]]:
    """Return the files of each tensor's shards in a distributed checkpoint, in the order of their offsets."""
    index = load(metadata)
    expect_attributes(index, "storage_metadata")
    shards: dict[str, dict[tuple[int, ...], Path]] = defaultdict(dict)
    for shard, file in index.storage_metadata.items():
        expect_attributes(shard, "tensor_key", "global_offset")
        if getattr(shard, "is_flattened", False):
            raise ValueError(f"it holds {shard.tensor_key} flattened")
        shards[shard.tensor_key][tuple(shard.global_offset)] = metadata.with_name(Path(file).name)
    return {name: [files[offset] for offset in sorted(files)] for name, files in shards.items()}
