"""Keeps a SwiGLU's gate and up columns apart in Paddle's distributed checkpoints.

A rank's shard is its gate and then its up projection, so shards side by side are in an order that depends on
their number. A shard is therefore stored as `[..., 2, hidden]`, which means the same under any degree.
Paddle's optimizers want each entry in its parameter's shape, and Paddle has no hook for another, so the
functions that save and load the entries are wrapped.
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

from paddle_fp4.paddle_api import expect, expect_attributes

_PACKAGE = "paddle.distributed.flex_checkpoint.dcp"
_COLUMN_PARAMETERS = ("weight", "bias", "lora_B")

# A plain state dict holds bare parameters, which are known by their owner.
_owners: weakref.WeakSet[Any] = weakref.WeakSet()


class GatedWidth(int):
    """The last size in a gated entry's global shape. Every optimizer copies that shape to its own entries."""

    ranks: int

    def __deepcopy__(self, memo: Any) -> GatedWidth:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # A checkpoint must open without this package.


class _Order(NamedTuple):
    """How a checkpoint holds a gated tensor."""

    ranks: int  # whose gates and ups lie side by side
    halves: bool = False  # gate and up have an axis of their own


def register_swiglu(mlp: Any) -> None:
    """Have every load put the columns of `mlp.fc1` in order."""
    _owners.add(mlp)
    _wrap_paddle()


