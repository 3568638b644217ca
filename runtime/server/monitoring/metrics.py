"""An engine's statistics, in Prometheus's terms."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.core.statistics import HISTOGRAM_BOUNDS, Histogram, Statistics, WorkerStatistics
from infc.runtime.server.accounts.usage import KeyUsage

_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]
_PLAIN: tuple[tuple[_Family, str, str, str], ...] = (
    (GaugeMetricFamily, "requests_running", "running", "Choices in the batch."),
    (GaugeMetricFamily, "requests_waiting", "waiting", "Choices in the queue."),
    (GaugeMetricFamily, "kv_tokens_in_use", "tokens_in_use", "Tokens in the pages of open requests."),
    (GaugeMetricFamily, "disk_cache_bytes", "disk_bytes", "The size of the disk tier."),
    (CounterMetricFamily, "steps", "steps", "Steps that were started."),
    (CounterMetricFamily, "preemptions", "preemptions", "Times that a request gave up its pages."),
    (CounterMetricFamily, "prompt_tokens", "prompt_tokens", "Prompt tokens, cached or not."),
    (CounterMetricFamily, "cached_tokens", "cached_tokens", "Prompt tokens that came from a cache."),
    (CounterMetricFamily, "computed_prompt_tokens", "computed_prompt_tokens", "Prompt tokens in each step."),
    (CounterMetricFamily, "output_tokens", "answered_tokens", "Tokens of answers."),
    (CounterMetricFamily, "drafted_tokens", "drafted_tokens", "Tokens that were guessed."),
    (CounterMetricFamily, "accepted_tokens", "accepted_tokens", "Guesses that were right."),
    (CounterMetricFamily, "host_seconds", "host_seconds", "Processor time of the engine's thread."),
)
_OF_WORKERS: tuple[tuple[_Family, str, str, Callable[[WorkerStatistics], int]], ...] = (
    (GaugeMetricFamily, "up", "Whether it is running.", lambda each: int(each.statistics is not None)),
    (CounterMetricFamily, "restarts", "Times that it was started again.", lambda each: each.restarts),
    (
        CounterMetricFamily,
        "resumed_requests",
        "Its requests that went on elsewhere.",
        lambda each: each.resumed,
    ),
    (
        GaugeMetricFamily,
        "requests",
        "Choices that it runs or queues.",
        lambda each: each.statistics.running + each.statistics.waiting if each.statistics else 0,
    ),
)


def server_exposition(statistics: Statistics, responses: Counter[tuple[str, ...]]) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Snapshot([*_requests("server", statistics, responses), *_engine(statistics)]))
    return generate_latest(registry)


def key_exposition(usage: KeyUsage) -> bytes:
    """Nothing in it depends on another key's requests, but for the time that this key's have waited."""
    usage.update()
    registry = CollectorRegistry()
    registry.register(_Snapshot(list(_requests("key", usage, usage.responses))))
    return generate_latest(registry)


@dataclass(eq=False)
class _Snapshot(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def _requests(
    scope: str, now: Statistics | KeyUsage, responses: Counter[tuple[str, ...]]
) -> Iterator[Metric]:
    yield _labelled(GaugeMetricFamily, "metrics_scope", "Whose requests these are.", "scope", {(scope,): 1})
    for family, name, source, meaning in _PLAIN:
        if hasattr(now, source):
            yield family(f"infc_{name}", meaning, value=getattr(now, source))
    yield _labelled(CounterMetricFamily, "responses", "HTTP responses.", "route status", responses)
    yield _histogram("first_token_seconds", "From a tokenised request to its first token.", now.first_token)
    yield _histogram("token_gap_seconds", "Between the tokens of an answer.", now.token_gaps)


def _engine(now: Statistics) -> Iterator[Metric]:
    held = {("device", state): count for state, count in _pages(now).items()} | {
        ("ram", "cached"): now.pages_in_ram
    }
    yield _labelled(GaugeMetricFamily, "kv_pages", f"Pages of {PAGE_TOKENS} tokens.", "tier state", held)
    others = {
        (kind, tier, state): count
        for kind, pool in now.other_pools.items()
        for tier, state, count in (
            ("device", "in_use", pool.in_use),
            ("device", "cached", pool.cached),
            ("device", "free", pool.size - pool.in_use - pool.cached),
            ("ram", "cached", pool.in_ram),
        )
    }
    yield _labelled(
        GaugeMetricFamily, "pool_slots", "Window pages and recurrent states.", "pool tier state", others
    )
    for name, meaning, counts in (
        ("kv_hits", "Pages that a prompt found.", now.page_hits),
        ("kv_evictions", "Cached pages that made room for others.", now.page_evictions),
    ):
        yield _labelled(
            CounterMetricFamily, name, meaning, "tier", {(tier,): n for tier, n in counts.items()}
        )
    yield from _stages(now)
    yield from _workers(now.workers) if now.workers else ()


def _pages(now: Statistics) -> dict[str, int]:
    free = now.pages - now.pages_in_use - now.pages_cached
    return {"in_use": now.pages_in_use, "cached": now.pages_cached, "free": free}


def _stages(now: Statistics) -> Iterator[Metric]:
    engines = {f"{worker.name}/": worker.statistics for worker in now.workers} or {"": now}
    seconds, memory = {}, {}
    for prefix, own in engines.items():
        for index, stage in enumerate(own.stages if own else ()):
            labels = f"{prefix}{index}", stage.device
            seconds[labels], memory[*labels, "weights"] = stage.seconds, stage.weight_bytes
            for state, count in _pages(own).items() if own else ():
                memory[*labels, f"kv_{state}"] = count * stage.page_bytes
    yield _labelled(CounterMetricFamily, "stage_seconds", "Time in steps.", "stage device", seconds)
    yield _labelled(GaugeMetricFamily, "stage_memory_bytes", "A stage's memory.", "stage device use", memory)


def _workers(workers: list[WorkerStatistics]) -> Iterator[Metric]:
    for family, name, meaning, read in _OF_WORKERS:
        values = {(worker.name,): read(worker) for worker in workers}
        yield _labelled(family, f"worker_{name}", meaning, "worker", values)


def _labelled(family: _Family, name: str, meaning: str, labels: str, values: Mapping) -> Metric:
    metric = family(f"infc_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        metric.add_metric(key, value)
    return metric


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    buckets = list(
        zip([*map(str, map(float, HISTOGRAM_BOUNDS)), "+Inf"], accumulate(histogram.counts), strict=True)
    )
    return HistogramMetricFamily(f"infc_{name}", meaning, buckets=buckets, sum_value=histogram.seconds)
