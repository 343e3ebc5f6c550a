"""Keeps a SwiGLU `fc1` right when a sharded checkpoint is loaded under another tensor-parallel degree.

Each rank's shard is its gate and then its up projection, so the saved whole depends on the degree that saved
it. That degree is saved beside it. Paddle tells a layer nothing of a load, so the columns are put in order at
the next use.
"""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import paddle

from paddle_fp4 import comm
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.ops.amp import exact_ops

KEY = "gate_degree"


class GateLayout:
    def __init__(self, layer: QuantizedLinear) -> None:
        self.layer = layer
        self.degree = paddle.to_tensor([layer.site.ranks], "int64", paddle.CPUPlace())

    def sharded_entry(self, prefix: str) -> dict[str, Any]:
        from paddle.distributed.flex_checkpoint.dcp.sharded_weight import build_sharded_state_dict

        return build_sharded_state_dict({KEY: self.degree}, prefix=prefix)

    def settle(self) -> None:
        """After a load from another degree this is a collective."""
        site, saved = self.layer.site, int(self.degree.item())
        if saved == site.ranks:
            return
        if self.layer.packed_weight is not None:
            raise ValueError(
                f"This frozen MLP was saved under {saved} tensor-parallel ranks. Load it under as many."
            )
        width = self.layer.weight.shape[1] * site.ranks
        gate_then_up = np.arange(width).reshape(saved, 2, -1).swapaxes(0, 1)
        own = gate_then_up.reshape(2, site.ranks, -1)[:, 0 if site.group is None else site.group.rank]
        with exact_ops():
            for parameter in self.layer.parameters():
                whole = parameter if site.group is None else comm.gather_last_axis(parameter, site.group)
                parameter.set_value(whole.numpy()[..., own.ravel()])
        self.degree.set_value(np.array([site.ranks]))
        logging.getLogger("paddle_fp4").warning(
            "paddle_fp4: a SwiGLU MLP saved under %d tensor-parallel ranks was reordered for %d. "
            "Optimizer state for its fc1 is not reordered: start that afresh.",
            saved,
            site.ranks,
        )
