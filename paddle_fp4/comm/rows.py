"""Moves the rows of a matrix, plain or packed, as one message."""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle

from paddle_fp4.comm.wire import Wait, Wire
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.tensor import Matrix, QuantizedTensor
from paddle_fp4.ops import ops_for


def ops_of(x: Matrix) -> Ops:
    return x.ops if isinstance(x, QuantizedTensor) else ops_for(x)


def slice_rows(x: Matrix, start: int, stop: int) -> Matrix:
    if isinstance(x, QuantizedTensor):
        return x.with_row_buffers({name: buffer[start:stop] for name, buffer in x.row_buffers().items()})
    return x[start:stop]


def concat_rows(pieces: Sequence[Matrix]) -> Matrix:
    if not isinstance(pieces[0], QuantizedTensor):
        return paddle.concat(list(pieces))
    names = pieces[0].row_buffers()
    return pieces[0].with_row_buffers(
        {name: paddle.concat([p.buffers[name] for p in pieces]) for name in names}
    )


def _as_bytes(buffer: paddle.Tensor) -> paddle.Tensor:
    flat = buffer.contiguous().reshape([-1])
    # Paddle's `view` of a slice as another dtype starts at the wrong address, so it is given a copy.
    return flat if flat.dtype == paddle.uint8 else flat.clone().view("uint8")


def gather_rows(wire: Wire, x: Matrix, call: str | None) -> Wait[Matrix]:
    """Start one collective that gives every rank's rows, in rank order."""
    if not isinstance(x, QuantizedTensor):
        return wire.all_gather(x, call)
    # A buffer with no bytes (no rows, or no outlier slots) has nothing to send.
    buffers = dict(sorted(x.row_buffers().items()))
    sent = {name: buffer for name, buffer in buffers.items() if 0 not in buffer.shape}
    pieces = [_as_bytes(buffer) for buffer in sent.values()]
    message = paddle.concat(pieces) if len(pieces) > 1 else pieces[0] if pieces else buffers["codes"]
    wait = wire.all_gather(message, call)

    def unpack() -> Matrix:
        messages, whole, start = wait(), {}, 0
        for name, buffer in buffers.items():
            shape = [wire.size * buffer.shape[0], *buffer.shape[1:]]
            if name not in sent:
                whole[name] = buffer.reshape(shape)
                continue
            size = math.prod(buffer.shape) * buffer.element_size()
            starts = range(start, messages.shape[0], message.shape[0])
            joined = paddle.concat([messages[s : s + size] for s in starts]) if len(sent) > 1 else messages
            whole[name] = joined.view(buffer.dtype).reshape(shape)
            start += size
        return x.with_row_buffers(whole)

    return unpack
