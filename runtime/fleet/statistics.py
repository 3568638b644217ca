"""A fleet's statistics, which are the sums of its replicas'. Counters never fall when a replica is restarted."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, replace
from functools import reduce
from operator import add
from typing import Any

from infc.errors import InfcError
from infc.runtime.core.statistics import Histogram, PoolStatistics, Statistics, WorkerStatistics
from infc.runtime.fleet.supervisor import WorkerConnection, WorkerSupervisor

_GAUGES = (
    *("running", "waiting", "moving", "stages", "other_pools", "disk_bytes"),
    *("pages", "pages_in_use", "tokens_in_use", "pages_cached", "pages_in_ram"),
)
"""The fields that describe the present, and so are empty for a worker that has stopped."""


class FleetStatistics:
    def __init__(self, supervisors: Sequence[WorkerSupervisor]) -> None:
        self._last = {each: (each.connection, each.connection.worker.statistics()) for each in supervisors}
        self._past = dict.fromkeys(supervisors, Statistics())
        """The sum over each supervisor's workers that have ended."""
        self._adder = ThreadPoolExecutor(1, "infc-statistics")
        self._askers = ThreadPoolExecutor(len(supervisors), "infc-asker")

    def collect(self, running: Mapping[WorkerSupervisor, WorkerConnection]) -> Future[Statistics]:
        return self._adder.submit(self._total, running)

    def close(self) -> None:
        self._adder.shutdown()
        self._askers.shutdown()

    def _total(self, running: Mapping[WorkerSupervisor, WorkerConnection]) -> Statistics:
        found = dict(zip(running, self._askers.map(_ask, running.values()), strict=True))
        for each, (connection, last) in self._last.items():
            last = replace(last, **{name: getattr(Statistics(), name) for name in _GAUGES})
            last.experts = replace(last.experts, cached=0, slots=0, experts=0)
            if (now := found.get(each)) and running[each] is not connection:
                self._past[each] = _sum(self._past[each], last)
            self._last[each] = (running[each], now) if now else (connection, last)
        sums = {each: _sum(self._past[each], last) for each, (_, last) in self._last.items()}
        return replace(
            reduce(_sum, [own for each, own in sums.items() if each.is_replica]),
            computed_prompt_tokens=sum(own.computed_prompt_tokens for own in sums.values()),
            workers=[
                WorkerStatistics(
                    each.name, each.connection.info.processes, each.restarts, each.resumed, found.get(each)
                )
                for each in sums
            ],
        )


def _ask(connection: WorkerConnection) -> Statistics | None:
    with suppress(InfcError):
        return connection.worker.statistics()
    return None


def _sum(one: Any, other: Any) -> Any:
    match one:
        case Statistics():
            sums = _sum(vars(one), vars(other))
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
