"""The random steps and arguments that kernels are tried on."""

from itertools import cycle

import numpy as np

from infc.artifact.step import Chunk, SamplingMetadata, Step, mask_words
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS, pages_for
from infc.formats.packing import PackedMatrix
from infc.ir.graph import PAGED, WINDOW, Function, Value, runs_on_samples, users, walk
from infc.ir.ops.attention import attention_in
from infc.ir.ops.base import OPS
from infc.weights.random_weights import random_weight

_LONGEST_CONTEXT = 600


def random_step(function: Function, rows: int, max_context: int, vocabulary: int) -> Step:
    """A ragged batch of decodes, fresh prompts and continued prompts, over shuffled pages."""
    generator = np.random.default_rng(rows)
    by_sample = runs_on_samples(function)
    longest = min(max_context, _LONGEST_CONTEXT)
    shapes = cycle([(1, longest), (max(2, rows // 2), longest // 2 + 3), (1, 1), (3, 3), (rows, rows + 21)])
    spans: list[tuple[int, int]] = []
    while left := rows - (len(spans) if by_sample else sum(length for length, _ in spans)):
        length, end = (1 + len(spans) % 2, 2) if by_sample else next(shapes)
        length = min(length, longest, length if by_sample else left)
        spans.append((length, min(max(end, length), longest)))
    counts = [pages_for(end) for _, end in spans]
    pages = np.split(generator.permutation(sum(counts) + 1).astype(np.int32), np.cumsum(counts))
    chunks = (
        Chunk(
            generator.integers(0, vocabulary, length, np.int32),
            end - length,
            own,
            _sampling(generator, index, vocabulary, by_sample and (index + rows) % 4 < 2),
        )
        for index, ((length, end), own) in enumerate(zip(spans, pages, strict=False))
    )
    return Step(tuple(_with_tail(function, index, chunk) for index, chunk in enumerate(chunks)))


def _sampling(generator: np.random.Generator, index: int, vocabulary: int, masked: bool) -> SamplingMetadata:
    settings = [
        (0.0, 0, 1.0, 0.0),
        (1.0, 0, 1.0, 0.0),
        (0.7, 5, 1.0, 0.0),
        (1.3, 0, 0.3, 0.0),
        (1.0, 0, 1.0, 0.2),
        (0.8, 20, 0.6, 0.01),
    ]
    adjusted = generator.permutation(vocabulary)[: min(vocabulary // 2, 30) * (index % 2 == 0)].astype(
        np.int32
    )
    penalties, biases = generator.uniform([[0.8], [-3.0]], [[1.5], [3.0]], (2, len(adjusted))).astype(
        np.float32
    )
    key = int(generator.integers(2**32)), int(generator.integers(2**32))
    # One token in four is allowed, so a kernel that ignores the mask seldom chooses the same.
    mask = np.bitwise_and(*generator.integers(-(2**31), 2**31, (2, mask_words(vocabulary)), np.int32)) | 1
    return SamplingMetadata(
        *settings[index % len(settings)], key, adjusted, penalties, biases, mask if masked else None
    )


def _with_tail(function: Function, index: int, chunk: Chunk) -> Chunk:
    """A window has other pages, and no old ones. States are saved in place, beside it, and in mid-chunk."""
    [op], window = function.ops, None
    if any(value.type.axis == WINDOW for value in (*function.parameters, *function.results)):
        skipped = (
            max(0, chunk.first_position + 1 - (attention_in(op) or op).attributes.get("window", 1))
            // PAGE_TOKENS
        )
        window = skipped, np.roll(chunk.pages, 1)[skipped:]
    saves = [(chunk.end, 3 * index + index % 3 // 2)] + [(chunk.first_position + 1, 3 * index + 2)] * (
        len(chunk.tokens) > 1
    )
    tables = (
        inner.operands[0].type.shape[0] for inner in op.body if inner.attributes.get("by") == "adapters"
    )
    return chunk._replace(
        adapter=(index + 1) % min(tables, default=1), window=window, state=3 * index, saves=saves
    )


def random_cache(cache: Value, step: Step, slots: int, seed: int) -> np.ndarray:
    """For a cache that one kernel writes and then reads. The slots that it has to write are NaN, as unused ones are."""
    type, in_window = cache.type, cache.type.axis == WINDOW
    past, generator = np.full((slots, *type.shape), np.nan, np.float32), np.random.default_rng(seed)
    for chunk in step.chunks:
        first = chunk.window[0] * PAGE_TOKENS if in_window and chunk.window else 0
        old = chunk.slots(first, in_window)[: chunk.first_position - first]
        values = generator.standard_normal((len(old), *type.shape), np.float32)
        past[old] = CACHE_FORMATS[type.dtype].rounded(values)
    return past


def random_input(
    function: Function, index: int, rows: int, scale: float, on_card: bool
) -> PackedMatrix | np.ndarray:
    """For one of a kernel's parameters."""
    value, generator = function.parameters[index], np.random.default_rng(index)
    type = value.type
    shape = (rows, *type.shape) if type.axis else type.shape
    for op in users(walk(function.ops)).get(value, ()):
        if (own := OPS[op.kind].random_operand(op, op.operands.index(value), shape, generator)) is not None:
            return own.astype(np.float32)
    if type.axis is None:
        return random_weight(f"input{index}", type.weight_format, type.shape or (1,))
    values = generator.standard_normal(shape, np.float32)
    if function.ops[0].kind == "linear" and not on_card and type.shape:
        # Runs of unequal size reach every shift of the activations' scale.
        values *= np.float32(0.5) ** (np.arange(type.shape[-1]) // 32 % 5).astype(np.float32)
    return CACHE_FORMATS[type.dtype].rounded(values) if type.axis in PAGED else values * np.float32(scale)
