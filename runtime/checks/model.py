"""Runs a whole model through an executor, and compares its logits with the IR evaluator's."""

from itertools import product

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
from infc.weights.loader import load_weight

RAGGED_STEPS = ((21, 3, 0), (1, 14, 5), (1, 1, 1))
"""How far each of three sequences advances in each step: prompts, a mixed batch, then decodes."""
LONG_STEPS = ((140, 3, 0), (1, 0, 0))
"""A prompt in the largest tiles, and then one token alone."""

# The length of a row's error over the length of the row. Where values are rounded to one byte on the
# way, a last-bit difference before the rounding becomes a whole code after it.
_FLOATS, _BYTES = 5e-3, 5e-2
_LOW_PRECISION = 1e-1
"""The evaluator does not round as 8-bit tensor cores do. Nine matmuls that are each 1.4% off add 4% to that."""


def check_model(
    artifact: Artifact, executor: LocalExecutor, steps: tuple[tuple[int, ...], ...] = RAGGED_STEPS
) -> CheckResult:
    generator, program = np.random.default_rng(0), artifact.manifest.program
    counts = [pages_for(sum(lengths)) for lengths in zip(*steps, strict=True)]
    pages = np.split(generator.permutation(sum(counts)).astype(np.int32), np.cumsum(counts))
    module = parse_module(artifact.read(MODEL_IR).decode())
    weights = {name: load_weight(artifact, name) for name in program.weights}
    int8_activations = all(stage.device.traits.int8_activations for stage in executor.stages)
    rounding = round_to_int8_blocks if int8_activations else None
    evaluator = Evaluator(lambda op: weights[op["name"]], sum(counts) * PAGE_TOKENS, rounding=rounding)

    errors, positions = [], [0] * len(counts)
    for lengths in steps:
        chunks = []
        for index, length in enumerate(lengths):
            if length:
                tokens = generator.integers(0, program.model.vocabulary, length, np.int32)
                chunks.append(Chunk(tokens, positions[index], pages[index], SamplingMetadata(), state=index))
                positions[index] += length
        chosen = executor.run(step := Step(chunks))
        for index, expected in enumerate(evaluator.run(module, step)[1]):
            actual = executor.logits(index)
            error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            errors.append(error if chosen[index] == actual.argmax() and not np.isnan(error) else np.inf)
    sizes = [sum(lengths) for lengths in steps]
    return CheckResult("whole model", max(sizes), float(max(errors)), _allowed_error(executor, sizes))


def _allowed_error(executor: LocalExecutor, step_sizes: list[int]) -> float:
    program, stages = executor.program, executor.stages
    arithmetics = {
        rank.device.arithmetic(call.kernel, rows)
        for stage in stages
        for rank in stage.members
        if rank.device.traits.f16_dots
        for call, rows in product(rank.calls, step_sizes)
    }
    if any(ARITHMETIC_BITS[each] < 16 for each in arithmetics):
        return _LOW_PRECISION
    byte_cache = any(cache.format not in ("f16", "f32") for cache in program.caches.values())
    quantized = any(
        isinstance(FORMATS.get(each.format), QuantizedFormat) for each in program.weights.values()
    )
    int8_activations = any(device.traits.int8_activations for stage in stages for device in stage.devices)
    return _BYTES if byte_cache or (quantized and int8_activations) else _FLOATS
