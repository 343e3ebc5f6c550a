"""Keeps a SwiGLU `fc1` right when a sharded checkpoint is loaded under another tensor-parallel degree.

Each rank's shard is its gate and then its up projection, so the order of the saved columns depends on the
degree that saved them. Only the checkpoint's metadata tells that degree, and Paddle tells a layer nothing of
a load. So the weight's entry notes it as the loader reads the entry, and the columns are put in order at the
layer's next use.
"""

from __future__ import annotations

import logging

import numpy as np

from paddle_fp4 import comm
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.paddle_api.amp import exact_ops


def reorder(layer: QuantizedLinear, saved: int) -> None:
    """Take columns in the order of `saved` ranks. On several ranks this is a collective."""
    site = layer.site
    if saved == site.ranks:
        return
    gate_then_up = np.arange(layer.weight.shape[1] * site.ranks).reshape(saved, 2, -1).swapaxes(0, 1)
    own = gate_then_up.reshape(2, site.ranks, -1)[:, 0 if site.group is None else site.group.rank].ravel()
    with exact_ops():
        for parameter in layer.parameters():
            whole = parameter if site.group is None else comm.gather_last_axis(parameter, site.group)
            parameter.set_value(whole.numpy()[..., own])
    logging.getLogger("paddle_fp4").warning(
        "paddle_fp4: a SwiGLU MLP saved under %d tensor-parallel ranks was reordered for %d. "
        "Optimizer state for its fc1 is not reordered: start that afresh.",
        saved,
        site.ranks,
    )
