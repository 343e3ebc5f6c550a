"""Clocks for work that a GPU runs behind the host's back. `benchmarks.timing` reads them."""

from __future__ import annotations

import torch

from benchmarks.timing import Call, median_ms, wall_clock

ROUNDS = 21
FIRST_HEAD_START, LONGEST_HEAD_START = 2_000_000, 2_000_000_000  # in GPU cycles


class EventClock:
    """Reads the GPU's time alone, from CUDA events. The GPU waits until the host has queued all the work."""

    def __init__(self, cache_flusher: torch.Tensor | None) -> None:
        self._cache_flusher = cache_flusher
        self._head_start = FIRST_HEAD_START

    def __call__(self, call: Call) -> float:
        while self._head_start <= LONGEST_HEAD_START:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(self._head_start)
            if self._cache_flusher is not None:
                self._cache_flusher.zero_()
            start.record()
            call()
            end.record()
            host_was_late = start.query()
            end.synchronize()
            if not host_was_late:
                return start.elapsed_time(end)
            self._head_start *= 2
        raise RuntimeError("The work waits for the GPU, so its GPU time can't be taken.")


def device_ms(call: Call, device: str, cache_flusher: torch.Tensor | None = None) -> float:
    """Return the median GPU time. Zeroing `cache_flusher` empties the L2 cache before each call."""
    call()  # It may compile, which would lengthen the head start for good.
    if device == "cpu":
        return wall_clock(call)
    return median_ms({"call": call}, ROUNDS, EventClock(cache_flusher))["call"]


def back_to_back_ms(call: Call, device: str, count: int, rounds: int = 1) -> float:
    """Return the time of one call among `count` in a row, the host's included."""

    def calls() -> None:
        for _ in range(count):
            call()
        if device == "cuda":
            torch.cuda.synchronize()

    return median_ms({"calls": calls}, rounds)["calls"] / count
