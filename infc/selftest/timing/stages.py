"""Times the stages that have several devices: joined cards, and a card with an expert cache beside the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from infc.artifact.step import Step
from infc.bench.steps import fill_caches, synthetic_step
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.runtime.executor.local import LocalExecutor
from infc.selftest.fixtures.artifacts import RepeatedLayers, open_executor
from infc.selftest.tasks import SpeedFigure, StepShape, TaskContext, best_seconds
from infc.targets.catalog import target_flag, targets_of
from infc.targets.experts import ExpertSizes


def steps(ctx: TaskContext, cache_shares: Sequence[float | None] = (None,)) -> Iterator[SpeedFigure]:
    """Whole steps, with each size of the expert cache if there is one. Random weights route worse than real ones."""
    artifact = RepeatedLayers(ctx.artifact)
    program, shapes = artifact.manifest.program, ctx.sizes.steps
    layers, pages = (
        (0, len(program.layers)),
        max(shape.streams * pages_for(shape.context) for shape in shapes),
    )
    streams = max(shape.streams for shape in shapes)
    options = {"max_batch": streams, "context": -(-pages // streams) * PAGE_TOKENS}
    title = f"{len(program.layers)} layers on {target_flag(targets_of(artifact.manifest))}"
    for share in cache_shares:
        size = None if share is None else int(share * ExpertSizes.of(program, layers).whole_cache)
        with open_executor(ctx, artifact, expert_cache=size, **options) as executor:
            fill_caches(executor.stages[0], pages, streams)
            for shape in shapes:
                figure = _timed(executor, shape, 10 * ctx.sizes.budget)
                cached = "" if share is None else f", {share:.0%} of the experts cached"
                yield replace(figure, work=f"{title}{cached}, {figure.work}")


def _timed(executor: LocalExecutor, shape: StepShape, budget: float) -> SpeedFigure:
    generator, vocabulary = np.random.default_rng(0), executor.program.model.vocabulary
    chunks, before = synthetic_step(*shape, vocabulary).chunks, executor.expert_statistics()

    def run() -> None:
        tokens = generator.integers(0, vocabulary, (shape.streams, shape.tokens), np.int32)
        executor.run(Step([chunk._replace(tokens=own) for chunk, own in zip(chunks, tokens, strict=True)]))

    seconds, after = best_seconds(run, lambda: None, budget), executor.expert_statistics()
    hits, misses = after.hits - before.hits, after.misses - before.misses
    stage = executor.stages[0]
    through = "RAM" if stage.mailboxes and stage.mailboxes.through_host else "peer memory"
    detail = f"{hits / (hits + misses):.0%} hits" if stage.experts else f"sums through {through}"
    return SpeedFigure("stage", f"{shape.model_work} ({detail})", seconds, rows=shape.rows)
