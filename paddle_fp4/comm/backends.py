"""Chooses a group's backend, and has its ranks agree on it."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import paddle
from paddle.distributed.communication.group import Group

from paddle_fp4.comm import mc2, peer
from paddle_fp4.comm.async_group import AsyncGroup
from paddle_fp4.comm.collective import Collective, report_fallback
from paddle_fp4.comm.gloo_group import GlooGroup
from paddle_fp4.comm.pipelined import Pipelined
from paddle_fp4.config import parsers
from paddle_fp4.config.errors import ConfigError, check_choice
from paddle_fp4.config.options import BACKENDS, DEFAULT_TIMEOUT
from paddle_fp4.core.agreement import CallContext, Description, check_same
from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.settings import Settings
from paddle_fp4.ops import ops_on
from paddle_fp4.paddle_api.amp import exact_ops


def resolve_backend(backend: str | None, settings: Settings) -> str:
    """Check a backend's name. None stands for FLAGS_FP4_COMM, or else "auto"."""
    if backend is None:
        return settings.backend or "auto"
    check_choice("backend", backend, BACKENDS)
    return backend


def resolve_wire(wire: int | str | None, settings: Settings) -> int | str:
    """Return 8, 16 or "auto". None stands for FLAGS_FP4_WIRE."""
    return (settings.wire or "auto") if wire is None else parsers.wire("wire", wire)


def resolve_group(group: Any) -> Any:
    """Return the Paddle group that `group` stands for, or None where this rank is alone."""
    if group is None:
        if paddle.distributed.get_world_size() == 1:
            return None
        if not paddle.distributed.is_initialized():
            raise RuntimeError(
                "There is no default group yet. Call paddle.distributed.init_parallel_env() first."
            )
        group = paddle.distributed.get_group(0)
    if not isinstance(group, Group):
        raise TypeError(
            f"group={group!r} is not a group. It may be None, or the result of paddle.distributed.new_group."
        )
    # Paddle gives the only rank of a group the rank -1, as it does to those outside.
    if paddle.distributed.get_rank() not in group.ranks:
        raise ValueError(
            f"This process is rank {paddle.distributed.get_rank()}, which is not in group={group.ranks}. "
            "Only a group's own ranks may call with it."
        )
    return group if len(group.ranks) > 1 else None


def connect(
    group: Any,
    backend: str,
    signature: str,
    *,
    wire: int | str = "auto",
    is_quantized: bool = False,
    prefer_mc2: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Comm:
    """Return the communicator of a group of two or more ranks.

    The first call with each backend, wire and signature (a recipe's repr) is a collective, in which the ranks
    check that they agree on all three. `is_quantized` says whether that recipe quantizes anything.
    """
    async_group = _async_group(group)
    async_group.timeout = timeout
    comm = _open(async_group, backend, wire, is_quantized, backend == "auto" and prefer_mc2, signature)
    comm.context.timeout = timeout
    return comm


@cache
def async_group_of(group: Any) -> AsyncGroup:
    return GlooGroup(group) if group.backend == "GLOO" else AsyncGroup(group)


@cache
def _async_group(group: Any) -> AsyncGroup:
    paddle_group = resolve_group(group)
    if paddle_group is None:
        raise ValueError("A group of one rank has no communicator.")
    return async_group_of(paddle_group)


@cache
def _open(
    group: AsyncGroup, backend: str, wire: int | str, is_quantized: bool, prefer_mc2: bool, signature: str
) -> Comm:
    agreed = f"backend {backend}{' with FLAGS_NPU_MC2' if prefer_mc2 else ''}; wire {wire}; {signature}"
    first_call = f"the first call under {agreed}"
    if peer_group := peer.group_in_use(group):
        # A rank for which this is no first call waits there, and not in Paddle's group.
        peer_group.check_same(first_call, group.timeout)
    else:
        check_same(group.exchange(first_call))

    def context(gains_from_8_bits: bool) -> CallContext:
        bits = int(wire) if wire != "auto" else 8 if gains_from_8_bits and is_quantized else 16
        context = CallContext(group.size, agreed, bits)
        context.timeout = group.timeout
        return context

    why_not_mc2 = None
    if backend == "mc2" or prefer_mc2:
        fused = mc2.open_group(group, context(gains_from_8_bits=False), required=backend == "mc2")
        if not isinstance(fused, str):
            return fused
        if backend == "mc2":
            raise ConfigError(f"backend='mc2' can't run here: {fused}. Use backend='auto'.")
        why_not_mc2 = fused
    on_cpu = group.device == "cpu"
    if backend == "peer" or (backend == "auto" and on_cpu):
        with exact_ops():
            opened = peer.open_group(group)
        if not isinstance(opened, str):
            if why_not_mc2:
                report_fallback("mc2", why_not_mc2, instead="peer")
            # CPU ranks read each other's memory in place, so fewer bytes gain them next to nothing.
            return peer.Peer(group, context(gains_from_8_bits=not on_cpu), opened)
        report_fallback("peer", opened)
    if why_not_mc2:
        report_fallback("mc2", why_not_mc2)
    # The portable ops take longer to encode than a link takes to send. One such rank decides for all.
    is_native = not group.first_reason(None if ops_on(group.device).native else "portable")
    if backend == "pipelined":
        return Pipelined(group, context(gains_from_8_bits=is_native), is_native)
    return Collective(group, context(gains_from_8_bits=is_native))


def describe(group: Any = None) -> list[tuple[str, str | None]]:
    """Return each backend with the reason why it can't run, or None.

    This starts no collective, so it can't tell that the ranks of a group are on several hosts.
    """
    group = None if group is None else resolve_group(group)
    device = "cpu" if group and group.backend == "GLOO" else paddle.get_device()
    return [
        ("collective", None),
        ("pipelined", None),
        ("peer", peer.why_unavailable(device, group.nranks if group else 1)),
        ("mc2", mc2.why_unavailable()),
    ]


def gather_last_axis(x: paddle.Tensor, group: Any) -> paddle.Tensor:
    """Join the ranks' tensors along the last axis. No gradient flows through it."""
    group = resolve_group(group)
    if group is None:
        return x
    async_group = async_group_of(group)
    context = CallContext(group.nranks, "along the last axis")
    context.timeout = async_group.timeout  # that of the layer whose output this is
    bf16_bytes_per_row = 2 * math.prod(x.shape) * (group.nranks - 1)
    call = Description(
        f"a gather of {x.dtype}", [1, *x.shape], context, bf16_bytes_per_row=bf16_bytes_per_row
    )
    with exact_ops():
        stacked = async_group.all_gather(x.unsqueeze(0), call)()
        return paddle.concat(stacked.unbind(0), axis=-1)
