"""PaddleFleet is not on PyPI. Without it, the Qwen3s run as older classes, of Paddle's linears."""

import importlib
import sys
from types import ModuleType


def run_without_paddlefleet():
    provider = ModuleType("paddleformers.transformers.gpt_provider")
    provider.GPTModelProvider = object
    ops = ModuleType("paddlefleet_ops")
    ops.is_deep_ep_available = lambda: False
    sys.modules.update({module.__name__: module for module in (provider, ops)})
    for family, name in (("qwen3", "Qwen3ForCausalLM"), ("qwen3_moe", "Qwen3MoeForCausalLM")):
        modeling = importlib.import_module(f"paddleformers.transformers.{family}.modeling")
        setattr(modeling, name, getattr(modeling, f"{name}Deprecated"))
