"""What `/health` and `/metrics` report: whether steps finish, and statistics in Prometheus's text format."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily as Total
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from infc.errors import InfcError
from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.core.client import EngineClient
from infc.runtime.core.statistics import HISTOGRAM_BOUNDS, Histogram, Statistics, WorkerStatistics
from infc.runtime.executor.experts.statistics import ExpertStatistics
from infc.runtime.generation.request_state import DeltaOrError, RequestState
from infc.runtime.requests.request import Request
from infc.runtime.server.accounts import KeyUsage
from infc.runtime.timeouts import StepWatchdog

_FRESH_SECONDS = 5
_PROBE = {"prompt": [0], "max_tokens": 0}
_Family = type[Total] | type[Gauge]
_SCALARS: tuple[tuple[_Family, str, str, str], ...] = (
    (Gauge, "requests_running", "running", "Choices in the batch."),
    (Gauge, "requests_waiting", "waiting", "Choices in the queue."),
    (Gauge, "kv_tokens_in_use", "tokens_in_use", "Tokens in the pages of open requests."),
    (Gauge, "disk_cache_bytes", "disk_bytes", "The size of the disk tier."),
    (Total, "steps", "steps", "Steps that were started."),
    (Total, "preemptions", "preemptions", "Times that a request gave up its pages."),
    (Total, "prompt_tokens", "prompt_tokens", "Prompt tokens, cached or not."),
    (Total, "cached_tokens", "cached_tokens", "Prompt tokens that came from a cache."),
    (Total, "computed_prompt_tokens", "computed_prompt_tokens", "Prompt tokens in each step."),
    (Total, "output_tokens", "answered_tokens", "Tokens of answers."),
    (Total, "drafted_tokens", "drafted_tokens", "Draft tokens that were proposed."),
    (Total, "accepted_tokens", "accepted_tokens", "Draft tokens that were accepted."),
    (Total, "host_seconds", "host_seconds", "Processor time of the engine's thread."),
)


class HealthCheck:
    """Checks whether the engine's steps finish. An idle engine is given a probe request."""

    def __init__(self, engine: EngineClient, step_timeout: float) -> None:
        self._engine, self._max_stall, self._watchdog = engine, step_timeout / 4, StepWatchdog(step_timeout)
        self._probe: asyncio.Future[list[DeltaOrError]] | None = None
        """The probe's result. It is kept while it runs, so that callers share it, and when it has failed."""

    def stalled_seconds(self) -> float:
        """How long the engine has been on its present step. The server asks at every tick."""
        return self._watchdog.stalled_seconds(self._engine.health().busy_since)

    async def check(self) -> None:
        health, probe = self._engine.health(), self._probe
        is_idle = health.busy_since is None and time.monotonic() - health.last_step_time > _FRESH_SECONDS
        if probe.done() if probe else is_idle:
            probe = self._probe = self._start_probe()
        if probe:
            # Behind a full batch it may wait for long, and then those steps show enough.
            await asyncio.wait([probe], timeout=min(self._max_stall, _FRESH_SECONDS))
        if stopped := self._engine.health().stopped:
            raise InfcError(str(stopped))
        if (seconds := self.stalled_seconds()) > self._max_stall:
            raise InfcError(f"No step has finished for {seconds:.0f} seconds.")
        if probe and probe.done():
            if isinstance(error := probe.result()[-1], InfcError):
                raise InfcError(f"A trial step failed. {error}")
            self._probe = None

    def _start_probe(self) -> asyncio.Future[list[DeltaOrError]]:
        loop = asyncio.get_running_loop()
        state = RequestState(Request.parse(_PROBE), self._engine.processor, streamed=False)
        # With a first token already, it is in none of the counts of requests.
        state.call_soon, state.first_token_time = loop.call_soon_threadsafe, state.arrival_time
        probe: asyncio.Future[list[DeltaOrError]] = loop.create_future()
        state.on_outputs = probe.set_result
        self._engine.submit([state], bounded=False)
        return probe


def server_metrics(stats: Statistics, responses: Counter[tuple[str, ...]]) -> bytes:
    process = ProcessCollector(registry=None).collect()
    return generate_latest(_Snapshot([*process, *_requests("server", stats, responses), *_engine(stats)]))


def key_metrics(usage: KeyUsage) -> bytes:
    """One key's metrics. Nothing in them depends on other keys' requests, but for the time spent waiting."""
    usage.update()
    return generate_latest(_Snapshot(_requests("key", usage, usage.responses)))


class _Snapshot(list[Metric]):
    """A Prometheus collector of metrics that have been taken already."""

    def collect(self) -> list[Metric]:
        return self


