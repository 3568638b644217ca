"""The cases that compare kernels and whole models with the NumPy evaluator."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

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
    check_kernels,
    kernel_checks,
    kernel_functions,
    worst_of,
)
from infc.runtime.checks.model import LONG_STEPS, check_model
from infc.runtime.devices.base import Cleanup, Device
from infc.runtime.devices.cuda.device import CudaDevice
from infc.runtime.devices.cuda.driver import CudaError
from infc.runtime.devices.registry import Driver, select_platform
from infc.runtime.loading.migration import open_artifact
from infc.selftest.fixtures.artifacts import RepeatedLayers, driver_at, loaded
from infc.selftest.tasks import Check, Skipped, TaskContext
from infc.targets.catalog import targets_of

_SAMPLINGS = (
    (0.7, 40, 0.9, 0.0),
    (1.0, 0, 0.95, 0.0),
    (1.0, 50, 1.0, 0.0),
    (1.3, 0, 1.0, 0.05),
    (0.8, 0, 1.0, 0.0),
)
_ONE_LOGIT = 0.2
"""Of the logits' root mean square: four times what `check_model` allows a whole row that went through bytes."""


@dataclass(frozen=True)
class Result:
    subject: str
    findings: list[CheckResult]


def compared(subject: str, findings: Iterable[CheckResult]) -> Check:
    worst = worst_of(listed := list(findings))
    failures = (
        f"{each.kernel}, {each.rows} rows: {each.error:.1e} of {each.allowed:.1e}"
        for each in listed
        if not each.passed
    )
    summary = f"worst error {worst.error:.1e} of {worst.allowed:.1e} allowed"
    return Check(subject, len(listed), summary, tuple(failures))


def devices_of(artifact: Artifact, driver: Driver | None) -> Iterator[Device]:
    """The cards that it would run on, or each CPU build that this processor can run. The caller closes them."""
    return select_platform(artifact, "auto" if driver else "cpu", driver).open_all(artifact)


def check_artifact(artifact: Artifact, driver: Driver | None) -> Iterator[Result]:
    """The checks of a first load, on each of those devices."""
    for device in devices_of(artifact, driver):
        with Cleanup() as held:
            findings = list(check_kernels(artifact, held.enter_context(closing(device))))
        yield Result(device.name, findings)


def each_trial(
    artifact: Artifact, device: Device, functions: Sequence[Function], held: Cleanup, largest: bool = False
) -> Iterator[KernelCheck]:
    """The log says which one is running, for a process that is killed. `held` gets the device."""
    held.enter_context(closing(device))
    for function in functions:
        sizes = device.check_sizes(function.name)
        if largest:
            cards = artifact.manifest.cards.values()
            sizes.append(max(each.rows[1] for card in cards for each in card.kernels[function.name]) - 1)
        trials = held.enter_context(Cleanup())
        for trial in kernel_checks(artifact, function, device, sizes, trials):
            launches = ", ".join(device.launch_names(function.name, trial.rows))
            print(f"Running {launches} with {trial.rows} rows.", file=sys.stderr, flush=True)
            yield trial
        trials.close()


def kernels(place: TaskContext, part: int = 0, parts: int = 1) -> Iterator[Check]:
    artifact = open_artifact(place.artifact)
    functions = kernel_functions(artifact)[part::parts]
    for device in devices_of(artifact, driver_at(place, artifact)):
        with Cleanup() as held:
            trials = each_trial(artifact, device, functions, held, largest=place.is_real)
            yield compared(f"kernels on {device.name}", (trial.check() for trial in trials))


def kernels_from_ptx(place: TaskContext, ordinal: int) -> Iterator[Check]:
    """The driver compiles an older card's PTX for this one, which tests code for a card that is not here."""
    artifact = open_artifact(place.artifact)
    [target], driver = artifact.manifest.cards, driver_at(place, artifact)
    assert driver
    try:
        device = CudaDevice(driver, driver.cards()[ordinal], artifact, target, from_ptx=True)
    except CudaError as error:
        if error.code not in ("CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "CUDA_ERROR_JIT_COMPILER_NOT_FOUND"):
            raise
        raise Skipped("This driver cannot compile their PTX.") from None
    with Cleanup() as held:
        trials = each_trial(artifact, device, kernel_functions(artifact), held)
        yield compared(f"{target} kernels from PTX on {device.name}", (trial.check() for trial in trials))


def model(place: TaskContext) -> Iterator[Check]:
    artifact = open_artifact(place.artifact)
    with loaded(place, artifact, max_batch=3, context=320) as pipeline:
        findings = [check_model(artifact, pipeline)]
        # The evaluator's whole model does not round activations, and four bits would hide any fault.
        if artifact.manifest.activation_bits > 4:
            findings.append(check_model(artifact, pipeline, LONG_STEPS))
        yield compared(f"end to end on {','.join(map(str, targets_of(artifact.manifest)))}", findings)


def sampling(place: TaskContext) -> Iterator[Check]:
    """Each token must be the one that the definition of `sample` draws from the device's own logits."""
    artifact, generator = RepeatedLayers(place.artifact), np.random.default_rng(0)
    failures, total, unlikely = [], 0, 0
    with loaded(place, artifact, context=PAGE_TOKENS) as pipeline:
        for rows in (1, 1, 1, 1, 1, 16, MAX_SEQUENCES) if place.is_real else (1, 11):
            tokens = generator.integers(0, artifact.manifest.model.vocabulary, (rows, 1), np.int32)
            hows = [
                SamplingMetadata(*_SAMPLINGS[(total + row) % len(_SAMPLINGS)], (total, row))
                for row in range(rows)
            ]
            chunks = (
                Chunk(tokens[row], 0, np.array([row], np.int32), hows[row], state=row) for row in range(rows)
            )
            for row, token in enumerate(pipeline.run(Step(tuple(chunks)))):
                logits = pipeline.logits(row)
                unlikely += token != logits.argmax()
                if token != (expected := sample(logits, hows[row])) or token < 0:
                    failures.append(
                        f"row {row} of {rows} with {hows[row][:4]}: token {token}, not {expected}"
                    )
            total += rows
    summary = f"{total - len(failures)} of {total} tokens as defined, and {unlikely} not the likeliest"
    yield Check("temperature, top-k, top-p and min-p", total, summary, tuple(failures))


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


def engine(place: TaskContext) -> Iterator[Check]:
    """Requests go through the real engine together, with the artifact's draft if it has one."""
    from infc.runtime.engine import Engine

    artifact = open_artifact(place.artifact)
    manifest, requests = artifact.manifest, engine_requests(artifact.manifest.model.vocabulary)
    with Engine(
        artifact.path,
        driver=driver_at(place, artifact),
        max_batch=3,
        speculate="draft" if manifest.draft else "off",
    ) as running:
        answers = [running.generate(**requests[0]), *running.generate_batch(requests)]  # type: ignore[arg-type]
    module, findings, drafted = parse_module(artifact.read(MODEL_IR).decode()), [], 0
    weights = {name: artifact.weight(name) for name in manifest.program.weights}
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
        findings.append(CheckResult("the answer's logprobs", len(tokens), float(error), _ONE_LOGIT))
    yield compared("four answers of the engine", findings)
    if manifest.draft:
        yield Check("drafts", 1, f"{drafted} tokens drafted", () if drafted else ("nothing was drafted",))
