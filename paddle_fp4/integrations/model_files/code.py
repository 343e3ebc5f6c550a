"""Finds the code that an `auto_map` names. It is parsed, and never run."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations.model_files import publishing

_MODULE = re.compile(r"\w[\w-]*([./]\w[\w-]*)*")


def modules_in(auto_map: object, config: object) -> list[str]:
    """The Python files in the model's folder that `auto_map` names. `config` names its file in errors."""
    modules = []
    for reference in _references(publishing.scrubbed({"auto_map": auto_map})["auto_map"]):
        if "--" in reference:  # The code is in another repository of the Hub.
            continue
        module = reference.rpartition(".")[0]
        if not _MODULE.fullmatch(module):
            raise ConfigError(
                f"the auto_map in {config} has {reference!r}. It must be module.Class, with the module in "
                "the model's folder."
            )
        modules.append(module.replace(".", "/") + ".py")
    return modules


def needed_by(folder: Path, module: str) -> tuple[list[str], set[str]]:
    """The module with the local modules that it imports, and their string literals, which may name files."""
    modules, strings = [module], set()
    for name in modules:  # Imported modules are appended as they are found.
        if not (folder / name).parent.resolve().is_relative_to(folder.resolve()):
            raise ConfigError(f"{folder / name} lies in a linked folder. Put a copy in the link's place.")
        for node in ast.walk(_parse(folder, name)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.add(node.value)
            for imported in _imported(node, PurePosixPath(name).parent):
                if imported not in modules and (folder / imported).is_file():
                    modules.append(imported)
    return modules, strings


def _references(value: object) -> Iterator[str]:
    """Every class name in an auto_map. A tokenizer's entry is a pair, of which one may be null."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


def _parse(folder: Path, name: str) -> ast.Module:
    source = publishing.read(folder, name)
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ConfigError(f"{folder / name}, which an auto_map needs, is broken Python: {error}") from None


def _imported(node: ast.AST, package: PurePosixPath) -> Iterator[str]:
    """The files that an import statement may mean."""
    if isinstance(node, ast.Import):
        paths = [alias.name.split(".") for alias in node.names]
    elif isinstance(node, ast.ImportFrom) and node.level <= len(package.parts) + 1:
        parents = package.parts[: len(package.parts) + 1 - node.level] if node.level else ()
        module = [*parents, *(node.module.split(".") if node.module else ())]
        paths = [[*module, alias.name] for alias in node.names]
    else:
        return
    for parts in paths:
        for depth in range(1, len(parts) + 1):
            yield "/".join(parts[:depth]) + ".py"
            yield "/".join(parts[:depth]) + "/__init__.py"
