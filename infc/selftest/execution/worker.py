"""The process of one case. It reads its order from standard input, and ends when that is closed."""

import json
import os
import signal
import sys
import threading
import traceback
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from infc.errors import InfcError, StuckError
from infc.selftest.tasks import SelftestTask, Skipped, TaskContext


def perform(task: SelftestTask, place: TaskContext, output: Path) -> None:
    """Each line of `output` is written at once: a check or a figure, and at last how the case ended."""
    with output.open("w", buffering=1) as file:

        def write(kind: str, content: object) -> None:
            file.write(json.dumps([kind, content]) + "\n")

        module, _, function = task.function.rpartition(".")
        try:
            for row in getattr(import_module(module), function)(place, **task.arguments):
                write(type(row).__name__, asdict(row))
        except Skipped as reason:
            write("skipped", str(reason))
        except InfcError as error:
            write("failed", str(error))
            if isinstance(error, StuckError):
                raise
        except Exception:
            write("failed", traceback.format_exc(limit=-6))
        else:
            write("passed", "")


def _end_with_the_runner() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    task, place, output = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_the_runner, daemon=True).start()
    try:
        perform(SelftestTask(**task), TaskContext(**place), Path(output))
    except StuckError:
        os._exit(2)


if __name__ == "__main__":
    main()
