"""The memory through which the devices of one stage send each other rows, and the time limit on their waits."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import numpy as np

from infc.artifact.schema.program import MailboxSpec
from infc.artifact.step import TableHeader
from infc.errors import StuckError
from infc.formats.messages import Control
from infc.runtime.devices.base import BoundCall, Event
from infc.runtime.executor.rank import Rank
from infc.targets.traits import CPU_TRAITS

PATIENCE, TICK_SECONDS = 60, 1.0
"""A device waits for this many ticks. A thread of this process makes them, so a paused process fails nothing."""
_POLL_SECONDS = 1e-3


class Mailboxes:
    """A mailbox lies in its receiver's memory if the sender can write there, and otherwise in pinned host memory."""

    def __init__(
        self, ranks: Sequence[Rank], allocate_host: Callable[..., np.ndarray], max_rows: int
    ) -> None:
        self._ranks, self._allocate_host, self._max_rows = ranks, allocate_host, max_rows
        self._control = self._shared("control:", 16, ranks).view(np.int32)
        self._control[Control.PATIENCE] = PATIENCE
        self.through_host: set[tuple[int, int]] = set()
        """The pairs of a sender and a receiver whose messages go through host memory."""
        specs = {name: spec for rank in ranks for name, spec in rank.mailboxes.items()}
        for source, target in {(spec.source, spec.target) for spec in specs.values()}:
            if source != target and not self._can_write(source, target):
                self.through_host.add((source, target))
        for name, spec in specs.items():
            self._allocate("mailbox:" + name, spec)
        self._closed = threading.Event()
        self._clock = threading.Thread(target=self._tick, name="infc-clock", daemon=True)
        self._clock.start()

    def _allocate(self, argument: str, spec: MailboxSpec) -> None:
        source, target = self._ranks[spec.source], self._ranks[spec.target]
        rows = CPU_TRAITS.max_step_tokens if spec.for_experts else self._max_rows
        size = spec.size(rows)
        if (spec.source, spec.target) in self.through_host:
            self._shared(argument, size, (source, target))
        else:
            source.addresses[argument] = target.addresses[argument] = target.device.place(
                np.zeros(size, np.uint8)
            )

    def _shared(self, argument: str, size: int, ranks: Sequence[Rank]) -> np.ndarray:
        memory = self._allocate_host(size, True)
        memory.fill(0)
        for rank in ranks:
            rank.addresses[argument] = rank.device.map_host(memory)
        return memory

    def _can_write(self, source: int, target: int) -> bool:
        """Some boards lose peer writes that their driver allows, so one message is tried."""
        sender, receiver = self._ranks[source].device, self._ranks[target].device
        if not sender.reach(receiver):
            return False
        if sender.traits.shares_host_memory:
            return True
        rank = self._ranks[source]
        name = next(
            name for name, spec in rank.mailboxes.items() if (spec.source, spec.target) == (source, target)
        )
        call = next(call for call in rank.calls if "mailbox:" + name in call.arguments)
        # The table says that the step has one row, and all else that the kernel reads is zero.
        blank, flag = np.zeros(rank.mailboxes[name].row_bytes, np.uint8), np.zeros(1, np.int32)
        table = np.zeros(TableHeader.RECORDS, np.int32)
        table[[TableHeader.TOKEN_COUNT, TableHeader.SAMPLE_COUNT]] = 1
        with ExitStack() as held:
            addresses = {}
            for argument in "table", *call.arguments:
                device = receiver if argument == "mailbox:" + name else sender
                addresses[argument] = device.place(table if argument == "table" else blank)
                held.callback(device.free, addresses[argument])
            bound = BoundCall(call.kernel, tuple(map(addresses.__getitem__, call.arguments)))
            held.enter_context(closing(sender.segment(addresses["table"], [bound]))).run(1)
            sender.synchronize()
            receiver.read(addresses["mailbox:" + name], flag)
            receiver.synchronize()
        if flag[0] != 1:
            logging.getLogger("infc").warning(
                "%s cannot write to %s, although the driver allows it, so their sums go through RAM.",
                *(sender.name, receiver.name),
            )
        return bool(flag[0] == 1)

    def _tick(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            self._control[Control.CLOCK] += 1

    @property
    def has_failed(self) -> bool:
        return bool(self._control[Control.FAILED])

    def wait(self, events: Sequence[Event]) -> None:
        """Waits for an event of each device. The driver's own waits would never end for a card that hangs."""
        # The CPU comes last, and a wait for it takes no core from its threads.
        while (pending := [event for event in events if not event.done()]) and not self.has_failed:
            pending[-1].wait(_POLL_SECONDS)
        if self.has_failed:
            names = " and ".join(rank.device.name for rank in self._ranks)
            raise StuckError(
                f"One of {names} has not answered the other for {PATIENCE * TICK_SECONDS:g} s. Look for a fault "
                "in `nvidia-smi` and in the system's log, and run `infc selftest`."
            )
        # That raises a device's own fault.
        for event in events:
            event.synchronize()

    def abort(self) -> None:
        """Ends every wait, now and later. A step that was queued on only some devices would leave them waiting."""
        self._control[Control.FAILED] = 1

    def close(self) -> None:
        self._closed.set()
        self._clock.join()
