"""The cases that run whole models: against the NumPy evaluator, or in two ways that must give the same bits."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from infc.artifact.layout import MODEL_IR
from infc.artifact.reader import Artifact
from infc.artifact.step import MAX_SEQUENCES, Chunk, SamplingMetadata, Step
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.ir.evaluator import Evaluator
from infc.ir.ops.sampling import sample
from infc.ir.parser import parse_module
from infc.runtime.checks.kernels import CheckResult
from infc.runtime.checks.model import LONG_STEPS, check_model
from infc.runtime.engine import Engine
from infc.runtime.loading.migration import open_artifact
from infc.runtime.requests.outputs import Completion
from infc.selftest.checks.kernels import summarize
from infc.selftest.fixtures.artifacts import RepeatedLayers, driver_for, open_executor
from infc.selftest.tasks import CheckSummary, TaskContext
from infc.targets.catalog import target_flag, targets_of
from infc.weights.loader import load_weight

_CONTEXT = 150
_CHUNKS = (150,), (149, 1), (70, 64, 16), (130, 13, 4, 2, 1), (1, 2, 3, 7, 17, 120)
_SAMPLINGS = (
    (0.7, 40, 0.9, 0.0),
    (1.0, 0, 0.95, 0.0),
    (1.0, 50, 1.0, 0.0),
    (1.3, 0, 1.0, 0.05),
    (0.8, 0, 1.0, 0.0),
)
_LOGIT_TOLERANCE = 0.2
"""The error allowed in one logit, as a share of their root mean square. `check_model` allows a row a quarter of it."""


def model(ctx: TaskContext) -> Iterator[CheckSummary]:
    """Checks the logits of whole steps."""
    artifact = open_artifact(ctx.artifact)
    with open_executor(ctx, artifact, max_batch=3, context=320) as executor:
        results = [check_model(artifact, executor)]
        # The evaluator's whole model does not round activations, and four bits would hide any fault.
        if artifact.manifest.activation_bits > 4:
            results.append(check_model(artifact, executor, LONG_STEPS))
        yield summarize(f"end to end on {target_flag(targets_of(artifact.manifest))}", results)


def sampling(ctx: TaskContext) -> Iterator[CheckSummary]:
    """Each token must be the one that the definition of `sample` draws from the device's own logits."""
    artifact, generator = RepeatedLayers(ctx.artifact), np.random.default_rng(0)
    failures, total, unlikely = [], 0, 0
    with open_executor(ctx, artifact, context=PAGE_TOKENS) as executor:
        for rows in (1, 1, 1, 1, 1, 16, MAX_SEQUENCES) if ctx.is_real else (1, 11):
            tokens = generator.integers(0, artifact.manifest.model.vocabulary, (rows, 1), np.int32)
            samplings = [
                SamplingMetadata(*_SAMPLINGS[(total + row) % len(_SAMPLINGS)], (total, row))
                for row in range(rows)
            ]
            chunks = (
                Chunk(tokens[row], 0, np.array([row], np.int32), samplings[row], state=row)
                for row in range(rows)
            )
            for row, token in enumerate(executor.run(Step(tuple(chunks)))):
                logits = executor.logits(row)
                unlikely += token != logits.argmax()
                if token != (expected := sample(logits, samplings[row])) or token < 0:
                    failures.append(
                        f"row {row} of {rows} with {samplings[row][:4]}: token {token}, not {expected}"
                    )
            total += rows
    summary = f"{total - len(failures)} of {total} tokens as defined, and {unlikely} not the likeliest"
    yield CheckSummary("temperature, top-k, top-p and min-p", total, summary, tuple(failures))


def engine_requests(vocabulary: int) -> list[dict[str, Any]]:
    """A long prompt, one that shares its first pages, and a short one: greedy, and at temperature."""
    prompt = np.random.default_rng(0).integers(3, vocabulary, 150).tolist()
    common = {"max_tokens": 6, "ignore_eos": True, "logprobs": True}
    sampled = {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "seed": 1}
    return [
        {"prompt": prompt, **common},
        {"prompt": prompt[:32] + prompt[:5], **sampled, **common},
        {"prompt": prompt[-3:], **common},
    ]


