"""Which of the training libraries this environment has, and whether they work."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any

from paddle_fp4.cli import ranks
from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import LIBRARIES, PADDLEFORMERS, PADDLENLP, library_of, saver_of
from paddle_fp4.config.libraries.rows import Library
from paddle_fp4.integrations import hub


def is_installed(library: Library) -> bool:
    return importlib.util.find_spec(library.package) is not None


def require(library: Library, needer: str) -> None:
    """Installing one of PaddleNLP and PaddleFormers would break the other."""
    other = PADDLEFORMERS if library is PADDLENLP else PADDLENLP
    if is_installed(other) and not is_installed(library):
        raise ConfigError(
            f"{needer} needs {library.title}, which can't share an environment with {other.title}. "
            f'In another one, run: pip install ".[{library.extra}]"'
        )
    ranks.require(library.package, library.extra)


def loader_of(model: str, base: str | None) -> Library:
    """The library that can load a model. For a Hugging Face model that either can, the installed one."""
    own = Path(model, "config.json")
    config = files.read_stored(own if own.is_file() or base is None else Path(base, own.name))
    library = library_of(config)
    if not saver_of(config) and not is_installed(library) and is_installed(PADDLEFORMERS):
        library = PADDLEFORMERS
    require(library, f"the model in {model}")
    return library


def locate_model(name: str, base: str | None, takes_experts: bool = True) -> dict[str, Any]:
    """What a task needs to load a model: its folder, its base's if it is an adapter, and its library."""
    model = hub.find_model(name)
    base = hub.find_base(Path(model), base)
    kind = str(files.read_stored(Path(base or model, "config.json")).get("model_type"))
    if not takes_experts and kind in PADDLEFORMERS.families and PADDLEFORMERS.families[kind].experts_key:
        raise ConfigError(f"this command does not take a mixture of experts, and {name} is a {kind}.")
    return {"model": model, "base": base, "library": loader_of(model, base).package}


def import_problems() -> list[str]:
    """A line for each library that is installed and does not import, as when pip has mismatched its parts."""
    problems = []
    for library in filter(is_installed, LIBRARIES):
        command = [sys.executable, "-c", f"from {library.package}.trainer import Trainer"]
        attempt = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if attempt.returncode:
            cause = attempt.stderr.strip().rpartition("\n")[2] or f"exit status {attempt.returncode}"
            way_out = f' In the checkout, run: pip install ".[{library.extra}]"' if library.extra else ""
            problems.append(f"{library.title} is installed, but does not import ({cause}).{way_out}")
    return problems
