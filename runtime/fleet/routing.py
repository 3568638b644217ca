"""Chooses a worker for a prompt: where most of it is cached, unless it would wait there for longer than that saves.

A worker is taken to hold what was sent to it, up to its capacity. Costs are in prompt tokens.
"""

from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Generic, TypeVar

from infc.formats.kv_cache import PAGE_TOKENS

_CHOICE_TOKENS = 64
"""What sharing a worker with one more open answer costs. Its rows mostly hide behind reading the weights."""
_Worker = TypeVar("_Worker")


@dataclass
class WorkerLoad:
    """What a worker has cached and has to do, as far as the client knows."""

    capacity: int
    pages: OrderedDict[bytes, None] = field(default_factory=OrderedDict)
    """The longest unused first."""
    choices: int = 0
    prefill_tokens: int = 0
    """The prompt tokens that it has still to compute."""

    def hits(self, keys: Sequence[bytes]) -> int:
        return len(list(takewhile(self.pages.__contains__, keys)))

    def remember(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            self.pages[key] = None
            self.pages.move_to_end(key)
        while len(self.pages) > self.capacity:
            self.pages.popitem(last=False)


@dataclass
class Route(Generic[_Worker]):
    """One request's part of a worker's load."""

    worker: _Worker
    load: WorkerLoad
    keys: Sequence[bytes]
    choices: int
    prefill_tokens: int

    def end_prefill(self) -> None:
        self.load.prefill_tokens -= self.prefill_tokens
        self.prefill_tokens = 0


class Router(Generic[_Worker]):
    def __init__(self) -> None:
        self._sharers: Counter[bytes] = Counter()
        """The open requests that start with each page."""

    def open(
        self, loads: Mapping[_Worker, WorkerLoad], keys: Sequence[bytes], choices: int
    ) -> Route[_Worker]:
        hits = {worker: load.hits(keys) for worker, load in loads.items()}
        # A prefix that many use is worth having twice, so they divide what it costs.
        page_costs = [PAGE_TOKENS / (1 + self._sharers[key]) for key in keys]

        def cost(worker: _Worker) -> tuple[float, int]:
            load, hit = loads[worker], hits[worker]
            # What is still to be prefilled there may be this prompt's own start.
            wait = _CHOICE_TOKENS * load.choices + max(0, load.prefill_tokens - PAGE_TOKENS * hit)
            return sum(page_costs[hit:]) + wait, len(load.pages)

        worker = min(loads, key=cost)
        route = Route(worker, loads[worker], list(keys), choices, PAGE_TOKENS * (len(keys) - hits[worker]))
        route.load.choices += choices
        route.load.prefill_tokens += route.prefill_tokens
        route.load.remember(keys)
        self._sharers.update(keys)
        return route

    def close(self, route: Route[_Worker], keys: Sequence[bytes] = ()) -> None:
        """`keys` now cover the answer too, with which the conversation's next prompt will start."""
        route.end_prefill()
        route.load.choices -= route.choices
        route.load.remember(keys)
        for key in route.keys:
            self._sharers[key] -= 1
            if not self._sharers[key]:
                del self._sharers[key]
