"""Makes Paddle's distributed checkpoints right for SwiGLU weights and for stacked experts.

A rank's SwiGLU shard holds its gate columns and then its up columns, so the order of the joined shards
depends on the tensor-parallel degree. Each shard is therefore stored as `[..., 2, hidden]`, which joins
alike under any degree. Paddle has no hook for saving an entry in another shape than its parameter's, so the
functions that save and load are wrapped.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fp4.paddle_api import arguments_by_name, expect, wrap

_PACKAGE = "paddle.distributed.flex_checkpoint.dcp"
_COLUMN_PARAMETERS = ("weight", "bias", "lora_B")

# A plain state dict holds bare parameters. These layers tell which of them are SwiGLU weights.
_swiglu_mlps: weakref.WeakSet[Any] = weakref.WeakSet()


class GatedWidth(int):
    """Marks a SwiGLU entry, as the last size in its global shape.

    The mark is in the shape because every optimizer copies that shape to the entries of its own state.
    """

    degree: int  # of tensor parallelism

    def __deepcopy__(self, memo: Any) -> GatedWidth:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # A checkpoint must open without this package.


class _ColumnOrder(NamedTuple):
    """The order of a SwiGLU tensor's columns in a checkpoint."""

    degree: int  # the number of shards that lie side by side, each with its gate and then its up columns
    halves: bool = False  # gate and up have an axis of their own


def register_swiglu(mlp: Any) -> None:
    """Have every later load put the gate and up columns of `mlp.fc1` in this rank's order."""
    _swiglu_mlps.add(mlp)
    _wrap_paddle()


