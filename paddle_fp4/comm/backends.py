"""Chooses a group's backend, and has its ranks agree on it."""

from __future__ import annotations

from functools import cache
from typing import Any

import paddle
from paddle.distributed.communication.group import Group

from paddle_fp4.comm import mc2, peer
from paddle_fp4.comm.async_group import AsyncGroup, async_group_of
from paddle_fp4.comm.collective import Collective, report_fallback
from paddle_fp4.comm.pipelined import Pipelined
from paddle_fp4.config.errors import check_choice
from paddle_fp4.config.options import BACKENDS
from paddle_fp4.core.agreement import Description, Terms, check_same
from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.settings import Settings
from paddle_fp4.paddle_api.amp import exact_ops


def resolve_backend(backend: str | None, settings: Settings | None = None) -> str:
    """Check a backend's name. None stands for FLAGS_FP4_COMM, or else "auto"."""
    # Read in any case, so that a bad value is refused before any collective starts.
    chosen = (settings or Settings.from_env()).backend
    if backend is None:
        return chosen or "auto"
    check_choice("backend", backend, BACKENDS)
    return backend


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
    group: Any, backend: str, signature: str, prefer_mc2: bool | None = None, timeout: float | None = None
) -> Comm:
    """Return the communicator of a group of two or more ranks.

    The first call with each backend and signature (a recipe's repr) is a collective, in which the ranks
    check that they agree on both.
    """
    prefer_mc2 = Settings.from_env().prefer_mc2 if prefer_mc2 is None else prefer_mc2
    return _connect(group, backend, backend == "auto" and prefer_mc2, signature, timeout)


@cache
def _connect(group: Any, backend: str, prefer_mc2: bool, signature: str, timeout: float | None) -> Comm:
    paddle_group = resolve_group(group)
    if paddle_group is None:
        raise ValueError("A group of one rank has no communicator.")
    group = async_group_of(paddle_group)
    group.timeout = timeout
    comm = _open(group, backend, prefer_mc2, signature)
    comm.terms.timeout = timeout
    return comm


def _open(group: AsyncGroup, backend: str, prefer_mc2: bool, signature: str) -> Comm:
    terms = f"backend {backend}{' with FLAGS_NPU_MC2' if prefer_mc2 else ''}; {signature}"
    check_same(group.exchange(f"the first call under {terms}"))
    if backend == "pipelined":
        return Pipelined(group, terms)
    if backend == "peer":
        with exact_ops():
            opened = peer.open_group(group)
        if not isinstance(opened, str):
            return peer.Peer(opened, terms)
        report_fallback("peer", opened)
    if backend == "mc2" or prefer_mc2:
        fused = mc2.open_group(group, terms, required=backend == "mc2")
        if not isinstance(fused, str):
            return fused
        if backend == "mc2":
            raise ValueError(f"backend='mc2' can't run here: {fused}. Use backend='auto'.")
        report_fallback("mc2", fused)
    return Collective(group, terms)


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
    call = Description(f"a gather of {x.dtype}", list(x.shape), Terms("along the last axis"))
    with exact_ops():
        stacked = async_group_of(group).all_gather(x.unsqueeze(0), call)()
        return paddle.concat(stacked.unbind(0), axis=-1)
