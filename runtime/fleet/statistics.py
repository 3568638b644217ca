"""A fleet's statistics: the sums of its replicas', whose counts never fall when one is started again."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, fields, replace
from functools import reduce
from operator import add
from typing import Any

from infc.errors import InfcError
from infc.runtime.core.statistics import Histogram, PoolStatistics, Statistics, WorkerStatistics
from infc.runtime.fleet.supervisor import WorkerConnection, WorkerSupervisor

_OF_THE_MOMENT: dict[str, Any] = {"moving": False, "stages": [], "other_pools": {}} | dict.fromkeys(
    (
        "running",
        "waiting",
        "pages",
        "pages_in_use",
        "tokens_in_use",
        "pages_cached",
        "pages_in_ram",
        "disk_bytes",
    ),
    0,
)
"""What is left of these when a worker has stopped."""


class FleetStatistics:
    def __init__(self, members: Sequence[WorkerSupervisor]) -> None:
        self._members = members
        self.resumed: Counter[WorkerSupervisor] = Counter()
        self._last = {member: (member.link, member.link.worker.statistics()) for member in members}
        self._past: dict[WorkerSupervisor, list[Statistics]] = {member: [] for member in members}
        """The sum of a member's lives that have ended, once there is one."""
        self._adder = ThreadPoolExecutor(1, "infc-totals")
        self._askers = ThreadPoolExecutor(len(members), "infc-asker")

    def soon(self, links: Mapping[WorkerSupervisor, WorkerConnection]) -> Future[Statistics]:
        return self._adder.submit(self._total, links)

    def close(self) -> None:
        self._adder.shutdown()
        self._askers.shutdown()

    def _total(self, links: Mapping[WorkerSupervisor, WorkerConnection]) -> Statistics:
        found = dict(zip(links, self._askers.map(_ask, links.values()), strict=True))
        for member in self._members:
            link, last = self._last[member]
            last = replace(last, **_OF_THE_MOMENT)
            if (now := found.get(member)) and links[member] is not link:
                self._past[member] = [reduce(_sum, [*self._past[member], last])]
            self._last[member] = (links[member], now) if now else (link, last)
        sums = {member: reduce(_sum, [*self._past[member], last]) for member, (_, last) in self._last.items()}
        workers = [
            WorkerStatistics(
                member.name,
                member.link.capacity.processes,
                member.restarts,
                self.resumed[member],
                found.get(member),
            )
            for member in self._members
        ]
        return replace(
            reduce(_sum, [own for member, own in sums.items() if member.is_replica]),
            computed_prompt_tokens=sum(own.computed_prompt_tokens for own in sums.values()),
            workers=workers,
        )


def _ask(link: WorkerConnection) -> Statistics | None:
    with suppress(InfcError):
        return link.worker.statistics()
    return None


def _sum(one: Any, other: Any) -> Any:
    match one:
        case Statistics():
            sums = {
                each.name: _sum(getattr(one, each.name), getattr(other, each.name)) for each in fields(one)
            }
            sums["most_steps_in_flight"] = max(one.most_steps_in_flight, other.most_steps_in_flight)
            return Statistics(**sums)
        case Histogram():
            return Histogram(list(map(add, one.counts, other.counts)), one.seconds + other.seconds)
        case PoolStatistics():
            return replace(PoolStatistics(*map(add, astuple(one), astuple(other))), unit_bytes=one.unit_bytes)
        case dict():
            return other | one | {key: _sum(one[key], other[key]) for key in one.keys() & other.keys()}
        case bool():
            return one or other
    return one + other
