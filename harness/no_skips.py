"""A pytest plugin for CI, `-p harness.no_skips`: only a lack of hardware may skip a test."""

from __future__ import annotations

from collections.abc import Generator
from typing import TypeVar

import pytest

_HARDWARE = ("needs a GPU", "of GPU memory", "this CPU has no")

Report = TypeVar("Report", pytest.TestReport, pytest.CollectReport)


def _fail_if_skipped(report: Report) -> Report:
    if report.skipped and isinstance(report.longrepr, tuple):  # An expected failure has no tuple.
        reason = report.longrepr[2]
        if not any(words in reason for words in _HARDWARE):
            report.outcome, report.longrepr = "failed", f"CI must install what this test needs. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    return _fail_if_skipped((yield))
