"""The statistics that an engine reports, and the collector that counts them."""

import time
from bisect import bisect_left
from copy import deepcopy
from dataclasses import dataclass, field, replace

from infc.artifact.schema.caches import CacheKind
from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.executor.base import Executor, slot_bytes
from infc.runtime.executor.experts.statistics import ExpertStatistics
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


@dataclass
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


@dataclass
class Statistics:
    """An engine's counts since it started, and its state now."""

    steps: int = 0
    steps_prepared_ahead: int = 0
    most_steps_in_flight: int = 0
    host_seconds: float = 0.0
    """The processor time of the engine's thread, apart from its waits."""
    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    pages: int = 0
    pages_in_use: int = 0
    tokens_in_use: int = 0
    """The tokens that the pages in use hold, with those of the steps in flight."""
    pages_cached: int = 0
    pages_in_ram: int = 0
    pages_restored: int = 0
    pages_read_from_disk: int = 0
    moving: bool = False
    """Whether pages are on their way between tiers."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_prompt_tokens: int = 0
    """This grows with each step, whereas the two above grow at a request's first token."""
    answered_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    page_hits: dict[str, int] = field(default_factory=dict)
    page_evictions: dict[str, int] = field(default_factory=dict)
    """By tier, as are the hits: "device", "ram" and "disk". Pages from a prefill worker are "prefill" hits."""
    disk_bytes: int = 0
    experts: ExpertStatistics = field(default_factory=ExpertStatistics)
    stages: list[StageStatistics] = field(default_factory=list)
    first_token: Histogram = field(default_factory=Histogram)
    token_gaps: Histogram = field(default_factory=Histogram)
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
    """Counts what an `EngineCore` does, in `totals`. Only the engine's thread uses it."""

    def __init__(self, executor: Executor, kv_manager: KVCacheManager) -> None:
        self._executor, self._kv_manager, self.seconds_waited = executor, kv_manager, 0.0
        self._unit_bytes = {kind: slot_bytes(executor, kind) for kind in executor.pools}
        self.totals = Statistics()
        for stage in executor.stage_infos:
            self.totals.stages.append(
                StageStatistics(stage.device, 0.0, stage.weight_bytes, stage.page_bytes())
            )

    def record_step(self, stage_seconds: list[float]) -> None:
        for stage, seconds in zip(self.totals.stages, stage_seconds, strict=True):
            stage.seconds += seconds

    def record_tokens(self, state: RequestState, choice: ChoiceState, tokens: int, now: float) -> None:
        """Count the tokens that one step gave a choice. They share the time since the step before."""
        totals = self.totals
        totals.answered_tokens += tokens
        if tokens and choice.last_token_time:
            totals.token_gaps.add((now - choice.last_token_time) / tokens, tokens)
        elif not state.first_token_time:
            state.first_token_time = now
            totals.first_token.add(now - state.arrival_time)
            totals.prompt_tokens += choice.prompt_length
            totals.cached_tokens += choice.num_cached
        choice.last_token_time = now

    def snapshot(self) -> Statistics:
        manager, cache, pool = self._kv_manager, self._kv_manager.cache, self._kv_manager.pool
        # Shared pages are full, so only each sequence's own last pages have room, and those still being restored.
        holders = *manager.running, *manager.stopping
        empty = sum(PAGE_TOKENS * len(each.pages) - each.num_scheduled for each in holders)
        return replace(
            deepcopy(self.totals),
            host_seconds=time.thread_time() - self.seconds_waited,
            running=len(manager.running),
            waiting=len(manager.waiting),
            preemptions=manager.preemptions,
            pages=pool.size,
            pages_in_use=len(pool.holders),
            tokens_in_use=PAGE_TOKENS * (len(pool.holders) - len(cache.arriving)) - empty,
            pages_cached=len(pool.idle),
            pages_in_ram=len(cache.in_ram),
            pages_restored=cache.counts["restored"],
            pages_read_from_disk=cache.counts["read"],
            moving=manager.transfers.is_moving,
            page_hits={tier: cache.hits[tier] for tier in ("device", "ram", "disk", *cache.hits)},
            page_evictions={tier: cache.evictions[tier] for tier in ("device", "ram")}
            | {"disk": cache.disk.evictions if cache.disk else 0},
            disk_bytes=cache.disk.used if cache.disk else 0,
            experts=self._executor.expert_statistics(),
            other_pools={kind: self._pool(kind) for kind in manager.caches if kind != "pages"},
        )

    def _pool(self, kind: CacheKind) -> PoolStatistics:
        pool, in_ram = self._kv_manager.caches[kind].pool, len(self._kv_manager.caches[kind].in_ram)
        return PoolStatistics(pool.size, len(pool.holders), len(pool.idle), in_ram, self._unit_bytes[kind])
