"""Stand-ins for the functions with which transformers' sparse attention pools keys and chooses tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from infc.compiler.frontend.builder import PartialValue, UntracedValue
from infc.compiler.frontend.torch.aten.indexer import IndexScores
from infc.compiler.frontend.torch.aten.products import MAX_TAPS
from infc.compiler.frontend.torch.attention import CausalMask, Selection
from infc.compiler.frontend.torch.recorder import untraced

_MAX_HEADS, _MAX_WIDTH = 64, 256


@dataclass(frozen=True)
class SelectedTokens(PartialValue):
    selection: Selection
    problem = "computes with the tokens that an indexer chose"


def _blocks(states: Any, attention_mask: Any, group_size: int, **unused: object) -> tuple[Any, None]:
    """For every token, the block that would end with it. Only those that end at a multiple of the size are read."""
    _, tokens, width = states.shape
    delays = torch.arange(group_size - 1, -1, -1)
    copies = states.repeat(1, 1, group_size).transpose(1, 2)
    # A long block takes several convolutions, each of which delays a copy as far as it can.
    while longest := min(int(delays[0]), MAX_TAPS - 1):
        now = delays.clamp(max=longest)
        taps, delays = (
            torch.eye(longest + 1)[longest - now].repeat_interleave(width, 0)[:, None],
            delays - now,
        )
        copies = torch.conv1d(copies, taps, padding=longest, groups=len(taps))[..., :tokens]
    return copies.transpose(1, 2).unflatten(-1, (group_size, width)), None


def select(
    scores: Any,
    attention_mask: Any,
    budget: int,
    group_size: int = 1,
    include_tail: bool = True,
    **unused: object,
) -> Any:
    recorder = _get_current_dispatch_mode()
    given, shape = recorder.symbolic(scores), (1, recorder.build.tokens, budget + group_size - 1)
    if isinstance(given, UntracedValue):
        return recorder.new_tensor(given, *shape)
    if not (isinstance(given, IndexScores) and given.summed and include_tail):
        return recorder.new_tensor(untraced("an indexer", IndexScores.problem), *shape)
    heads, width = given.queries.type.shape
    if heads > _MAX_HEADS or width % 8 or width > _MAX_WIDTH or budget < group_size:
        limits = f"up to {_MAX_HEADS} heads, whose width is a multiple of 8 up to {_MAX_WIDTH}, and room for a block"
        return recorder.new_tensor(untraced("an indexer", f"needs {limits}"), *shape)
    operands = filter(None, (given.queries, given.keys, given.weights))
    chosen = recorder.build.emit("select_tokens", *operands, block=group_size, count=budget // group_size)
    return recorder.new_tensor(SelectedTokens(shape, Selection(chosen, group_size)), *shape)


def _mask(config: Any, topk_indices: Any, **unused: object) -> Any:
    recorder = _get_current_dispatch_mode()
    chosen, shape = recorder.symbolic(topk_indices), (1, 1, recorder.build.tokens, recorder.build.tokens)
    if isinstance(chosen, SelectedTokens):
        return recorder.new_tensor(CausalMask(shape, 0, selection=chosen.selection), *shape)
    failure = (
        chosen
        if isinstance(chosen, UntracedValue)
        else untraced("attention", "chooses tokens in its own way")
    )
    return recorder.new_tensor(failure, *shape)


STAND_INS = {
    "prepare_compression_groups": _blocks,
    "prepare_indexer_keys": lambda keys, attention_mask, **unused: keys,
    "select_compression_indices": select,
    "select_indexer_tokens": select,
    "build_attention_mask_from_topk": _mask,
}
