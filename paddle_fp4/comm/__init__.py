"""Matmuls fused with the collectives of tensor and sequence parallelism."""

from paddle_fp4.comm.backends import connect, describe, gather_last_axis, resolve_backend, resolve_wire
from paddle_fp4.comm.dispatch import all_to_all
from paddle_fp4.comm.functions import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from paddle_fp4.core.agreement import CommError

__all__ = [
    "CommError",
    "all_gather_matmul",
    "all_to_all",
    "connect",
    "describe",
    "gather_last_axis",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "resolve_backend",
    "resolve_wire",
]
