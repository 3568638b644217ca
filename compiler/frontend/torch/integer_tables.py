"""Fills the buffers of integers that checkpoints hold: the experts of each token id, and the hashes of n-grams."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from infc.compiler.frontend.builder import are_choices
from infc.compiler.frontend.torch.ngrams import HASH_CONSTANTS, hashes_ngrams
from infc.errors import InfcError

TableReader = Callable[[str], np.ndarray | None]
"""Gives a buffer's data by its name. With random weights it gives None."""
_REMEDY = "Use the settings that came with these weights, or download them again."


def fill_integer_tables(model: Any, read: TableReader) -> None:
    for name, module in model.named_modules():
        if hashes_ngrams(module):
            _fill_hashes(name, module, read)
        shape = getattr(model.config, "vocab_size", 0), getattr(module, "top_k", 0)
        for word, buffer in module.named_buffers(recurse=False):
            if hasattr(module, "num_experts") and not buffer.is_floating_point() and buffer.shape == shape:
                _fill_experts(f"{name}.{word}", buffer, module.num_experts, read)


def _fill_experts(name: str, buffer: Any, experts: int, read: TableReader) -> None:
    """With random weights, tokens take the experts in turn."""
    tokens, count = buffer.shape
    if (table := read(name)) is None:
        table = np.arange(tokens * count).reshape(tokens, count) % experts
    if table.shape != (tokens, count) or not are_choices(table, experts):
        raise InfcError(
            f"The tensor {name} should give each of {tokens} tokens {count} different experts from 0 to "
            f"{experts - 1}, but does not. {_REMEDY}"
        )
    buffer.copy_(torch.from_numpy(table.astype(np.int64)))


def _fill_hashes(name: str, module: Any, read: TableReader) -> None:
    multipliers, sizes, offsets = buffers = [getattr(module, word) for word in HASH_CONSTANTS]
    for word, buffer in zip(HASH_CONSTANTS, buffers, strict=True):
        if (table := read(f"{name}.{word}")) is None:
            continue
        if table.shape != buffer.shape or table.dtype.kind not in "iu" or table.astype(np.int64).min() < 0:
            raise InfcError(f"{name}.{word} should be {len(buffer)} whole numbers, none negative. {_REMEDY}")
        buffer.copy_(torch.from_numpy(table.astype(np.int64)))
    if not multipliers.all():
        raise InfcError(f"{name}.{HASH_CONSTANTS[0]} should have no zero. {_REMEDY}")
    rows = len(module.ngram_embedding.weight)
    if sizes.min() < 1 or (offsets > rows - sizes).any():
        raise InfcError(f"The heads of {name} should each have some of its table's {rows:,} rows. {_REMEDY}")
