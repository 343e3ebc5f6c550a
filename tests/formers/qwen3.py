"""PaddleFleet is not on PyPI. Without it, Qwen3 runs as PaddleFormers' older class, of Paddle's linears."""

import importlib
import sys
from types import ModuleType


def run_without_paddlefleet():
    provider = ModuleType("paddleformers.transformers.gpt_provider")
    provider.GPTModelProvider = object
    sys.modules[provider.__name__] = provider
    modeling = importlib.import_module("paddleformers.transformers.qwen3.modeling")
    modeling.Qwen3ForCausalLM = modeling.Qwen3ForCausalLMDeprecated
