"""Runs a whole model through a pipeline, and compares its logits with the IR evaluator's."""

import numpy as np

from infc.artifact.layout import MODEL_IR
from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.formats.arithmetic import ARITHMETIC_BITS
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.formats.weights import FORMATS, QuantizedFormat
from infc.ir.evaluator import Evaluator
from infc.ir.parser import parse_module
from infc.ir.rounding import round_to_int8_blocks
from infc.runtime.checks.kernels import CheckResult
from infc.runtime.executor.local import LocalExecutor

RAGGED_STEPS = ((21, 3, 0), (1, 14, 5), (1, 1, 1))
"""How far each of three sequences advances in each step: prompts, a mixed batch, then decodes."""
LONG_STEPS = ((140, 3, 0), (1, 0, 0))
"""A prompt in the largest tiles, and then one token alone."""

# The length of a row's error over the length of the row. Where values are rounded to one byte on the
# way, a last-bit difference before the rounding becomes a whole code after it.
_FLOATS, _BYTES = 5e-3, 5e-2
_NARROW_PROMPTS = 1e-1
"""The evaluator does not round a card's narrow prompts. Nine products that are each 1.4% off add 4% to that."""


def check_model(
    artifact: Artifact, pipeline: LocalExecutor, steps: tuple[tuple[int, ...], ...] = RAGGED_STEPS
) -> CheckResult:
    generator, program = np.random.default_rng(0), artifact.manifest.program
    on_cpu = all(stage.device.traits.int8_activations for stage in pipeline.stages)
    counts = [pages_for(sum(lengths)) for lengths in zip(*steps, strict=True)]
    pages = np.split(generator.permutation(sum(counts)).astype(np.int32), np.cumsum(counts))
    module = parse_module(artifact.read(MODEL_IR).decode())
    weights = {name: artifact.weight(name) for name in program.weights}
    rounding = round_to_int8_blocks if on_cpu else None
    evaluator = Evaluator(lambda op: weights[op["name"]], sum(counts) * PAGE_TOKENS, rounding=rounding)

    errors, positions = [], np.zeros(len(counts), int)
    for lengths in steps:
        chunks = (
            Chunk(
                generator.integers(0, artifact.manifest.model.vocabulary, length, np.int32),
                first,
                own,
                SamplingMetadata(),
                state=index,
            )
            for index, (length, first, own) in enumerate(
                zip(lengths, positions.tolist(), pages, strict=False)
            )
            if length
        )
        step, positions = Step(tuple(chunks)), positions + lengths
        tokens = pipeline.run(step)
        for index, expected in enumerate(evaluator.run(module, step)[1]):
            actual = pipeline.logits(index)
            chose_best = tokens[index] == actual.argmax()
            errors.append(
                np.linalg.norm(actual - expected) / np.linalg.norm(expected) if chose_best else np.inf
            )

    narrow_cache = any(cache.format not in ("f16", "f32") for cache in program.caches.values())
    quantized = any(
        isinstance(FORMATS.get(weight.format), QuantizedFormat) for weight in program.weights.values()
    )
    int8_activations = quantized and any(
        device.traits.int8_activations for stage in pipeline.stages for device in stage.devices
    )
    narrow_prompts = not on_cpu and any(
        ARITHMETIC_BITS[launch.arithmetic] < 16 and launch.rows[0] <= max(map(sum, steps))
        for card in artifact.manifest.cards.values()
        for launch in card.launches
    )
    allowed = _NARROW_PROMPTS if narrow_prompts else _BYTES if narrow_cache or int8_activations else _FLOATS
    return CheckResult(
        "whole model", max(map(sum, steps)), float(np.nan_to_num(errors, nan=np.inf).max()), allowed
    )
