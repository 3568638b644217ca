"""What the scripts share: their options, their work folder, and Markdown tables that are printed a row at a time."""

import logging
import statistics
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from infc.host.processor import usable_cores

threads_option = click.option("--threads", default=usable_cores(), show_default=True)
keep_option = click.option(
    "--keep", type=click.Path(path_type=Path), help="A folder that keeps the models' files for the next run."
)


def names_argument(choices: Collection[str]) -> Callable[..., Callable[..., None]]:
    """The parts or rows to run. With none named, all of them run."""
    kind = click.Choice(list(choices))
    return click.argument("names", nargs=-1, type=kind, callback=lambda _, __, given: given or tuple(choices))


@contextmanager
def work_folder(keep: Path | None = None, parent: str | None = None) -> Iterator[Path]:
    """The folder of `--keep`, or else a temporary one. infc's notices are left out of the tables."""
    logging.getLogger("infc").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        (folder := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        yield folder


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_heading(columns: str) -> None:
    """`columns` has their titles, with bars between them."""
    print(f"| {columns} |\n" + "|---" * (1 + columns.count("|")) + "|")


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median and the range of some measurements."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
