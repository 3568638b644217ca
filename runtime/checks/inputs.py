"""The random steps and arguments that kernels are checked on."""

from itertools import cycle

import numpy as np

from infc.artifact.step import MAX_FIXED_WORDS, Chunk, SamplingMetadata, Step, heap_words, mask_words
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS, pages_for
from infc.ir.graph import PAGED, SAMPLES, SLOTS, STATES, WINDOW, Function, Type, runs_on_samples, users, walk
from infc.ir.ops.attention import attention_in, cached_slots
from infc.ir.ops.base import OPS, Tensor, Trait, has_trait
from infc.ir.ops.matmul import packed_matmuls
from infc.ir.ops.tables import CHECKED_ROWS
from infc.weights.random_weights import random_weight

_MAX_CONTEXT = 600
_SAMPLINGS = (
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.7, 5, 1.0, 0.0),
    (1.3, 0, 0.3, 0.0),
    (1.0, 0, 1.0, 0.2),
    (0.8, 20, 0.6, 0.01),
)
"""Temperature, top-k, top-p and min-p."""


def random_step(function: Function, rows: int, max_context: int, vocabulary: int) -> Step:
    """A ragged batch of decodes, fresh prompts and continued prompts, over shuffled pages."""
    generator = np.random.default_rng(rows)
    by_sample = runs_on_samples(function)
    # An indexer has a choice only past its budget.
    budget = sum(op.result.type.size for op in function.ops if op.kind == "select_tokens")
    longest = min(max_context, _MAX_CONTEXT + budget)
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
    return Step(tuple(_with_state(function, index, chunk) for index, chunk in enumerate(chunks)))


def _sampling(
    generator: "np.random.Generator", index: int, vocabulary: int, masked: bool
) -> SamplingMetadata:
    count = min(vocabulary // 2, 30) * (index % 2 == 0)
    adjusted = generator.permutation(vocabulary)[:count].astype(np.int32)
    penalties, biases = generator.uniform([[0.8], [-3.0]], [[1.5], [3.0]], (2, count)).astype(np.float32)
    key = int(generator.integers(2**32)), int(generator.integers(2**32))
    # One token in four is allowed, so a kernel that ignores the mask seldom chooses the same.
    mask = np.bitwise_and(*generator.integers(-(2**31), 2**31, (2, mask_words(vocabulary)), np.int32)) | 1
    settings = _SAMPLINGS[index % len(_SAMPLINGS)]
    return SamplingMetadata(*settings, key, adjusted, penalties, biases, mask if masked else None)


def _with_state(function: Function, index: int, chunk: Chunk) -> Chunk:
    """Give a chunk an adapter, window pages that lack the old ones, and states to save in place and elsewhere."""
    [op], window = function.ops, None
    if any(value.type.axis == WINDOW for value in (*function.parameters, *function.results)):
        size = (attention_in(op) or op).attributes.get("window", 1)
        skipped = max(0, chunk.first_position + 1 - size) // PAGE_TOKENS
        window = skipped, np.roll(chunk.pages, 1)[skipped:]
    saves = [(chunk.end, 3 * index + index % 3 // 2)]
    if len(chunk.tokens) > 1:
        saves.append((chunk.first_position + 1, 3 * index + 2))
    tables = (each.operands[0].type.shape[0] for each in op.body if each.attributes.get("by") == "adapters")
    adapter = (index + 1) % min(tables, default=1)
    return chunk._replace(adapter=adapter, window=window, state=3 * index, saves=saves)


def step_table(step: Step) -> np.ndarray:
    """Words that the step does not fill are far out of range, and the table ends where a step's copy does."""
    pages = sum(len(chunk.pages) for chunk in step.chunks)
    adjusted = sum(len(each.adjusted) for each in step.samplings)
    masks = sum(len(each.mask) for each in step.samplings if each.mask is not None)
    table = np.full(MAX_FIXED_WORDS + heap_words(2 * pages, 1, adjusted, masks), 0x7F7F7F7F, np.int32)
    return table[: step.encode(table, windows=True, states=True)]


def axis_length(axis: str | None, step: Step) -> int:
    """The rows that an argument needs along its leading axis. There is one state to spare."""
    if axis in PAGED:
        return (max(int(max(chunk.pages)) for chunk in step.chunks) + 1) * PAGE_TOKENS
    if axis == STATES:
        return 2 + max(slot for chunk in step.chunks for _, slot in ((0, chunk.state), *chunk.saves))
    return len(step.samplings if axis == SAMPLES else step.tokens)


def random_cache(type: Type, step: Step, seed: int) -> np.ndarray:
    """A cache that one kernel writes and then reads. The slots that it has to write are NaN, as unused ones are."""
    cache = np.full((axis_length(SLOTS, step), *type.shape), np.nan, np.float32)
    generator = np.random.default_rng(seed)
    for chunk in step.chunks:
        old = cached_slots(chunk, type)[: -len(chunk.tokens)]
        values = generator.standard_normal((len(old), *type.shape), np.float32)
        cache[old] = CACHE_FORMATS[type.dtype].rounded(values)
    return cache


def random_input(function: Function, index: int, rows: int, scale: float, int8_activations: bool) -> Tensor:
    """One of a kernel's parameters: normal noise, unless the definition of an op that reads it says otherwise."""
    value, generator = function.parameters[index], np.random.default_rng(index)
    type = value.type
    shape = (rows, *type.shape) if type.axis else type.shape
    for op in users(walk(function.ops)).get(value, ()):
        if (own := OPS[op.kind].random_operand(op, op.operands.index(value), shape, generator)) is not None:
            return own.astype(np.int32 if type.dtype == "i32" else np.float32)
    if type.axis is None and has_trait(function.ops[0], Trait.READS_FEW_ROWS):
        return random_weight("table", type.weight_format, (min(CHECKED_ROWS, shape[0]), shape[1]))
    if type.axis is None:
        return random_weight(f"input{index}", type.weight_format, type.shape or (1,))
    values = generator.standard_normal(shape, np.float32)
    if int8_activations and type.shape and packed_matmuls(function.ops):
        # Runs of unequal size reach every shift of the activations' scale.
        values *= np.float32(0.5) ** (np.arange(type.shape[-1]) // 32 % 5).astype(np.float32)
    return CACHE_FORMATS[type.dtype].rounded(values) if type.axis in PAGED else values * np.float32(scale)
