"""Runs cases in processes of their own, so that a fault or a hang of the card ends only one."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from pydantic import TypeAdapter

from infc.selftest.checks.kernels import SANITIZER_PREFIX, SANITIZER_UNSUPPORTED, sanitizer_command
from infc.selftest.results import SelftestResult, Status, redacted
from infc.selftest.tasks import CaseSkipped, CheckSummary, SelftestTask, SpeedFigure, TaskContext
from infc.selftest.worker import run_task
from infc.version import PACKAGE_FOLDER

_HOME = str(PACKAGE_FOLDER.parent)
_SANITIZER_SHARE = 0.25
"""The share of a time budget that the sanitizer may take, when other cases come after it."""
_OFF_CARD_SLOWDOWN = 20
_LOG_CHARACTERS = 3000
_CHECK = TypeAdapter(CheckSummary)


@dataclass(frozen=True)
class RunLimits:
    """The processes, card memory and time that a run may use."""

    jobs: int
    """Processes at once. With 0, cases run in this process, with no time limit."""
    card_gb: float = math.inf
    budget: float = math.inf
    """Seconds for them all."""
    case_seconds: float | None = None
    """In place of each case's own limit."""


@dataclass
class _RunningTask:
    task: SelftestTask
    folder: Path
    began: float
    limit: float
    process: subprocess.Popen[bytes] | None = None

    def kill(self) -> None:
        """Kills the process and its children. A driver may never let go of one, so the wait has an end."""
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            with suppress(OSError):
                assert self.process.stdin
                self.process.stdin.close()


