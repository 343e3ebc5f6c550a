"""The benchmarks' timer, and the clocks that it can read. A clock runs a call and returns its ms."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Call = Callable[[], object]
Work = TypeVar("Work")


def wall_clock(call: Call) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def cpu_clock(call: Call) -> float:
    start = time.process_time()
    call()
    return 1e3 * (time.process_time() - start)


def median_ms(
    contenders: Mapping[str, Work],
    rounds: int,
    clock: Callable[[Work], float] = wall_clock,
    seconds: float = 0,
) -> dict[str, float]:
    """Return each contender's median time over at least `rounds` rounds and `seconds`, after a warm-up round.

    They take turns, and another goes first in each round, so that a slow spell of the machine hits all alike.
    """
    for work in contenders.values():
        clock(work)
    order = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    rounds_done, total_ms = 0, 0.0
    while rounds_done < rounds or total_ms < 1e3 * seconds:
        for name in order:
            ms = clock(contenders[name])
            times[name].append(ms)
            total_ms += ms
        order.append(order.pop(0))
        rounds_done += 1
    return {name: statistics.median(own) for name, own in times.items()}
