"""Says what to install when Paddle is missing or too old."""

from __future__ import annotations

import importlib
import importlib.util

_ADVICE = (
    "Run `pip install paddlepaddle` for the CPU. For a GPU or an NPU, install a 3.x build from Paddle's own "
    "package index: PyPI's paddlepaddle-gpu stops at 2.6."
)


def require_paddle(user: str) -> None:
    if importlib.util.find_spec("paddle") is None:
        raise ImportError(f"{user} needs PaddlePaddle, which is not installed. {_ADVICE}")
    version = importlib.import_module("paddle").__version__
    # A development build calls itself 0.0.0.
    if version.split(".")[0] in ("1", "2"):
        raise ImportError(f"{user} needs PaddlePaddle 3, and {version} is installed. {_ADVICE}")