@dataclass(frozen=True)
class TaskRunner:
    """Runs cases within some limits, and calls `finished` with each result."""

    ctx: TaskContext
    artifacts: Mapping[str, Path]
    limits: RunLimits
    key: str
    finished: Callable[[SelftestResult], None]
    wheels: Path | None = None
    """A folder on the Python path, which would hide from PyTorch the packages that it came with."""

    def run(self, tasks: Sequence[SelftestTask]) -> None:
        """Runs the cases in order, except that a small one may pass one that waits for memory."""
        waiting, budget = [task for task in tasks if self._can_run(task)], self.limits.budget
        end, running = time.monotonic() + budget, list[_RunningTask]()
        ends: dict[str, float] = {}
        with tempfile.TemporaryDirectory(prefix="infc-selftest-") as scratch:
            try:
                while waiting or running:
                    now = time.monotonic()
                    waiting = [task for task in waiting if now < ends.get(task.phase, end)]
                    running = [each for each in running if not self._has_ended(each, ends[each.task.phase])]
                    if not (task := self._next(waiting, [each.task for each in running])):
                        time.sleep(0.02)
                        continue
                    is_capped = task.phase == "sanitizer" and waiting[-1].phase != task.phase
                    share = _SANITIZER_SHARE if is_capped else 1
                    ends.setdefault(task.phase, min(end, now + share * budget))
                    waiting.remove(task)
                    running.append(self._start(task, Path(tempfile.mkdtemp(dir=scratch))))
            finally:
                for each in running:
                    each.kill()

    def _can_run(self, task: SelftestTask) -> bool:
        try:
            if lacking := [name for name in task.packages if not find_spec(name)]:
                raise CaseSkipped(f"It needs {' and '.join(lacking)}.")
            if task.card_gb > self.limits.card_gb:
                raise CaseSkipped(
                    f"It needs {task.card_gb:g} GB, and the card has {self.limits.card_gb:.1f} GB free."
                )
            self._wrapper(task)
        except CaseSkipped as reason:
            self.finished(SelftestResult(name=task.name, key=self.key, status="skipped", message=str(reason)))
            return False
        return True

    def _wrapper(self, task: SelftestTask) -> list[str]:
        return sanitizer_command(task.sanitizer) if task.sanitizer and self.ctx.is_real else []

    def _next(self, waiting: Sequence[SelftestTask], running: Sequence[SelftestTask]) -> SelftestTask | None:
        if not running:
            return waiting[0] if waiting else None
        if len(running) >= self.limits.jobs or running[0].runs_alone:
            return None
        room = self.limits.card_gb - sum(task.card_gb for task in running)
        fitting = (task for task in waiting if task.phase == waiting[0].phase and task.card_gb <= room)
        return next((task for task in fitting if not task.runs_alone), None)

    def _start(self, task: SelftestTask, folder: Path) -> _RunningTask:
        ctx = replace(self.ctx, artifact=str(self.artifacts[task.model]) if task.model else "")
        limit = self.limits.case_seconds or task.seconds * (1 if ctx.is_real else _OFF_CARD_SLOWDOWN)
        running, wrapper = _RunningTask(task, folder, time.monotonic(), limit), self._wrapper(task)
        with (folder / "log").open("w") as log:
            if not (self.limits.jobs or wrapper):
                with redirect_stderr(log):
                    run_task(task, ctx, folder / "output")
                return running
            running.process = process = subprocess.Popen(
                [*wrapper, sys.executable, "-P", "-m", "infc.selftest.worker"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment(task),
                start_new_session=True,
            )
        assert process.stdin
        with suppress(BrokenPipeError):
            order = json.dumps([asdict(task), asdict(ctx), str(folder / "output")])
            process.stdin.write(order.encode() + b"\n")
            process.stdin.flush()
        return running

    def _environment(self, task: SelftestTask) -> dict[str, str]:
        hidden = {"", str(self.wheels)} if "torch" in task.packages else {""}
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        path = [_HOME, *(each for each in inherited if each not in hidden)]
        one_thread = {} if task.runs_alone else {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        return {**os.environ, **one_thread, "PYTHONPATH": os.pathsep.join(path), "PYTHONFAULTHANDLER": "1"}

    def _has_ended(self, running: _RunningTask, end: float) -> bool:
        code, now = running.process.poll() if running.process else 0, time.monotonic()
        is_late = now > running.began + running.limit
        if code is None and not is_late and now < end:
            return False
        running.kill()
        self.finished(self._result(running, code, is_late, now - running.began))
        return True

    def _result(
        self, running: _RunningTask, code: int | None, is_late: bool, seconds: float
    ) -> SelftestResult:
        output, log = running.folder / "output", (running.folder / "log").read_text(errors="replace")
        # A kill may leave part of a last line.
        rows = [json.loads(line) for line in output.read_text().split("\n")[:-1]] if output.exists() else []
        checks = tuple(_CHECK.validate_python(content) for kind, content in rows if kind == "CheckSummary")
        status: Status
        status, message = next((row for row in rows if isinstance(row[1], str)), ("failed", ""))
        reported = (line for line in log.splitlines() if line.startswith(SANITIZER_PREFIX))
        findings = "\n".join(reported)[:_LOG_CHARACTERS]
        tail = "\n".join(line for line in log.splitlines()[-12:] if not line.startswith(SANITIZER_PREFIX))
        if code is None:
            status = "timed out" if is_late else "cut short"
            cause = f"It had not ended after {running.limit:g} s." if is_late else "The time budget ran out."
            message = "\n".join([cause, *tail.splitlines()[-1:], findings])
        elif SANITIZER_UNSUPPORTED in findings:
            status, message = "skipped", "compute-sanitizer does not support this device."
        elif code or (status == "failed" and not message):
            cause = message or findings or f"Its process ended with status {code}.\n{tail[-_LOG_CHARACTERS:]}"
            status, message = "failed", "\n".join([cause, findings * bool(message)])
        if status in ("passed", "skipped") and any(check.failures for check in checks):
            status = "failed"
        return SelftestResult(
            name=running.task.name,
            key=self.key,
            status=status,
            seconds=round(seconds, 1),
            message=redacted(message.strip(), [_HOME, *map(Path.absolute, self.artifacts.values())]),
            checks=checks,
            figures=tuple(SpeedFigure(**content) for kind, content in rows if kind == "SpeedFigure"),
        )
