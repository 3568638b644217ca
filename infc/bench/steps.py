"""Made-up steps that start deep in their contexts, for timing kernels."""

import numpy as np

from infc.artifact.schema.program import argument_names
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS, PageLayout, pages_for
from infc.runtime.executor.stage import Stage


def synthetic_step(streams: int, tokens: int, context: int, vocabulary: int, temperature: float = 0) -> Step:
    """Each stream computes the last `tokens` of its context."""
    generator = np.random.default_rng(0)
    pages = generator.permutation(streams * pages_for(context)).astype(np.int32).reshape(streams, -1)
    return Step(
        tuple(
            Chunk(
                generator.integers(0, vocabulary, tokens, np.int32),
                context - tokens,
                own,
                SamplingMetadata(temperature),
                state=index,
            )
            for index, own in enumerate(pages)
        )
    )


def fill_caches(stage: Stage, pages: int, states: int = 1) -> None:
    """With plausible numbers. Pages that were never written would cost no reading on the CPU."""
    for name in argument_names(stage.program.stage_blocks(*stage.info.layers), "cache"):
        cache = stage.program.caches[name]
        if cache.kind == "state":
            stage.device.write(
                stage.addresses["cache:" + name], np.zeros(states * cache.page_bytes, np.uint8)
            )
            stage.device.synchronize()
            continue
        values = np.random.default_rng(0).standard_normal(
            (4 * PAGE_TOKENS, cache.heads, cache.width), np.float32
        )
        some = PageLayout(CACHE_FORMATS[cache.format], cache.heads, cache.width).write(values)
        stage.device.write(stage.addresses["cache:" + name], np.resize(some, pages * cache.page_bytes))
        stage.device.synchronize()
