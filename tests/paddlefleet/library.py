"""Imports the stand-in under PaddleFleet's own name, which is how `convert` knows its classes."""

import importlib
import sys
from pathlib import Path
from unittest import mock

FOLDER = Path(__file__).with_name("stand_in")

with mock.patch.object(sys, "path", [str(FOLDER), *sys.path]):
    importlib.import_module("paddlefleet")

from paddlefleet.tensor_parallel import layers  # noqa: E402
from paddlefleet.tensor_parallel.random import RecomputeWithoutOutput  # noqa: E402
from paddlefleet.transformer.mlp import MLP  # noqa: E402
from paddlefleet.transformer.moe.moe_expert import GroupedMLPExpert  # noqa: E402
from paddlefleet.transformer.transformer_config import TransformerConfig  # noqa: E402

__all__ = ["MLP", "GroupedMLPExpert", "RecomputeWithoutOutput", "TransformerConfig", "layers"]
