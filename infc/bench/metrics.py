"""Throughput and latency, summed up from the timings of a workload's requests."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from infc.bench.workload import RequestTiming


@dataclass(frozen=True)
class BenchMetrics:
    """None is a figure that the server or the cards do not report, or that the load has no case of."""

    concurrency: int
    requests: int
    failed: int
    seconds: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    first_token_ms_median: float | None
    first_token_ms_p99: float | None
    gap_ms_median: float | None
    gap_ms_p99: float | None
    token_ms_median: float | None
    """Over requests, of the mean gap. Accepted drafts arrive together, which makes the median gap look short."""
    cache_hit_rate: float | None
    acceptance_rate: float | None
    output_tokens_per_joule: float | None


def summarize(
    timings: list[RequestTiming], concurrency: int, seconds: float, joules: float | None
) -> BenchMetrics:
    good = [timing for timing in timings if not timing.error]
    firsts = [timing.arrivals[0] - timing.sent for timing in good]
    gaps = [later - earlier for timing in good for earlier, later in pairwise(timing.arrivals)]
    paces = [
        (timing.arrivals[-1] - timing.arrivals[0]) / (timing.output_tokens - 1)
        for timing in good
        if timing.output_tokens > 1
    ]
    output = sum(timing.output_tokens for timing in good)
    return BenchMetrics(
        concurrency=concurrency,
        requests=len(timings),
        failed=len(timings) - len(good),
        seconds=seconds,
        prompt_tokens_per_second=sum(timing.prompt_tokens for timing in good) / seconds,
        output_tokens_per_second=output / seconds,
        first_token_ms_median=_milliseconds(firsts, 50),
        first_token_ms_p99=_milliseconds(firsts, 99),
        gap_ms_median=_milliseconds(gaps, 50),
        gap_ms_p99=_milliseconds(gaps, 99),
        token_ms_median=_milliseconds(paces, 50),
        cache_hit_rate=_rate([(timing.cached_tokens, timing.prompt_tokens) for timing in good]),
        acceptance_rate=_rate([(timing.accepted_tokens, timing.drafted_tokens) for timing in good]),
        output_tokens_per_joule=output / joules if joules else None,
    )


def _milliseconds(seconds: list[float], percentile: int) -> float | None:
    return 1000 * float(np.percentile(seconds, percentile)) if seconds else None


def _rate(pairs: list[tuple[int | None, int | None]]) -> float | None:
    """Some servers leave a count out when it is zero."""
    whole = sum(whole or 0 for _, whole in pairs)
    reported = any(part is not None for part, _ in pairs)
    return sum(part or 0 for part, _ in pairs) / whole if reported and whole else None
