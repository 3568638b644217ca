"""Shares a model's layers between the devices of a pipeline."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

from infc.artifact.pages import PAGE_TOKENS
from infc.errors import InfcError
from infc.targets.catalog import GB, Slot, format_size


@dataclass(frozen=True)
class Footprint:
    """What the embedding, a layer or the head keeps on its device."""

    weights: Mapping[str, int]
    kv_bytes_per_token: int

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            {**self.weights, **other.weights}, self.kv_bytes_per_token + other.kv_bytes_per_token
        )


NOTHING = Footprint({}, 0)


def usable_memory(slot: Slot) -> float:
    """A device's memory, less an estimate for the driver, graphs and buffers."""
    return math.inf if slot.memory is None else slot.memory - min(1.5 * GB, slot.memory / 8)


def place(blocks: Sequence[Footprint], slots: Sequence[Slot], split: Sequence[int] | None) -> tuple[int, ...]:
    """The number of layers on each device. `blocks` is the embedding, the layers and the head."""
    layers = len(blocks) - 2
    if len(slots) > layers:
        raise InfcError(
            f"{len(slots)} stages need as many layers, and the model has {layers}. Use fewer targets."
        )
    if split is not None and (len(split) != len(slots) or sum(split) != layers or min(split) < 1):
        raise InfcError(
            f"--split {','.join(map(str, split))} does not suit this build. Give {len(slots)} layer "
            f"count{'s' * (len(slots) > 1)}, one for each target, at least 1 each and {layers} in all."
        )

    @cache
    def load(first: int, end: int) -> tuple[int, int]:
        held = blocks[first + (first > 0) : end + 1 + (end == layers)]
        weights = {name: size for block in held for name, size in block.weights.items()}
        return sum(weights.values()), sum(block.kv_bytes_per_token for block in held)

    def merit(slot: Slot, first: int, end: int) -> float:
        """Tokens of KV that fit, or when none do, the bytes lacking as a negative number."""
        weights, per_token = load(first, end)
        free = usable_memory(slot) - weights
        if free <= 0:
            return free
        # A CPU scores below any card that has a page to spare, so it takes only what the cards cannot.
        return free / per_token if slot.card else PAGE_TOKENS / (1 + weights / GB)

    @cache
    def best(stage: int, first: int) -> tuple[float, tuple[int, ...]]:
        """The split of the remaining layers whose worst stage is best."""
        if stage == len(slots) - 1:
            return merit(slots[stage], first, layers), (layers - first,)
        options = []
        for end in range(first + 1, layers - (len(slots) - stage - 2)):
            worst, counts = best(stage + 1, end)
            options.append((min(worst, merit(slots[stage], first, end)), (end - first, *counts)))
        return max(options)

    counts = tuple(split) if split else best(0, 0)[1]
    for slot, (first, end) in zip(slots, pairwise([0, *accumulate(counts)]), strict=True):
        if merit(slot, first, end) <= 0:
            raise InfcError(
                f"The model does not fit: layers {first} to {end - 1} have {format_size(load(first, end)[0])} "
                f"of weights, and {slot.name} has room for {format_size(usable_memory(slot))}. "
                "Use a smaller --quant, another --split or more targets."
            )
    return counts
