"""The cases that run a card's expert cache beside the CPU, while its experts are being replaced."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.formats.kv_cache import pages_for
from infc.runtime.checks.model import LONG_STEPS, RAGGED_STEPS, check_model
from infc.runtime.executor.experts.runner import ExpertRunner
from infc.runtime.executor.local import LocalExecutor
from infc.selftest.checks.kernels import summarize
from infc.selftest.checks.models import compare_bits
from infc.selftest.fixtures.artifacts import open_executor
from infc.selftest.tasks import CheckSummary, TaskContext
from infc.targets.experts import ExpertSizes

_CONTEXT, _STREAMED_ROWS = 320, 64
_LENGTHS = 1, 3, 100, 1, 1, 7, 1, 70, 2, 1


@contextmanager
def _with_cache(
    ctx: TaskContext, artifact: Artifact, share: float
) -> Iterator[tuple[LocalExecutor, ExpertRunner]]:
    """The cache has room for a share of the experts. Its threshold is fixed, so that every kind of step occurs."""
    program = artifact.manifest.program
    size = int(share * ExpertSizes.of(program, (0, len(program.layers))).whole_cache)
    with open_executor(ctx, artifact, max_batch=3, context=_CONTEXT, expert_cache=size) as executor:
        experts = executor.stages[0].experts
        assert experts
        experts.break_even = _STREAMED_ROWS
        yield executor, experts


def cache(ctx: TaskContext) -> Iterator[CheckSummary]:
    """Checks the logits of shared and of streamed steps. A race shows only now and then, so they are repeated."""
    artifact, generator, results = Artifact(ctx.artifact), np.random.default_rng(0), []
    with _with_cache(ctx, artifact, 0.7) as (executor, experts):
        heat = experts.cache.policy.lasting
        for steps in (RAGGED_STEPS, LONG_STEPS, RAGGED_STEPS) * (10 if ctx.is_real else 1):
            # This model's tokens choose every expert, so that no rounding changes a choice. Chance makes some hot.
            heat[:] = generator.random(len(heat))
            results.append(check_model(artifact, executor, steps))
        counts = executor.expert_statistics()
    yield summarize("hits on the card, with misses on the CPU or streamed", results)
    streamed = counts.misses - counts.computed_on_cpu
    summary = f"{counts.hits} hits, {counts.computed_on_cpu} misses on the CPU and {streamed} streamed"
    failures = () if counts.hits and counts.computed_on_cpu and streamed else ("one of the three never ran",)
    yield CheckSummary("the ways of computing an expert", 1, summary, failures)


def equality(ctx: TaskContext) -> Iterator[CheckSummary]:
    """On a deterministic artifact, no size of the cache may change a bit."""
    artifact, found = Artifact(ctx.artifact), dict[str, list[np.ndarray]]()
    tokens = np.random.default_rng(0).integers(0, artifact.manifest.model.vocabulary, sum(_LENGTHS), np.int32)
    pages, starts = np.arange(pages_for(len(tokens)), dtype=np.int32), np.cumsum([0, *_LENGTHS]).tolist()
    for share in 1, 0.7, 0.4:
        with _with_cache(ctx, artifact, share) as (executor, _):
            for start, length in zip(starts, _LENGTHS, strict=False):
                executor.run(Step((Chunk(tokens[start : start + length], start, pages, SamplingMetadata()),)))
                found.setdefault(f"a cache of {share:.0%}", []).append(executor.logits(0))
    yield compare_bits("smaller caches against a whole one", found.pop("a cache of 100%"), found)