def _requests(
    scope: str, stats: Statistics | KeyUsage, responses: Counter[tuple[str, ...]]
) -> Iterator[Metric]:
    yield _labelled(Gauge, "metrics_scope", "Whose requests these are.", "scope", {scope: 1})
    for family, name, source, help in _SCALARS:
        if hasattr(stats, source):
            yield family(f"infc_{name}", help, value=getattr(stats, source))
    yield _labelled(Total, "responses", "HTTP responses.", "route status", responses)
    yield _histogram("first_token_seconds", "From a tokenised request to its first token.", stats.first_token)
    yield _histogram("token_gap_seconds", "Between the tokens of an answer.", stats.token_gaps)


def _engine(stats: Statistics) -> Iterator[Metric]:
    pages = _slots(stats.pages, stats.pages_in_use, stats.pages_cached, stats.pages_in_ram)
    yield _labelled(Gauge, "kv_pages", f"Pages of {PAGE_TOKENS} tokens.", "tier state", pages)
    others = {
        (kind, *labels): count
        for kind, pool in stats.other_pools.items()
        for labels, count in _slots(pool.size, pool.in_use, pool.cached, pool.in_ram).items()
    }
    yield _labelled(Gauge, "pool_slots", "Window pages and recurrent states.", "pool tier state", others)
    yield _labelled(Total, "kv_hits", "Pages that a prompt found.", "tier", stats.page_hits)
    yield _labelled(
        Total, "kv_evictions", "Cached pages that made room for others.", "tier", stats.page_evictions
    )
    yield from _experts(stats.experts) if stats.experts.experts else ()
    yield from _stages(stats)
    yield from _workers(stats.workers) if stats.workers else ()


def _experts(own: ExpertStatistics) -> Iterator[Metric]:
    yield Total("infc_expert_hits", "Experts that a step chose, and found on the card.", value=own.hits)
    misses = {"cpu": own.computed_on_cpu, "card": own.misses - own.computed_on_cpu}
    yield _labelled(
        Total, "expert_misses", "Experts that a step chose, and the card lacked.", "computed_on", misses
    )
    yield Total("infc_expert_moved_bytes", "Experts that were copied to cards.", value=own.bytes_moved)
    places = {"card": own.cached, "ram": own.experts - own.cached}
    yield _labelled(Gauge, "experts", "The model's experts, by where a step finds them.", "place", places)


def _slots(size: int, in_use: int, cached: int, in_ram: int = 0) -> dict[tuple[str, str], int]:
    """The slots of a pool, by tier and state."""
    on_device = {"in_use": in_use, "cached": cached, "free": size - in_use - cached}
    return {("device", state): count for state, count in on_device.items()} | {("ram", "cached"): in_ram}


def _stages(stats: Statistics) -> Iterator[Metric]:
    engines = {f"{each.name}/": each.statistics for each in stats.workers if each.statistics}
    seconds, memory = {}, {}
    for prefix, own in (engines if stats.workers else {"": stats}).items():
        for index, stage in enumerate(own.stages):
            labels = f"{prefix}{index}", stage.device
            seconds[labels], memory[*labels, "weights"] = stage.seconds, stage.weight_bytes
            for (tier, state), count in _slots(own.pages, own.pages_in_use, own.pages_cached).items():
                if tier == "device":
                    memory[*labels, f"kv_{state}"] = count * stage.page_bytes
    yield _labelled(Total, "stage_seconds", "Time in steps.", "stage device", seconds)
    yield _labelled(Gauge, "stage_memory_bytes", "A stage's memory.", "stage device use", memory)


def _workers(workers: list[WorkerStatistics]) -> Iterator[Metric]:
    def metric(family: _Family, name: str, help: str, read: Callable[[WorkerStatistics], int]) -> Metric:
        return _labelled(
            family, f"worker_{name}", help, "worker", {each.name: read(each) for each in workers}
        )

    def load(worker: WorkerStatistics) -> int:
        return worker.statistics.running + worker.statistics.waiting if worker.statistics else 0

    yield metric(Gauge, "up", "Whether it is running.", lambda each: int(each.statistics is not None))
    yield metric(Total, "restarts", "Times that it was started again.", lambda each: each.restarts)
    yield metric(Total, "resumed_requests", "Its requests that went on elsewhere.", lambda each: each.resumed)
    yield metric(Gauge, "requests", "Choices that it runs or queues.", load)


def _labelled(family: _Family, name: str, help: str, labels: str, values: Mapping) -> Metric:
    metric = family(f"infc_{name}", help, labels=labels.split())
    for key, value in values.items():
        metric.add_metric([key] if isinstance(key, str) else key, value)
    return metric


def _histogram(name: str, help: str, histogram: Histogram) -> Metric:
    bounds = *map(str, map(float, HISTOGRAM_BOUNDS)), "+Inf"
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"infc_{name}", help, buckets=buckets, sum_value=histogram.seconds)
