"""A stack of experts of which each rank holds a share: its first values, its marks and its checkpoints."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle

from paddle_fp4.nn.function import Part
from paddle_fp4.nn.stacked import StackedLinears
from paddle_fp4.paddle_api.fleet import fleet_topology, private_generator
from paddle_fp4.paddle_api.layers import buffers_of
from paddle_fp4.paddle_api.spread import Spread, mark_spread, mark_spread_weight
from paddle_fp4.paddle_api.spread_wrappers import wrap_paddle_for_spread_experts

_HEADER = "packed_weight.weight.header"


def share_generator(group: Any) -> AbstractContextManager[Any]:
    """Give each share other random values. Fleet's own generator is the same on data-parallel ranks."""
    if group is None:
        return nullcontext()
    topology = fleet_topology()
    stage = 0 if topology is None else topology.get_stage_id()
    return private_generator(int(paddle.randint(1, 2**30, [1]).item()) + stage * group.nranks + group.rank)


class SpreadLinears(StackedLinears):
    """With a `spread`, its weight and its buffers have only this rank's experts."""

    spread: Spread | None = None
    _sharded_header: Any = None  # what a distributed checkpoint loads a frozen layer's header into

    # A new weight, a new buffer and a copy of either have no marks.
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight":
            self._mark()

    def hold(self, name: str, holder: paddle.nn.Layer | None) -> None:
        super().hold(name, holder)
        self._mark()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark()

    def _mark(self) -> None:
        if self.spread is None:
            return
        wrap_paddle_for_spread_experts()
        if self.weight is not None:
            mark_spread_weight(self.weight, self.spread)
        for buffer in buffers_of(self).values():
            mark_spread(buffer, self.spread)

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        """Each entry is this rank's part of a tensor whose first axis has all the experts."""
        entries = super().sharded_state_dict(structured_name_prefix)
        if self.spread is None:
            return entries
        for key, entry in entries.items():
            if key == structured_name_prefix + _HEADER:
                header = paddle.to_tensor(self._whole_header(), "int64", paddle.CPUPlace())
                # Assigning it as an attribute would make it a buffer.
                self.__dict__["_sharded_header"] = entry.local_tensor = header
            else:
                experts, *others = entry.local_shape
                entry.global_shape = (experts * self.spread.degree, *others)
                entry.global_offset = (experts * self.spread.share, *(0 for _ in others))
        return entries

    def _whole_header(self) -> list[int]:
        """A packed weight's header ends in its shape, and a checkpoint's must not depend on the degree."""
        assert self.spread is not None
        *kind, experts, rows, columns = buffers_of(self)[_HEADER].tolist()
        return [*kind, experts * self.spread.degree, rows, columns]

    def parts(self) -> list[Part]:
        if self._sharded_header is not None and self._sharded_header.tolist() != self._whole_header():
            raise ValueError(
                f"The loaded packed experts have the header {self._sharded_header.tolist()}, and this "
                f"layer's is {self._whole_header()}. Freeze the model with the recipe that it was saved "
                "under, then load it."
            )
        return super().parts()
