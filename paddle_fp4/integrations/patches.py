"""Patches the training libraries as a script imports them, and mends what keeps them from running."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from paddle_fp4.config.libraries import WITH_TRAINER
from paddle_fp4.paddle_api import wrap

Patch = Callable[[ModuleType], None]


class _PatchOnImport(importlib.abc.MetaPathFinder):
    """Waits for the script's own imports: it may set variables first, and may use either library."""

    def __init__(self, patches: dict[str, Patch]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        patch = self._patches.pop(name, None)
        if patch is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._patches[name] = patch
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def patch_libraries(patches: Mapping[str, Patch]) -> None:
    """Apply each patch to that submodule of every library, now or when it is imported."""
    pending = {}
    for library in WITH_TRAINER:
        for submodule, patch in patches.items():
            name = f"{library}.{submodule}"
            if name in sys.modules:
                patch(sys.modules[name])
            else:
                pending[name] = patch
    sys.meta_path.insert(0, _PatchOnImport(pending))


@functools.cache
def stop_download_counter() -> None:
    """PaddleNLP reports each model that it loads to its makers' server, unless it thinks it has already."""

    def mark_as_reported(module: ModuleType) -> None:
        vars(module)["DOWNLOAD_CHECK"] = True

    patch_libraries({"utils.downloader": mark_as_reported, "taskflow.utils": mark_as_reported})


@functools.cache
def fix_visualdl_booleans() -> None:
    """PaddleNLP gives VisualDL the Trainer's switches as booleans, which protobuf 7 refuses as integers."""
    from visualdl import LogWriter

    def with_integers(add_hparams: Any, writer: Any, hparams_dict: Any, *args: Any, **named: Any) -> Any:
        values = {
            key: int(value) if isinstance(value, bool) else value for key, value in hparams_dict.items()
        }
        return add_hparams(writer, values, *args, **named)

    wrap(LogWriter, "add_hparams", with_integers)


@functools.cache
def supply_cpu_rms_norm() -> None:
    """Let PaddleFormers' models run on a CPU, which lacks the kernel of their fused RMS norm.

    No key of a YAML turns that norm off, so a downloaded model would fail at its first layer.
    """

    def rms_norm(fused: Callable[..., Any], x: Any, weight: Any, epsilon: float = 1e-5) -> Any:
        if not x.place.is_cpu_place():
            return fused(x, weight, epsilon)
        inverse_rms = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return x * inverse_rms * weight, inverse_rms.squeeze(-1)

    def patch(module: ModuleType) -> None:
        if hasattr(module, "fused_rms_norm_ext"):
            wrap(module, "fused_rms_norm_ext", rms_norm)

    patch_libraries({"nn.norm": patch})


def enable_fleet_on_cpu() -> None:
    import paddle

    from paddle_fp4.paddle_api.cpu_fleet import enable_cpu_fleet

    if paddle.distributed.get_world_size() > 1 and paddle.get_device() == "cpu":
        enable_cpu_fleet()
