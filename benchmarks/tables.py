"""Markdown tables that print each row as it comes, so that a run that is cut short keeps its figures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def print_header(title: str, header: Sequence[str]) -> None:
    print(f"\n## {title}\n")
    print_row(header)
    print_row(["---"] * len(header))


def print_row(row: Iterable[object]) -> None:
    cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
    print(f"| {' | '.join(cells)} |", flush=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    print_header(title, header)
    for row in rows:
        print_row(row)
