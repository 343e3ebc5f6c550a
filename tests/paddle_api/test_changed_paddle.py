"""A Paddle that has renamed what the package wraps, or reads from its frames, gives an error at once."""

import importlib
import inspect
import sys
import types

import paddle
import pytest

import paddle_fp4 as fp4
from paddle_fp4.paddle_api import PaddleChangedError, checkpoints, recompute, wrap

RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"


@pytest.fixture
def renamed(monkeypatch):
    def rename(name, old, new):
        """Run the module's own source again, with a word replaced."""
        stock, module = importlib.import_module(name), types.ModuleType(name)
        module.__package__ = stock.__package__
        exec(inspect.getsource(stock).replace(old, new), vars(module))
        monkeypatch.setitem(sys.modules, name, module)
        return module

    recompute._checked_frames.cache_clear()
    yield rename
    recompute._checked_frames.cache_clear()


@pytest.mark.parametrize(
    ("old", "reentrant"),
    [("ctx", True), ("storage", False), ("unpack", False), ("_without_reentrant", False)],
)
def test_recompute(renamed, old, reentrant):
    layer, x = fp4.Linear(8, 8, recipe="fp8"), paddle.ones([2, 8]).requires_grad_()
    with pytest.raises(PaddleChangedError, match=old):
        renamed(RECOMPUTE, old, f"{old}2").recompute(layer, x, use_reentrant=reentrant)
    assert layer.fp4_state.input.amax_history == []


@pytest.mark.parametrize("name", ["local_load_state_dict", "load_state_dict_impl"])
@pytest.mark.parametrize("changed", [None, lambda entries, folder: None])
def test_the_sharded_loader(monkeypatch, name, changed):
    loader = importlib.import_module("paddle.distributed.flex_checkpoint.dcp.load_state_dict")
    monkeypatch.setattr(loader, name, changed)
    monkeypatch.setattr(checkpoints, "_wrap_paddle", checkpoints._wrap_paddle.__wrapped__)
    mlp = fp4.MLP(8, 8, activation="swiglu")
    with pytest.raises(PaddleChangedError, match=name):
        mlp.sharded_state_dict()


def test_a_function_that_is_gone_is_not_wrapped():
    with pytest.raises(PaddleChangedError, match="Layer has no_such_method"):
        wrap(paddle.nn.Layer, "no_such_method", lambda stock: stock())
