"""The cases in which two ways to run a model must give the same bits."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.formats.kv_cache import pages_for
from infc.runtime.engine import Engine
from infc.runtime.requests.outputs import Completion
from infc.selftest.checks.correctness import engine_requests
from infc.selftest.fixtures.artifacts import driver_for, open_executor
from infc.selftest.tasks import CheckSummary, TaskContext

_CONTEXT = 150
_CHUNKS = (150,), (149, 1), (70, 64, 16), (130, 13, 4, 2, 1), (1, 2, 3, 7, 17, 120)


def compare_bits(
    subject: str, expected: list[np.ndarray], others: dict[str, list[np.ndarray]]
) -> CheckSummary:
    """Compares the logits of some runs with the expected ones, bit for bit. NaN equals nothing, so it fails."""
    failures = [
        f"{name}, step {index + 1}: a logit differs by {np.abs(own - wanted).max():.1e}"
        for name, listed in others.items()
        for index, (own, wanted) in enumerate(zip(listed, expected, strict=True))
        if not np.array_equal(own, wanted)
    ]
    count = len(others) * len(expected)
    return CheckSummary(
        subject, count, f"{count - len(failures)} of {count} steps have equal bits", tuple(failures)
    )


def deterministic(ctx: TaskContext) -> Iterator[CheckSummary]:
    """Compares prefills of one prompt in chunks of every tile class, alone and beside another."""
    artifact = Artifact(ctx.artifact)
    tokens = np.random.default_rng(0).integers(0, artifact.manifest.model.vocabulary, _CONTEXT, np.int32)
    own, others = np.arange(2 * pages_for(_CONTEXT), dtype=np.int32).reshape(2, -1)
    found = {}
    with open_executor(ctx, artifact, max_batch=2, context=_CONTEXT) as executor:
        for number, lengths in enumerate(_CHUNKS):
            beside = (Chunk(tokens[-5:], 0, others, state=1),) * (number % 2)
            for end, length in zip(accumulate(lengths), lengths, strict=True):
                executor.run(
                    Step((*beside, Chunk(tokens[end - length : end], end - length, own, SamplingMetadata())))
                )
            found[f"chunks of {lengths}"] = [executor.logits(0)]
    yield compare_bits("every step size", found.pop(f"chunks of {_CHUNKS[0]}"), found)


def drafts(ctx: TaskContext) -> Iterator[CheckSummary]:
    """On a deterministic artifact, neither drafts nor a batch may change an answer."""
    artifact = Artifact(ctx.artifact)
    driver, requests = driver_for(ctx, artifact), engine_requests(artifact.manifest.model.vocabulary)[1:]
    with Engine(artifact.path, driver=driver, max_batch=1, speculate="off") as engine:
        expected = [engine.generate(**fields) for fields in requests]  # type: ignore[arg-type]
    with Engine(artifact.path, driver=driver, max_batch=2, speculate="draft") as engine:
        answers = [each for each in engine.generate_batch(requests) if isinstance(each, Completion)]
    failures = [
        f"tokens {own.token_ids} or their logprobs are not those of {wanted.token_ids}"
        for own, wanted in zip(answers, expected, strict=True)
        if (own.token_ids, own.logprobs) != (wanted.token_ids, wanted.logprobs)
    ]
    drafted, accepted = (
        sum(getattr(each.usage, f"{kind}_tokens") for each in answers) for kind in ("drafted", "accepted")
    )
    is_own_draft = not any(program.borrowed for program in artifact.manifest.programs.values())
    if not drafted or (is_own_draft and accepted < drafted):
        failures.append("a model must draft, and must accept all that it drafts for itself")
    summary = f"{accepted} of {drafted} drafted tokens accepted"
    yield CheckSummary("drafts and a batch against neither", len(answers) + 1, summary, tuple(failures))
