"""Which training libraries this environment has, whether they import, and which one loads a model."""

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


def require(library: Library, needed_by: str) -> None:
    """Raise unless the library is installed. PaddleNLP and PaddleFormers can't be installed together."""
    other = PADDLEFORMERS if library is PADDLENLP else PADDLENLP
    if is_installed(other) and not is_installed(library):
        raise ConfigError(
            f"{needed_by} needs {library.title}, which can't share an environment with {other.title}. "
            f'In another one, run: pip install ".[{library.extra}]"'
        )
    ranks.require(library.package, library.extra)


def loader_of(model: str, base: str | None) -> Library:
    """The library that can load a model. If either can, as for a Hugging Face model, the installed one."""
    path = Path(model, "config.json")
    if base is not None and not path.is_file():
        path = Path(base, "config.json")
    config = files.read_stored(path)
    library = library_of(config)
    if not saver_of(config) and not is_installed(library) and is_installed(PADDLEFORMERS):
        library = PADDLEFORMERS
    require(library, f"the model in {model}")
    return library


def locate_model(name: str, base: str | None, takes_experts: bool = True) -> dict[str, Any]:
    """What a task needs to load a model: its folder, an adapter's base model, and its library."""
    model = hub.find_model(name)
    base = hub.find_base(Path(model), base)
    model_type = str(files.read_stored(Path(base or model, "config.json")).get("model_type"))
    if (
        not takes_experts
        and model_type in PADDLEFORMERS.families
        and PADDLEFORMERS.families[model_type].experts_key
    ):
        raise ConfigError(f"this command does not take a mixture of experts, and {name} is a {model_type}.")
    return {"model": model, "base": base, "library": loader_of(model, base).package}


def import_problems() -> list[str]:
    """A message for each library that is installed but does not import, as with mismatched dependencies."""
    problems = []
    for library in filter(is_installed, LIBRARIES):
        command = [sys.executable, "-c", f"from {library.package}.trainer import Trainer"]
        attempt = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if attempt.returncode:
            cause = attempt.stderr.strip().rpartition("\n")[2] or f"exit status {attempt.returncode}"
            hint = f' In the checkout, run: pip install ".[{library.extra}]"' if library.extra else ""
            problems.append(f"{library.title} is installed, but does not import ({cause}).{hint}")
    return problems
