"""The cases that compare kernels and whole models with the NumPy evaluator."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from infc.artifact.layout import MODEL_IR
from infc.artifact.reader import Artifact
from infc.artifact.step import MAX_SEQUENCES, Chunk, SamplingMetadata, Step
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.ir.evaluator import Evaluator
from infc.ir.graph import Function
from infc.ir.ops.sampling import sample
from infc.ir.parser import parse_module
from infc.runtime.checks.kernels import (
    CheckResult,
    KernelCheck,
    kernel_checks,
    kernel_functions,
    worst_of,
)
from infc.runtime.checks.model import LONG_STEPS, check_model
from infc.runtime.devices.base import Cleanup, Device
from infc.runtime.devices.registry import Driver, select_platform
from infc.runtime.loading.migration import open_artifact
from infc.selftest.fixtures.artifacts import RepeatedLayers, driver_for, open_executor
from infc.selftest.tasks import CheckSummary, TaskContext
from infc.targets.catalog import targets_of
from infc.weights.loader import load_weight

_SAMPLINGS = (
    (0.7, 40, 0.9, 0.0),
    (1.0, 0, 0.95, 0.0),
    (1.0, 50, 1.0, 0.0),
    (1.3, 0, 1.0, 0.05),
    (0.8, 0, 1.0, 0.0),
)
_LOGIT_TOLERANCE = 0.2
"""The error allowed in one logit, as a share of their root mean square. `check_model` allows a row a quarter of it."""


def summarize(subject: str, results: Iterable[CheckResult]) -> CheckSummary:
    worst = worst_of(listed := list(results))
    failures = (
        f"{each.kernel}, {each.rows} rows: {each.error:.1e} of {each.allowed:.1e}"
        for each in listed
        if not each.passed
    )
    summary = f"worst error {worst.error:.1e} of {worst.allowed:.1e} allowed"
    return CheckSummary(subject, len(listed), summary, tuple(failures))


def devices_of(artifact: Artifact, driver: Driver | None) -> Iterator[Device]:
    """The cards that it would run on, or each CPU build that this processor can run. The caller closes them."""
    return select_platform(artifact, "auto" if driver else "cpu", driver).open_all(artifact)


def each_check(
    artifact: Artifact, device: Device, functions: Sequence[Function], held: Cleanup, largest: bool = False
) -> Iterator[KernelCheck]:
    """Each kernel's check at each step size. It logs them, so that a killed process shows where it was."""
    held.enter_context(closing(device))
    for function in functions:
        sizes = device.check_sizes(function.name)
        if largest:
            cards = artifact.manifest.cards.values()
            sizes.append(max(each.rows[1] for card in cards for each in card.kernels[function.name]) - 1)
        buffers = held.enter_context(Cleanup())
        for check in kernel_checks(artifact, function, device, sizes, buffers):
            launches = ", ".join(device.launch_names(function.name, check.rows))
            print(f"Running {launches} with {check.rows} rows.", file=sys.stderr, flush=True)
            yield check
        buffers.close()


def kernels(ctx: TaskContext, part: int = 0, parts: int = 1) -> Iterator[CheckSummary]:
    """Checks every kernel of the artifact, or one of some equal parts of them."""
    artifact = open_artifact(ctx.artifact)
    functions = kernel_functions(artifact)[part::parts]
    for device in devices_of(artifact, driver_for(ctx, artifact)):
        with Cleanup() as held:
            checks = each_check(artifact, device, functions, held, largest=ctx.is_real)
            yield summarize(f"kernels on {device.name}", (check.check() for check in checks))


def model(ctx: TaskContext) -> Iterator[CheckSummary]:
    """Checks the logits of whole steps."""
    artifact = open_artifact(ctx.artifact)
    with open_executor(ctx, artifact, max_batch=3, context=320) as executor:
        results = [check_model(artifact, executor)]
        # The evaluator's whole model does not round activations, and four bits would hide any fault.
        if artifact.manifest.activation_bits > 4:
            results.append(check_model(artifact, executor, LONG_STEPS))
        yield summarize(f"end to end on {','.join(map(str, targets_of(artifact.manifest)))}", results)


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


def engine_requests(vocabulary: int) -> list[dict[str, object]]:
    """A long prompt, one that shares its first pages, and a short one: greedy, and at temperature."""
    prompt = np.random.default_rng(0).integers(3, vocabulary, 150).tolist()
    common = {"max_tokens": 6, "ignore_eos": True, "logprobs": True}
    return [
        {"prompt": prompt, **common},
        {
            "prompt": prompt[:32] + prompt[:5],
            "temperature": 0.9,
            "top_k": 20,
            "top_p": 0.9,
            "seed": 1,
            **common,
        },
        {"prompt": prompt[-3:], **common},
    ]


def engine(ctx: TaskContext) -> Iterator[CheckSummary]:
    """Checks the logprobs of requests that go through the engine together, with its draft if it has one."""
    from infc.runtime.engine import Engine

    artifact = open_artifact(ctx.artifact)
    manifest, requests = artifact.manifest, engine_requests(artifact.manifest.model.vocabulary)
    with Engine(
        artifact.path,
        driver=driver_for(ctx, artifact),
        max_batch=3,
        speculate="draft" if manifest.draft else "off",
    ) as running:
        answers = [running.generate(**requests[0]), *running.generate_batch(requests)]  # type: ignore[arg-type]
    module, results, drafted = parse_module(artifact.read(MODEL_IR).decode()), [], 0
    weights = {name: load_weight(artifact, name) for name in manifest.program.weights}
    for request, answer in zip([requests[0], *requests], answers, strict=True):
        if isinstance(answer, Exception):
            raise answer
        chosen, drafted = answer.token_ids, drafted + answer.usage.drafted_tokens
        tokens = np.array([*request["prompt"], *chosen[:-1]], np.int32)  # type: ignore[misc]
        pages = np.arange(pages_for(len(tokens)), dtype=np.int32)
        step = Step((Chunk(tokens, 0, pages, SamplingMetadata(), [SamplingMetadata()] * (len(chosen) - 1)),))
        logits = Evaluator(lambda op: weights[op["name"]], len(pages) * PAGE_TOKENS).run(module, step)[1]
        own = logits[range(len(chosen)), chosen]
        errors = np.abs(
            own - np.logaddexp.reduce(logits, 1) - [each.logprob for each in answer.logprobs or ()]
        )
        shortfalls = (logits.max(1) - own) * ("temperature" not in request)
        error = np.maximum(errors, shortfalls).max() / np.sqrt(np.mean(logits**2))
        results.append(CheckResult("the answer's logprobs", len(tokens), float(error), _LOGIT_TOLERANCE))
    yield summarize("four answers of the engine", results)
    if manifest.draft:
        yield CheckSummary(
            "drafts", 1, f"{drafted} tokens drafted", () if drafted else ("nothing was drafted",)
        )
