"""Finds the tensor-parallel degree of a sharded checkpoint, which only the locals of Paddle's loader tell."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight

from paddle_fp4.paddle_api import expect

_MODULE, _LOADER = "paddle.distributed.flex_checkpoint.dcp.load_state_dict", "load_state_dict_impl"


def _check_loader() -> None:
    """Under another name no degree would be noted, and gate and up would load scrambled."""
    code = getattr(getattr(importlib.import_module(_MODULE), _LOADER, None), "__code__", None)
    for local in ("metadata", "flat_state_dict"):
        expect(code and local in code.co_varnames + code.co_cellvars, f"{_LOADER} has the local {local}")


class NotingEntry(ShardedWeight):
    """Sets `mlp._loaded_degree` when Paddle's loader is about to fill it."""

    def __init__(self, entry: ShardedWeight, mlp: Any) -> None:
        _check_loader()
        self.__dict__.update(vars(entry), mlp=mlp)

    @property
    def local_tensor(self) -> Any:
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_name != _LOADER:
            frame = frame.f_back
        if frame is not None and (metadata := frame.f_locals.get("metadata")) is not None:
            for key, entry in frame.f_locals["flat_state_dict"].items():
                if entry is self and key in metadata.state_dict_metadata:
                    shards = metadata.state_dict_metadata[key]
                    self.mlp._loaded_degree = self.global_shape[1] // shards[0].local_shape[1]
        return self.__dict__["local_tensor"]

    @local_tensor.setter
    def local_tensor(self, tensor: Any) -> None:
        self.__dict__["local_tensor"] = tensor
