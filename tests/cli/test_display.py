"""Progress, in a log and on a terminal."""

import os
import pty
import sys

from tqdm import tqdm

from paddle_fp4.cli.display import Progress


def report_progress():
    with Progress() as progress:
        progress.update("loading", 0, 0)
        for step in range(1, 101):
            progress.update("step", step, 100, f"loss {step}")


def test_a_log_gets_a_plain_line_for_each_tenth(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "10")
    monkeypatch.setenv("LINES", "10")
    report_progress()
    log = capsys.readouterr().err
    loading, *steps = log.split("\n")[:-1]
    assert loading == "loading ..." and "\r" not in log and "\x1b" not in log
    assert [line.split()[1] for line in steps] == [f"{step}/100" for step in (1, *range(10, 101, 10))]
    assert "loss 100" in steps[-1]


def test_a_terminal_gets_one_line_that_is_redrawn_and_cleared(monkeypatch):
    screen, device = pty.openpty()
    with open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        with Progress() as progress:
            progress.update("step", 1, 2, "loss 3")
            progress.update("step", 2, 2, "loss 2")
    shown = ""
    with open(screen, "rb", buffering=0):
        while not shown.endswith(" \r"):
            shown += os.read(screen, 4096).decode()
    assert "\rstep 1/2" in shown and "\rstep 2/2" in shown and "loss 2" in shown and "\n" not in shown


def test_a_warning_in_a_log_has_a_line_of_its_own(capsys):
    with Progress() as progress:
        progress.update("loading", 0, 0)
        for warning in ("first", "second"):
            with tqdm.external_write_mode():
                print(warning, file=sys.stderr)
    assert capsys.readouterr().err == "loading ...\nfirst\nsecond\n"
