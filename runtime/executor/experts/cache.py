"""The expert cache of one card: its slots, the thread that replaces them, and what it remembers across restarts."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from infc.runtime.devices.base import Device
from infc.runtime.executor.experts.layout import ExpertLayout
from infc.runtime.executor.experts.mover import ExpertMover, wait_for
from infc.runtime.executor.experts.policy import ExpertPolicy

_SAVE_EVERY_SECONDS = 300


class ExpertCache:
    """A step reads the tables of the moment at which it was queued, so both devices agree on who computes what.

    An expert enters the tables after its copy has ended. A slot is written only after an event that follows the last
    step whose tables named it.
    """

    def __init__(
        self, card: Device, layout: ExpertLayout, mover: ExpertMover, slots: int, reserved: int, file: Path
    ) -> None:
        """The last `reserved` slots are never its own."""
        self._layout, self._mover, self._file, self._reserved = layout, mover, file, reserved
        self.policy = ExpertPolicy(layout.exists, slots, self._remembered())
        self.policy.lend(reserved)
        self._released = card.event()
        self._state, self._moving = threading.Lock(), threading.Lock()
        """The first guards the policy and the tables, and the second the mover."""
        self._seen: list[tuple[np.ndarray, int]] = []
        self._changed, self._is_closed, self._is_busy = threading.Condition(), False, False
        self._fault: Exception | None = None
        self._thread = threading.Thread(target=self._serve, name="infc-expert-cache", daemon=True)
        self._update_tables()

    def start(self) -> None:
        """Fills the slots, and from then on replaces experts in the background."""
        self.replace(in_parallel=True)
        self._thread.start()

    def _remembered(self) -> np.ndarray | None:
        with suppress(OSError, ValueError):
            uses = np.fromfile(self._file, np.float32)
            if len(uses) == self._layout.exists.size and ((uses >= 0) & (uses <= 2)).all():
                return uses
        return None

    def _remember(self) -> None:
        """With no folder to write to, the next start just learns again."""
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=self._file.parent, delete=False) as new:
                new.write(self.policy.lasting.tobytes())
            Path(new.name).replace(self._file)

    def _update_tables(self) -> None:
        slot_of = self.policy.slot_of
        self._tables = self._layout.card_table(slot_of), self._layout.host_table(slot_of)

    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The card's and the CPU's, for the step that is queued next. They are never changed."""
        if self._fault:
            raise self._fault
        with self._state:
            self._released.record()
            self.policy.release()
            return self._tables

    @contextmanager
    def lending(self, count: int) -> Iterator[None]:
        """Gives up the mover and the last slots for one step. They are filled again after a step that needs none."""
        with self._moving:
            self._lend(count)
            yield

    def take_back(self) -> None:
        self._lend(self._reserved)

    def _lend(self, count: int) -> None:
        if count != self.policy.lent:
            with self._state:
                self.policy.lend(count)
                self._update_tables()

    def observe(self, chosen: np.ndarray, rows: int) -> None:
        """Takes the numbers of the experts that a finished step chose, one for each choice."""
        with self._changed:
            self._seen = [*self._seen[-63:], (chosen, rows)]
            self._changed.notify_all()

    def _serve(self) -> None:
        saved = time.monotonic()
        while seen := self._next_steps():
            try:
                for chosen, rows in seen:
                    self.policy.observe(np.bincount(chosen, minlength=self._layout.exists.size), rows)
                self.replace()
            except Exception as fault:
                self._fault = fault
            if time.monotonic() > saved + _SAVE_EVERY_SECONDS:
                self._remember()
                saved = time.monotonic()

    def _next_steps(self) -> list[tuple[np.ndarray, int]]:
        with self._changed:
            self._is_busy = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._seen or self._is_closed)
            seen, self._seen, self._is_busy = self._seen, [], bool(self._seen)
            return seen

    def replace(self, in_parallel: bool = False) -> None:
        with self._moving:
            with self._state:
                moves = self.policy.choose()
            for end in self._mover.copy(moves, self._released, in_parallel):
                wait_for(end)
            if moves:
                with self._state:
                    self.policy.enter(moves)
                    self._update_tables()

    def settle(self) -> None:
        """Waits until the replacements that follow from the steps so far have ended."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._seen or self._is_busy))

    def reload(self) -> None:
        """Reads every expert again, since a file changed while some may have been copied. No step may be in flight."""
        with self._moving, self._state:
            self.policy.clear()
            self._update_tables()
        self.tables()
        self.replace(in_parallel=True)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join()
            self._remember()
        self._mover.close()
