"""Tells the user, once for each reason, that a backend gave way to standard collectives."""

from __future__ import annotations

import logging
from functools import cache


@cache
def report_fallback(backend: str, reason: str) -> None:
    logging.getLogger("paddle_fp4.comm").warning(
        "paddle_fp4: using standard collectives instead of %s: %s.", backend, reason
    )
