"""Lets a layer act before its state dict is built. Paddle's own hooks run only afterwards."""

from __future__ import annotations

from typing import Any

from paddle.nn import Layer

from paddle_fp4.paddle_api import expect_attributes

expect_attributes(Layer, "_state_dict_impl")


class SettlingLayer(Layer):
    def settle(self) -> None:
        """Runs before this layer's state dict is built, also as a part of its parent's."""

    def _state_dict_impl(self, *args: Any, **named: Any) -> Any:
        self.settle()
        return super()._state_dict_impl(*args, **named)