def mark_swiglu_entries(entries: dict[str, Any], prefix: str) -> None:
    """Mark a gated linear's entries in a sharded state dict."""
    missing = _wrap_paddle()
    expect(not missing, f"its distributed checkpoints use {missing}")
    for name in _COLUMN_PARAMETERS:
        if entry := entries.get(prefix + name):
            _mark(entry, entry.global_shape[-1] // entry.local_shape[-1])


def _mark(entry: Any, ranks: int) -> None:
    width = GatedWidth(entry.global_shape[-1])
    width.ranks = ranks
    entry.global_shape = (*entry.global_shape[:-1], width)


def _ranks_of(entry: Any) -> int:
    """Return the degree of a marked entry, and 0 for anything else."""
    shape = getattr(entry, "global_shape", None)
    return shape[-1].ranks if shape and isinstance(shape[-1], GatedWidth) else 0


def _in_halves(entry: Any) -> Any:
    """Describe a whole shard's memory as `[..., 2, hidden]`."""
    halves = copy.copy(entry)
    halves.local_shape = (*entry.local_shape[:-1], 2, entry.local_shape[-1] // 2)
    halves.global_shape = (*entry.global_shape[:-1], 2, entry.global_shape[-1] // 2)
    halves.global_offset = (*entry.global_offset[:-1], 0, entry.global_offset[-1] // 2)
    return halves


def _describe_for_saving(describe: Callable[..., Any], val: Any) -> Any:
    # One rank's columns are in the order that any reader expects. Paddle cuts a flat slice of three axes
    # wrongly, so sharded optimizers' slices stay side by side, and the index tells how many there are.
    if _ranks_of(val) > 1 and not val.is_flattened:
        val = _in_halves(val)
        val.local_tensor = val.local_tensor.detach().reshape(val.local_shape)
    return describe(val)


def _has_own_shards(
    check: Callable[..., bool], state_dict: dict[str, Any], metadata_manager: Any, **named: Any
) -> bool:
    """Paddle asks whether each rank's own file holds just the shards that it needs."""
    stored, described = metadata_manager.get_metadata_list()[0].state_dict_metadata, dict(state_dict)
    for key, entry in state_dict.items():
        if _ranks_of(entry) and key in stored and _order(key, entry, stored[key]).halves:
            described[key] = _in_halves(entry)
    return check(state_dict=described, metadata_manager=metadata_manager, **named)


def _load_own_shards(load: Callable[..., None], state_dict: dict[str, Any], **named: Any) -> None:
    """That load would give each tensor the stored shape, so it fills copies."""
    gated = {key: entry.local_tensor for key, entry in state_dict.items() if _ranks_of(entry) > 1}
    copies = {key: paddle.empty_like(tensor) for key, tensor in gated.items()}
    load(state_dict=state_dict | copies, **named)
    for key, tensor in gated.items():
        _fill(tensor, [copies[key]])


def _load_and_reshard(load: Callable[..., None], state_dict: dict[Any, Any], **named: Any) -> None:
    """Paddle takes several pieces of a tensor under (name, offset), as its own `aoa_config` gives them."""
    if any(isinstance(key, tuple) for key in state_dict):
        return load(state_dict=state_dict, **named)
    entries = _entries(state_dict)
    orders = _other_orders(entries, named["path"], named["unique_id"])
    if not orders:
        return load(state_dict=state_dict, **named)
    pieces = {key: list(_pieces(entries[key], order)) for key, order in orders.items()}
    wanted = {
        (key, tuple(piece.global_offset)): piece
        for key, entry in entries.items()
        for piece in pieces.get(key, [entry])
    }
    load(state_dict=wanted, **named)
    for key, loaded in pieces.items():
        _fill(entries[key].local_tensor, [piece.local_tensor for piece in loaded])


def _load_under_rules(load: Callable[..., None], load_dict: dict[str, Any], **named: Any) -> None:
    for key in _other_orders(load_dict, named["path"], named["unique_id"], unindexed_too=False):
        raise ValueError(
            f"{named['path']} holds the gate and up columns of {key} in another order, which aoa_config "
            "would scramble. Load the MLP's entries in a call of their own, without aoa_config."
        )
    load(load_dict=load_dict, **named)


def _set_merged(set_state_dict: Callable[..., Any], self: Any, state_dict: Any, **named: Any) -> Any:
    """`load_merged_state_dict` gives the stored shapes, for which Paddle would skip the parameter."""
    in_halves = [key for key, value in state_dict.items() if list(getattr(value, "shape", ()))[-2:-1] == [2]]
    if in_halves:
        own, degrees, state_dict = self.state_dict(), _degrees_of_parameters(), copy.copy(state_dict)
        for key in in_halves:
            *rows, _, hidden = state_dict[key].shape
            if degrees.get(id(own.get(key))) == 1 and own[key].shape == [*rows, 2 * hidden]:
                state_dict[key] = state_dict[key].reshape([*rows, 2 * hidden])
    return set_state_dict(self, state_dict, **named)


def _gather_whole(full: Callable[..., Any], self: Any, aoa_config: Any, kwargs: Any) -> Iterator[Any]:
    """`Layer.full` puts the shards side by side. A caller who gives rules orders the columns by those."""
    entries = {} if aoa_config else self.sharded_state_dict()
    for key, tensor in full(self, aoa_config, **kwargs):
        if (ranks := _ranks_of(entries.get(key))) > 1:
            by_rank = tensor.reshape([math.prod(tensor.shape[:-1]), ranks, 2, -1])
            tensor = by_rank.transpose([0, 2, 1, 3]).reshape(tensor.shape)
        yield key, tensor


def _degrees_of_parameters() -> dict[int, int]:
    """By the id of each gated parameter."""
    return {
        id(parameter): getattr(mlp.fc1, "world_size", 1)
        for mlp in list(_owners)
        for name, parameter in mlp.fc1.named_parameters()
        if name in _COLUMN_PARAMETERS
    }


def _entries(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return each tensor as a sharded entry, marked if it is a gated parameter."""
    utilities, shards = sys.modules[f"{_PACKAGE}.utils"], sys.modules[f"{_PACKAGE}.sharded_weight"]
    degrees = _degrees_of_parameters()
    entries = {}
    for key, value in utilities.flatten_state_dict(state_dict)[0].items():
        if not isinstance(value, Tensor):
            entries[key] = value
            continue
        if degrees.get(id(value), 1) > 1:
            raise ValueError(
                f"{key} is one rank's shard, and state_dict() does not say which. "
                "Load into sharded_state_dict() instead."
            )
        tensor, place = utilities.extract_tensor_metadata(value)
        if tensor is not None:
            shapes = place.local_shape, place.global_shape, place.global_offset
            entries[key] = shards.ShardedWeight(key, tensor, *shapes)
            if id(value) in degrees:
                _mark(entries[key], 1)
    return entries


def _other_orders(
    entries: dict[str, Any], path: str, unique_id: int | None, unindexed_too: bool = True
) -> dict[str, _Order]:
    """Return the stored order of each gated entry whose own order is another."""
    gated = {key: entry for key, entry in entries.items() if _ranks_of(entry)}
    if not gated:
        return {}
    if unique_id is None:
        unique_id = sys.modules[f"{_PACKAGE}.utils"].get_max_id(path)
    index = Path(path, f"{unique_id}.metadata")
    if index.is_file():
        stored = paddle.load(str(index)).state_dict_metadata
        orders = {key: _order(key, entry, stored[key]) for key, entry in gated.items() if key in stored}
    else:  # plain safetensors files, which hold whole tensors
        orders = dict.fromkeys(gated if unindexed_too else (), _Order(1))
    return {key: order for key, order in orders.items() if order != _Order(_ranks_of(gated[key]))}


def _order(key: str, entry: Any, shards: list[Any]) -> _Order:
    """Shards with no axis for gate and up are flat slices, or from earlier releases or stock layers."""
    stored, wanted = tuple(shards[0].global_shape), tuple(entry.global_shape)
    if stored == wanted:
        return _Order(stored[-1] // shards[0].local_shape[-1])
    if stored == _in_halves(entry).global_shape:
        return _Order(1, halves=True)
    raise ValueError(
        f"{key} has the shape {list(wanted)} over all ranks, and the checkpoint's has {list(stored)}. "
        "Build the MLP with the sizes that it was saved with."
    )


def _pieces(entry: Any, stored: _Order) -> Iterator[Any]:
    """Yield an empty entry for each run of this one's columns that lie together in the checkpoint too."""
    hidden = entry.global_shape[-1] // 2
    own_share, stored_share = hidden // _ranks_of(entry), hidden // stored.ranks
    column, end = entry.global_offset[-1], entry.global_offset[-1] + entry.local_shape[-1]
    while column < end:
        rank, half, own_index = column // (2 * own_share), column // own_share % 2, column % own_share
        stored_rank, stored_index = divmod(rank * own_share + own_index, stored_share)
        length = min(end - column, own_share - own_index, stored_share - stored_index)
        if stored.halves:
            piece, shape, offset = _in_halves(entry), [1, length], [half, stored_index]
        else:
            piece, shape = copy.copy(entry), [length]
            offset = [(2 * stored_rank + half) * stored_share + stored_index]
        piece.local_shape = (*entry.local_shape[:-1], *shape)
        piece.global_offset = (*entry.global_offset[:-1], *offset)
        piece.local_tensor = paddle.empty(piece.local_shape, entry.local_tensor.dtype)
        yield piece
        column += length


def _fill(tensor: Tensor, runs: list[Tensor]) -> None:
    rows = math.prod(tensor.shape[:-1])
    joined = paddle.concat([run.reshape([rows, -1]) for run in runs], axis=1)
    paddle.assign(joined.reshape(tensor.shape).to(tensor.place), tensor)


# The public functions look these up as they run, so it does not matter how a script imported those.
_WRAPPED: dict[tuple[str, str], tuple[Callable[..., Any], set[str]]] = {
    ("save_state_dict", "extract_tensor_metadata"): (_describe_for_saving, {"val"}),
    ("load_state_dict", "check_resumable_locally"): (_has_own_shards, {"state_dict", "metadata_manager"}),
    ("load_state_dict", "local_load_state_dict"): (_load_own_shards, {"state_dict"}),
    ("load_state_dict", "load_state_dict_impl"): (_load_and_reshard, {"state_dict", "path", "unique_id"}),
    ("load_state_dict", "_handle_aoa"): (_load_under_rules, {"load_dict", "path", "unique_id"}),
    ("Layer", "full"): (_gather_whole, {"aoa_config", "kwargs"}),
    ("Layer", "set_state_dict"): (_set_merged, {"state_dict"}),
    ("Layer", "set_dict"): (_set_merged, {"state_dict"}),
    ("Layer", "load_dict"): (_set_merged, {"state_dict"}),
}


@functools.cache
def _wrap_paddle() -> str:
    """Return what Paddle lacks, if anything. Training needs none of it, so that is no error yet."""
    owners = {owner: sys.modules.get(f"{_PACKAGE}.{owner}") for owner, _ in _WRAPPED} | {"Layer": Layer}
    for (owner, name), (_, arguments) in _WRAPPED.items():
        function = getattr(owners[owner], name, None)
        if function is None or not arguments <= inspect.signature(function).parameters.keys():
            return f"{owner}.{name}({', '.join(sorted(arguments))})"
    for (owner, name), (around, _) in _WRAPPED.items():
        setattr(owners[owner], name, _called_by_name(getattr(owners[owner], name), around))
    return ""


def _called_by_name(stock: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def wrapped(*args: Any, **named: Any) -> Any:
        try:
            call = signature.bind(*args, **named)
        except TypeError:  # Paddle still takes some older names, and words its own errors.
            return stock(*args, **named)
        call.apply_defaults()
        return around(stock, **call.arguments)

    return wrapped


@functools.cache
def fix_flat_slice_loading() -> None:
    """The loader takes the box round a flat slice for one run of memory. With three axes its box is not."""
    loader: Any = sys.modules[paddle.distributed.load_state_dict.__module__]
    expect_attributes(loader, "minimal_nd_slice")
    stock = loader.minimal_nd_slice

    @functools.wraps(stock)
    def minimal_nd_slice(shape: Sequence[int], *flat_range: int) -> tuple[Any, ...]:
        box, *corners = stock(shape, *flat_range)
        for axis, (start, stop) in enumerate(box):
            if stop - start > 1:
                box = [*box[: axis + 1], *((0, size) for size in shape[axis + 1 :])]
                break
        return box, *corners

    loader.minimal_nd_slice = minimal_nd_slice
