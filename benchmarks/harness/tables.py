"""Prints Markdown tables a row at a time, so that a long run shows its figures as they come."""

import statistics
from collections.abc import Sequence


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_heading(columns: str) -> None:
    """`columns` has their titles, with bars between them."""
    print(f"| {columns} |\n" + "|---" * (1 + columns.count("|")) + "|")


def print_spread(title: str, values: Sequence[float], form: str, goal: str = "") -> None:
    """A row with the median and the range of some measurements."""
    least, median, most = map(form.format, (min(values), statistics.median(values), max(values)))
    print_row(title, median, f"{least} to {most}", goal)
