"""The process of one case. It reads its task from standard input, and ends when that is closed."""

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
from infc.selftest.tasks import CaseSkipped, SelftestTask, TaskContext


def run_task(task: SelftestTask, ctx: TaskContext, output: Path) -> None:
    """Runs a case. It writes each check or figure to `output` at once as a line of JSON, and at last how it ended."""
    with output.open("w", buffering=1) as file:

        def write(kind: str, content: object) -> None:
            file.write(json.dumps([kind, content]) + "\n")

        module, _, function = task.function.rpartition(".")
        try:
            for row in getattr(import_module(module), function)(ctx, **task.arguments):
                write(type(row).__name__, asdict(row))
        except CaseSkipped as reason:
            write("skipped", str(reason))
        except InfcError as error:
            write("failed", str(error))
            if isinstance(error, StuckError):
                raise
        except Exception:
            write("failed", traceback.format_exc(limit=-6))
        else:
            write("passed", "")


def _exit_with_runner() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    task, ctx, output = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_runner, daemon=True).start()
    try:
        run_task(SelftestTask(**task), TaskContext(**ctx), Path(output))
    except StuckError:
        os._exit(2)


if __name__ == "__main__":
    main()
