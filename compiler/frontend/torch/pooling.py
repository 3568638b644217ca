"""Stand-ins for the code with which DeepSeek-V4's kind pools blocks of tokens into entries, and chooses among them."""

from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from infc.compiler.frontend.builder import TracedTensor, UntracedValue, first_untraced
from infc.compiler.frontend.torch import sparse
from infc.compiler.frontend.torch.aten.entries import Entries, EntryMask
from infc.compiler.frontend.torch.attention import VisibleEntries
from infc.compiler.frontend.torch.recorder import untraced


def _pool(
    kv: Any, gate: Any, position_bias: Any, attention_mask: Any, overlap_groups: int = 0, **unused: object
) -> tuple[Any, Any, None, None]:
    """For every token, the entry of its block so far, and that block's first position."""
    recorder, (_, tokens, width), block = _get_current_dispatch_mode(), kv.shape, len(position_bias)
    build, shape = recorder.build, (1, tokens, width // (1 + overlap_groups))
    values, gates, biases = operands = list(map(recorder.symbolic, (kv, gate, position_bias)))
    result: TracedTensor | UntracedValue | None = first_untraced(operands)
    if overlap_groups > 1:
        result = untraced("pooling", "reaches back more than one block")
    if result is None:
        kind = "overlapped_pool" if overlap_groups else "pool"
        pooled = build.recurrent(kind, build.rows(values), build.rows(gates), build.traced(biases).value)
        result = TracedTensor(pooled, shape)
    positions = recorder.new_tensor(TracedTensor(build.positions, (1, tokens)), 1, tokens, dtype=torch.long)
    return recorder.new_tensor(result, *shape), positions - positions % block, None, None


def _counts(inputs_embeds: Any, **unused: object) -> Any:
    """With data, the masks that a model makes of these would take hundreds of megabytes."""
    failure = untraced("the count of unpadded tokens", "is used outside pooling")
    return _get_current_dispatch_mode().new_tensor(failure, 1, inputs_embeds.shape[1] + 1, dtype=torch.long)


def _select(scores: Any, attention_mask: Any, budget: int, group_size: int, **unused: object) -> Any:
    """This budget counts blocks."""
    return sparse.select(scores, attention_mask, budget * group_size, group_size)


def _mask(topk_indices: Any, kv_length: int) -> Any:
    recorder = _get_current_dispatch_mode()
    chosen, shape = recorder.symbolic(topk_indices), (1, recorder.build.tokens, kv_length)
    mask = first_untraced([chosen]) or untraced("attention", "chooses entries in its own way")
    if isinstance(chosen, sparse.SelectedTokens):
        visible = VisibleEntries(chosen.selection.block, chosen.selection.positions)
        return recorder.new_tensor(EntryMask(shape, visible), *shape, dtype=torch.bool)
    return recorder.new_tensor(mask, *shape, dtype=torch.bool)


STAND_INS = {
    "compress_kv": _pool,
    "create_compression_mask": _counts,
    "select_compression_indices": _select,
    "build_selection_mask": _mask,
}
"""These hold in a model's file that has them all. Other files mean something else by some of the names."""


def is_compressor(module: Any) -> bool:
    return hasattr(module, "compress_rate") and hasattr(module, "indexer")


def mark_entries(module: Any, args: tuple, outputs: tuple[Any, Any]) -> tuple[Any, Any]:
    """A hook on a compressor, which gives entries and their mask. With no indexer, every whole block is seen."""
    recorder, (entries, mask) = _get_current_dispatch_mode(), outputs
    build, pooled = recorder.build, recorder.symbolic(entries)
    if not isinstance(pooled, UntracedValue):
        value = build.reshape(build.traced(pooled), pooled.shape[1::2])
        entries = recorder.new_tensor(Entries(pooled.shape, value), *pooled.shape)
    if module.indexer is None:
        every = EntryMask(tuple(mask.shape), VisibleEntries(module.compress_rate))
        mask = recorder.new_tensor(every, *mask.shape, dtype=torch.bool)
    return entries, mask
