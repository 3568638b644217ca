"""How long work reports its progress. Warnings go to the `infc` logger."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of a task, the work done and the work in all."""


def silent(task: str, done: int, total: int) -> None:
    """Report nothing."""
