"""Made-up steps that start deep in their contexts, for timing kernels."""

import numpy as np

from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS, PageLayout, pages_for
from infc.runtime.executor.stage import Stage


def synthetic_step(streams: int, tokens: int, context: int, vocabulary: int, temperature: float = 0) -> Step:
    """Each stream computes the last `tokens` of its context."""
    generator = np.random.default_rng(0)
    pages = generator.permutation(streams * pages_for(context)).astype(np.int32).reshape(streams, -1)
    ids = generator.integers(0, vocabulary, (streams, tokens), np.int32)
    first, sampling = context - tokens, SamplingMetadata(temperature)
    return Step([Chunk(ids[each], first, pages[each], sampling, state=each) for each in range(streams)])


def fill_caches(stage: Stage, pages: int, states: int = 1) -> None:
    """With plausible numbers. Pages that were never written would cost no reading on the CPU."""
    for rank, name, cache in [(member, *each) for member in stage.members for each in member.caches]:
        if cache.kind == "state":
            data = np.zeros(states * cache.page_bytes, np.uint8)
        else:
            shape = cache.heads, cache.width
            values = np.random.default_rng(0).standard_normal((4 * PAGE_TOKENS, *shape), np.float32)
            some = PageLayout(CACHE_FORMATS[cache.format], *shape).write(values)
            data = np.resize(some, pages * cache.page_bytes)
        rank.device.write(rank.addresses["cache:" + name], data)
        rank.device.synchronize()
