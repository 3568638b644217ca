"""The statistics that an engine reports, and the collector that counts them."""

import time
from bisect import bisect_left
from dataclasses import dataclass, field
from operator import add

from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.executor.base import Executor, slot_bytes
from infc.runtime.generation.request_state import ChoiceState, RequestState
from infc.runtime.scheduling.kv_cache_manager import KVCacheManager

HISTOGRAM_BOUNDS = tuple(round(scale * 10**power, 3) for power in range(-3, 2) for scale in (1, 2, 3, 5, 7))
"""The upper ends of a histogram's buckets, in seconds. One more bucket holds the rest."""


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(HISTOGRAM_BOUNDS) + 1))
    seconds: float = 0.0

    def add(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(HISTOGRAM_BOUNDS, seconds)] += times
        self.seconds += seconds * times

    def copy(self) -> "Histogram":
        return Histogram(self.counts.copy(), self.seconds)


@dataclass(frozen=True)
class StageStatistics:
    device: str
    seconds: float
    weight_bytes: int
    page_bytes: int
    """The stage's share of each page."""


@dataclass(frozen=True)
class PoolStatistics:
    size: int
    in_use: int
    cached: int
    in_ram: int
    unit_bytes: int


@dataclass(frozen=True)
class Statistics:
    """An engine's counts since it started, and its state now."""

    steps: int
    steps_prepared_ahead: int
    most_steps_in_flight: int
    host_seconds: float
    """The processor time of the engine's thread, apart from its waits."""
    running: int
    waiting: int
    preemptions: int
    pages: int
    pages_in_use: int
    tokens_in_use: int
    """The tokens that the pages in use hold, with those of the steps in flight."""
    pages_cached: int
    pages_in_ram: int
    pages_restored: int
    pages_read_from_disk: int
    moving: bool
    """Whether pages are on their way between tiers."""
    prompt_tokens: int
    cached_tokens: int
    computed_prompt_tokens: int
    """This grows with each step, whereas the two above grow at a request's first token."""
    answered_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    page_hits: dict[str, int]
    page_evictions: dict[str, int]
    """By tier, as are the hits: "device", "ram" and "disk". Pages from a prefill worker are "prefill" hits."""
    disk_bytes: int
    stages: list[StageStatistics]
    first_token: Histogram
    token_gaps: Histogram
    other_pools: dict[str, PoolStatistics] = field(default_factory=dict)
    """The "window" pages and the "state" slots, in a model that has them."""
    workers: list["WorkerStatistics"] = field(default_factory=list)
    """With a cluster, replicas or a prefill artifact. The counts above are then the sums of the replicas'."""


@dataclass(frozen=True)
class WorkerStatistics:
    name: str
    processes: tuple[tuple[str, int], ...]
    """On a cluster, the machine and process id of its engine, then of each stage that runs apart from it."""
    restarts: int
    resumed: int
    """The requests that went on elsewhere when it stopped."""
    statistics: Statistics | None
    """Since its last start. None while it is down."""

    def __str__(self) -> str:
        devices = ", ".join(stage.device for stage in self.statistics.stages) if self.statistics else "down"
        # Stages that run apart name their own machines.
        machine = f" on {self.processes[0][0]}" if len(self.processes) == 1 else ""
        return f"{self.name}: {devices}{machine}."


class StatsCollector:
    """Counts what an `EngineCore` does. Only the engine's thread uses it."""

    def __init__(self, executor: Executor, kv_manager: KVCacheManager) -> None:
        self._kv_manager = kv_manager
        self.steps = self.steps_ahead = self.max_in_flight = 0
        self.seconds_waited, self.computed_prompt_tokens = 0.0, 0
        self._prompt = self._cached = self._generated = self._drafted = self._accepted = 0
        self._first_token, self._gaps = Histogram(), Histogram()
        self._seconds = [0.0] * len(executor.stage_infos)
        self._unit_bytes = {kind: slot_bytes(executor, kind) for kind in executor.pools}
        program = executor.program
        self._stages = [
            (stage.device, program.weight_bytes(*stage.layers), program.page_bytes(*stage.layers))
            for stage in executor.stage_infos
        ]

    def record_step(self, stage_seconds: list[float]) -> None:
        self._seconds = list(map(add, self._seconds, stage_seconds))

    def record_tokens(
        self, state: RequestState, choice: ChoiceState, tokens: int, drafted: int, accepted: int, now: float
    ) -> None:
        """Count the tokens that one step gave a choice. They share the time since the step before."""
        self._generated += tokens
        if drafted:
            self._drafted, self._accepted = self._drafted + drafted, self._accepted + accepted
        if tokens and choice.last_token_time:
            self._gaps.add((now - choice.last_token_time) / tokens, tokens)
        elif not state.first_token_time:
            state.first_token_time = now
            self._first_token.add(now - state.arrival_time)
            self._prompt += choice.prompt_length
            self._cached += choice.num_cached
        choice.last_token_time = now

    def snapshot(self) -> Statistics:
        manager, cache, pool = self._kv_manager, self._kv_manager.cache, self._kv_manager.pool
        # Shared pages are full, so only each sequence's own last pages have room, and those still being restored.
        empty = PAGE_TOKENS * len(cache.arriving) + sum(
            PAGE_TOKENS * len(each.pages) - each.num_scheduled
            for each in (*manager.running, *manager.stopping)
        )
        return Statistics(
            steps=self.steps,
            steps_prepared_ahead=self.steps_ahead,
            most_steps_in_flight=self.max_in_flight,
            host_seconds=time.thread_time() - self.seconds_waited,
            running=len(manager.running),
            waiting=len(manager.waiting),
            preemptions=manager.preemptions,
            pages=pool.size,
            pages_in_use=len(pool.holders),
            tokens_in_use=PAGE_TOKENS * len(pool.holders) - empty,
            pages_cached=len(pool.idle),
            pages_in_ram=len(cache.in_ram),
            pages_restored=cache.counts["restored"],
            pages_read_from_disk=cache.counts["read"],
            moving=manager.transfers.is_moving,
            prompt_tokens=self._prompt,
            cached_tokens=self._cached,
            computed_prompt_tokens=self.computed_prompt_tokens,
            answered_tokens=self._generated,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            page_hits={tier: cache.hits[tier] for tier in ("device", "ram", "disk", *cache.hits)},
            page_evictions={tier: cache.evictions[tier] for tier in ("device", "ram")}
            | {"disk": cache.disk.evictions if cache.disk else 0},
            disk_bytes=cache.disk.used if cache.disk else 0,
            stages=[
                StageStatistics(name, seconds, weights, page)
                for (name, weights, page), seconds in zip(self._stages, self._seconds, strict=True)
            ],
            first_token=self._first_token.copy(),
            token_gaps=self._gaps.copy(),
            other_pools={
                kind: PoolStatistics(
                    own.pool.size,
                    len(own.pool.holders),
                    len(own.pool.idle),
                    len(own.in_ram),
                    self._unit_bytes[kind],
                )
                for kind, own in manager.caches.items()
                if own is not cache
            },
        )