def engine(ctx: TaskContext) -> Iterator[CheckSummary]:
    """Checks the logprobs of requests that go through the engine together, with its draft if it has one."""
    artifact = open_artifact(ctx.artifact)
    manifest, requests = artifact.manifest, engine_requests(artifact.manifest.model.vocabulary)
    driver = driver_for(ctx, artifact)
    with Engine(
        artifact.path, driver=driver, max_batch=3, speculate="draft" if manifest.draft else "off"
    ) as running:
        answers = [running.generate(**requests[0]), *running.generate_batch(requests)]
    module, results, drafted = parse_module(artifact.read(MODEL_IR).decode()), [], 0
    weights = {name: load_weight(artifact, name) for name in manifest.program.weights}
    for request, answer in zip([requests[0], *requests], answers, strict=True):
        if isinstance(answer, Exception):
            raise answer
        chosen, drafted = answer.token_ids, drafted + answer.usage.drafted_tokens
        tokens = np.array([*request["prompt"], *chosen[:-1]], np.int32)
        pages = np.arange(pages_for(len(tokens)), dtype=np.int32)
        step = Step((Chunk(tokens, 0, pages, SamplingMetadata(), [SamplingMetadata()] * (len(chosen) - 1)),))
        logits = Evaluator(lambda op: weights[op["name"]], len(pages) * PAGE_TOKENS).run(module, step)[1]
        own = logits[range(len(chosen)), chosen]
        logprobs = [each.logprob for each in answer.logprobs or ()]
        errors = np.abs(own - np.logaddexp.reduce(logits, 1) - logprobs)
        shortfalls = (logits.max(1) - own) * ("temperature" not in request)
        error = np.maximum(errors, shortfalls).max() / np.sqrt(np.mean(logits**2))
        results.append(CheckResult("the answer's logprobs", len(tokens), float(error), _LOGIT_TOLERANCE))
    yield summarize("four answers of the engine", results)
    if manifest.draft:
        failures = () if drafted else ("nothing was drafted",)
        yield CheckSummary("drafts", 1, f"{drafted} tokens drafted", failures)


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
    summary = f"{count - len(failures)} of {count} steps have equal bits"
    return CheckSummary(subject, count, summary, tuple(failures))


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
                chunk = Chunk(tokens[end - length : end], end - length, own, SamplingMetadata())
                executor.run(Step((*beside, chunk)))
            found[f"chunks of {lengths}"] = [executor.logits(0)]
    yield compare_bits("every step size", found.pop(f"chunks of {_CHUNKS[0]}"), found)


def drafts(ctx: TaskContext) -> Iterator[CheckSummary]:
    """On a deterministic artifact, neither drafts nor a batch may change an answer."""
    artifact = Artifact(ctx.artifact)
    driver, requests = driver_for(ctx, artifact), engine_requests(artifact.manifest.model.vocabulary)[1:]
    with Engine(artifact.path, driver=driver, max_batch=1, speculate="off") as engine:
        expected = [engine.generate(**fields) for fields in requests]
    with Engine(artifact.path, driver=driver, max_batch=2, speculate="draft") as engine:
        answers = [each for each in engine.generate_batch(requests) if isinstance(each, Completion)]
    failures = [
        f"tokens {own.token_ids} or their logprobs are not those of {wanted.token_ids}"
        for own, wanted in zip(answers, expected, strict=True)
        if (own.token_ids, own.logprobs) != (wanted.token_ids, wanted.logprobs)
    ]
    drafted = sum(each.usage.drafted_tokens for each in answers)
    accepted = sum(each.usage.accepted_tokens for each in answers)
    is_own_draft = not any(program.borrowed for program in artifact.manifest.programs.values())
    if not drafted or (is_own_draft and accepted < drafted):
        failures.append("a model must draft, and must accept all that it drafts for itself")
    summary = f"{accepted} of {drafted} drafted tokens accepted"
    yield CheckSummary("drafts and a batch against neither", len(answers) + 1, summary, tuple(failures))