def mark_swiglu_entries(entries: dict[str, Any], prefix: str) -> None:
    """Mark the entries of a SwiGLU's first linear in a sharded state dict."""
    missing = _wrap_paddle()
    expect(not missing, f"its distributed checkpoints use {missing}")
    for name in _COLUMN_PARAMETERS:
        if entry := entries.get(prefix + name):
            _mark(entry, entry.global_shape[-1] // entry.local_shape[-1])


def _mark(entry: Any, degree: int) -> None:
    width = GatedWidth(entry.global_shape[-1])
    width.degree = degree
    entry.global_shape = (*entry.global_shape[:-1], width)


def _degree_of(entry: Any) -> int:
    """Return the tensor-parallel degree of a marked entry, and 0 for anything else."""
    shape = getattr(entry, "global_shape", None)
    return shape[-1].degree if shape and isinstance(shape[-1], GatedWidth) else 0


def _in_halves(entry: Any) -> Any:
    """Return a copy of an entry that describes the same memory as `[..., 2, hidden]`."""
    halves = copy.copy(entry)
    halves.local_shape = (*entry.local_shape[:-1], 2, entry.local_shape[-1] // 2)
    halves.global_shape = (*entry.global_shape[:-1], 2, entry.global_shape[-1] // 2)
    halves.global_offset = (*entry.global_offset[:-1], 0, entry.global_offset[-1] // 2)
    return halves


def _describe_for_saving(stock: Callable[..., Any], val: Any) -> Any:
    # With one rank, the columns are already in the order that any reader expects. Paddle cuts a flat slice
    # of three axes wrongly, so sharded optimizers' slices keep two, and the metadata tells their degree.
    if _degree_of(val) > 1 and not val.is_flattened:
        val = _in_halves(val)
        val.local_tensor = val.local_tensor.detach().reshape(val.local_shape)
    return stock(val)


def _has_own_shards(
    stock: Callable[..., bool], state_dict: dict[str, Any], metadata_manager: Any, **named: Any
) -> bool:
    """Whether each rank's own file holds exactly the shards that it needs, so that none has to move."""
    stored = metadata_manager.get_metadata_list()[0].state_dict_metadata
    described = dict(state_dict)
    for key, entry in state_dict.items():
        if _degree_of(entry) and key in stored and _stored_order(key, entry, stored[key]).halves:
            described[key] = _in_halves(entry)
    return stock(state_dict=described, metadata_manager=metadata_manager, **named)


def _load_own_shards(stock: Callable[..., None], state_dict: dict[str, Any], **named: Any) -> None:
    """Load into copies, since Paddle would give each tensor its stored shape."""
    gated = {key: entry.local_tensor for key, entry in state_dict.items() if _degree_of(entry) > 1}
    copies = {key: paddle.empty_like(tensor) for key, tensor in gated.items()}
    stock(state_dict=state_dict | copies, **named)
    for key, tensor in gated.items():
        _join_columns_into(tensor, [copies[key]])


def _load_and_reshard(
    stock: Callable[..., None], state_dict: dict[Any, Any], path: str, unique_id: int | None, **named: Any
) -> None:
    """Load each SwiGLU entry in runs of columns, and join those in this rank's order.

    Paddle takes several pieces of one tensor under keys of (name, offset), as its `aoa_config` gives them.
    """
    load = functools.partial(stock, path=path, unique_id=unique_id, **named)
    if any(isinstance(key, tuple) for key in state_dict):
        return load(state_dict=state_dict)
    entries = _sharded_entries(state_dict)
    orders = _orders_to_convert(entries, path, unique_id)
    if not orders:
        return load(state_dict=state_dict)
    runs = {key: list(_column_runs(entries[key], order)) for key, order in orders.items()}
    pieces = {
        (key, tuple(piece.global_offset)): piece
        for key, entry in entries.items()
        for piece in runs.get(key, [entry])
    }
    load(state_dict=pieces)
    for key, loaded in runs.items():
        _join_columns_into(entries[key].local_tensor, [piece.local_tensor for piece in loaded])


def _load_with_aoa_config(
    stock: Callable[..., None], load_dict: dict[str, Any], path: str, unique_id: int | None, **named: Any
) -> None:
    for key in _orders_to_convert(load_dict, path, unique_id, plain_files_too=False):
        raise ValueError(
            f"{path} holds the gate and up columns of {key} in another order, which aoa_config "
            "would scramble. Load the MLP's entries in a call of their own, without aoa_config."
        )
    stock(load_dict=load_dict, path=path, unique_id=unique_id, **named)


def _set_merged(stock: Callable[..., Any], self: Any, state_dict: Any, **named: Any) -> Any:
    """Accept `[..., 2, hidden]` from `load_merged_state_dict`. Paddle would skip such a parameter."""
    in_halves = [key for key, value in state_dict.items() if list(getattr(value, "shape", ()))[-2:-1] == [2]]
    if in_halves:
        own = self.state_dict()
        degrees = _degrees_of_parameters()
        state_dict = copy.copy(state_dict)
        for key in in_halves:
            *rows, _, hidden = state_dict[key].shape
            if degrees.get(id(own.get(key))) == 1 and own[key].shape == [*rows, 2 * hidden]:
                state_dict[key] = state_dict[key].reshape([*rows, 2 * hidden])
    return stock(self, state_dict, **named)


def _gather_whole(stock: Callable[..., Any], self: Any, aoa_config: Any, kwargs: Any) -> Iterator[Any]:
    """Make `Layer.full` give all gate columns and then all up columns, unless `aoa_config` orders them."""
    entries = {} if aoa_config else self.sharded_state_dict()
    for key, tensor in stock(self, aoa_config, **kwargs):
        if (degree := _degree_of(entries.get(key))) > 1:
            by_rank = tensor.reshape([math.prod(tensor.shape[:-1]), degree, 2, -1])
            tensor = by_rank.transpose([0, 2, 1, 3]).reshape(tensor.shape)
        yield key, tensor


def _degrees_of_parameters() -> dict[int, int]:
    """Return the tensor-parallel degree of each SwiGLU parameter, by its id."""
    return {
        id(parameter): getattr(mlp.fc1, "world_size", 1)
        for mlp in list(_swiglu_mlps)
        for name, parameter in mlp.fc1.named_parameters()
        if name in _COLUMN_PARAMETERS
    }


def _sharded_entries(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return each tensor as a sharded entry, marked if it is a SwiGLU parameter."""
    utilities = sys.modules[f"{_PACKAGE}.utils"]
    sharded_weight = sys.modules[f"{_PACKAGE}.sharded_weight"].ShardedWeight
    flat_state_dict, _ = utilities.flatten_state_dict(state_dict)
    degrees = _degrees_of_parameters()
    entries = {}
    for key, value in flat_state_dict.items():
        if not isinstance(value, Tensor):
            entries[key] = value
            continue
        if degrees.get(id(value), 1) > 1:
            raise ValueError(
                f"{key} is one rank's shard, and state_dict() does not say which. "
                "Load into sharded_state_dict() instead."
            )
        tensor, shard = utilities.extract_tensor_metadata(value)
        if tensor is not None:
            entries[key] = sharded_weight(
                key, tensor, shard.local_shape, shard.global_shape, shard.global_offset
            )
            if id(value) in degrees:
                _mark(entries[key], 1)
    return entries


def _orders_to_convert(
    entries: dict[str, Any], path: str, unique_id: int | None, plain_files_too: bool = True
) -> dict[str, _ColumnOrder]:
    """Return the stored order of each SwiGLU entry that needs its columns in another order."""
    gated = {key: entry for key, entry in entries.items() if _degree_of(entry)}
    if not gated:
        return {}
    if unique_id is None:
        unique_id = sys.modules[f"{_PACKAGE}.utils"].get_max_id(path)
    metadata = Path(path, f"{unique_id}.metadata")
    if metadata.is_file():
        stored = paddle.load(str(metadata)).state_dict_metadata
        orders = {
            key: _stored_order(key, entry, stored[key]) for key, entry in gated.items() if key in stored
        }
    else:  # plain safetensors files, which hold whole tensors
        orders = dict.fromkeys(gated if plain_files_too else (), _ColumnOrder(1))
    return {key: order for key, order in orders.items() if order != _ColumnOrder(_degree_of(gated[key]))}


def _stored_order(key: str, entry: Any, shards: list[Any]) -> _ColumnOrder:
    """Flat slices, stock layers and earlier releases store shards with no axis for gate and up."""
    stored, wanted = tuple(shards[0].global_shape), tuple(entry.global_shape)
    if stored == wanted:
        return _ColumnOrder(stored[-1] // shards[0].local_shape[-1])
    if stored == _in_halves(entry).global_shape:
        return _ColumnOrder(1, halves=True)
    raise ValueError(
        f"{key} has the shape {list(wanted)} over all ranks, and the checkpoint's has {list(stored)}. "
        "Build the MLP with the sizes that it was saved with."
    )


def _column_runs(entry: Any, stored: _ColumnOrder) -> Iterator[Any]:
    """Yield an empty entry to load into, for each run of columns that is contiguous in the checkpoint too."""
    hidden = entry.global_shape[-1] // 2
    own_width = hidden // _degree_of(entry)
    stored_width = hidden // stored.degree
    column = entry.global_offset[-1]
    end = column + entry.local_shape[-1]
    while column < end:
        rank, column_in_shard = divmod(column, 2 * own_width)
        half, own_index = divmod(column_in_shard, own_width)  # half 0 is the gate
        stored_rank, stored_index = divmod(rank * own_width + own_index, stored_width)
        length = min(end - column, own_width - own_index, stored_width - stored_index)
        if stored.halves:
            piece = _in_halves(entry)
            shape = [1, length]
            offset = [half, stored_index]
        else:
            piece = copy.copy(entry)
            shape = [length]
            offset = [(2 * stored_rank + half) * stored_width + stored_index]
        piece.local_shape = (*entry.local_shape[:-1], *shape)
        piece.global_offset = (*entry.global_offset[:-1], *offset)
        piece.local_tensor = paddle.empty(piece.local_shape, entry.local_tensor.dtype)
        yield piece
        column += length


def _join_columns_into(tensor: Tensor, runs: list[Tensor]) -> None:
    rows = math.prod(tensor.shape[:-1])
    joined = paddle.concat([run.reshape([rows, -1]) for run in runs], axis=1)
    paddle.assign(joined.reshape(tensor.shape).to(tensor.place), tensor)


# The public functions look these up as they run, so it does not matter how a script imported those.
# Each wrapper gets the stock function, and then all arguments by name.
_WRAPPERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("save_state_dict", "extract_tensor_metadata"): _describe_for_saving,
    ("load_state_dict", "check_resumable_locally"): _has_own_shards,
    ("load_state_dict", "local_load_state_dict"): _load_own_shards,
    ("load_state_dict", "load_state_dict_impl"): _load_and_reshard,
    ("load_state_dict", "_handle_aoa"): _load_with_aoa_config,
    ("Layer", "full"): _gather_whole,
    ("Layer", "set_state_dict"): _set_merged,
    ("Layer", "set_dict"): _set_merged,
    ("Layer", "load_dict"): _set_merged,
}


@functools.cache
def _wrap_paddle() -> str:
    """Return the function that Paddle lacks, if any. That is an error only once a checkpoint needs it."""
    owners = {owner: sys.modules.get(f"{_PACKAGE}.{owner}") for owner, _ in _WRAPPERS} | {"Layer": Layer}
    for (owner, name), wrapper in _WRAPPERS.items():
        needed = inspect.signature(wrapper).parameters.keys() - {"stock", "named"}
        function = getattr(owners[owner], name, None)
        if function is None or not needed <= inspect.signature(function).parameters.keys():
            return f"{owner}.{name}({', '.join(sorted(needed))})"
    for (owner, name), wrapper in _WRAPPERS.items():
        wrap(owners[owner], name, functools.partial(_call_by_name, wrapper))
    return ""


def _call_by_name(wrapper: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        arguments = arguments_by_name(stock, args, kwargs)
    except TypeError:  # Paddle still takes some older names, and has its own errors for the rest.
        return stock(*args, **kwargs)
    return wrapper(stock, **arguments)


@functools.cache
def fix_flat_slice_loading() -> None:
    """Let Paddle load the flat slices that sharding's `split_param` cuts from stacked experts."""
    wrap(sys.modules[paddle.distributed.load_state_dict.__module__], "minimal_nd_slice", _contiguous_box)


def _contiguous_box(stock: Callable[..., Any], shape: Sequence[int], *flat_range: int) -> tuple[Any, ...]:
    """The loader needs the box around a flat slice to be contiguous. With three axes, Paddle's is not."""
    box, *corners = stock(shape, *flat_range)
    for axis, (start, stop) in enumerate(box):
        if stop - start > 1:
            whole_axes = [(0, size) for size in shape[axis + 1 :]]
            box = [*box[: axis + 1], *whole_axes]
            break
    return box, *corners
