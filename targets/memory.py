"""What a run of layers takes of a device's memory. The planner and the loader both count with this."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.program import Block, Program, argument_names
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.targets.pools import PoolSizer
from infc.targets.traits import DeviceTraits
from infc.utils.sizes import GB

MIN_HEADROOM = 256 << 20
MAX_KV_TOKENS = ((1 << 26) - 1) * PAGE_TOKENS
"""Slots are 32-bit numbers."""


def headroom(memory: int) -> int:
    """What a load leaves free on any card, for graphs and the driver's later allocations."""
    return max(MIN_HEADROOM, min(GB // 2, memory // 16))


def reserve(memory: int) -> int:
    """The headroom, and an estimate of what the driver, the context and the kernels take of a card."""
    return int(min(0.25 * GB + 0.02 * memory + headroom(memory), memory / 8))


@dataclass(frozen=True)
class StageMemory:
    traits: DeviceTraits
    weights: int
    buffers: int
    groups: tuple[tuple[CacheKind, int], ...]
    """Each allocation of caches, with the bytes of one of its pages or states."""
    pools: PoolSizer

    def unit_bytes(self, kind: CacheKind) -> int:
        return sum(size for own, size in self.groups if own == kind)

    def total(self, tokens: int) -> int:
        counts = self.pools.counts(pages_for(tokens))
        return (
            self.weights
            + self.buffers
            + sum(self.traits.footprint(counts[kind] * size) for kind, size in self.groups)
        )

    def tokens_in(self, room: float) -> float:
        if room == math.inf:
            return room
        whole_pages = range(PAGE_TOKENS, MAX_KV_TOKENS + 1, PAGE_TOKENS)
        return PAGE_TOKENS * bisect_right(whole_pages, room, key=self.total)


@dataclass(frozen=True)
class _Holdings:
    """By name, since blocks share some: a tied embedding, the rotary tables, and nearly every buffer."""

    weights: dict[str, int]
    buffers: dict[str, int]
    caches: dict[str, tuple[CacheKind, int]]
    without_experts: dict[str, int] = field(default_factory=dict)


class MemoryModel:
    """The memory of any run of a model's layers, on one kind of device."""

    def __init__(
        self,
        model: Program,
        draft: Program | None,
        table_words: int,
        traits: DeviceTraits,
        pools: PoolSizer | None = None,
    ) -> None:
        self._traits, self._table = traits, traits.footprint(4 * table_words)
        self._model, self._draft, self._pools = model, draft, pools or PoolSizer(model, draft)
        self._blocks, self._draft_blocks = self._list(model), self._list(draft) if draft else []

    def _list(self, program: Program) -> list[_Holdings]:
        def weights(block: Block) -> dict[str, int]:
            return {
                name: footprint(program.weights[name].bytes) for name in argument_names((block,), "weight")
            }

        def holdings(block: Block) -> _Holdings:
            buffers, caches = (argument_names((block,), kind) for kind in ("buffer", "cache"))
            return _Holdings(
                weights(block),
                {name: footprint(self._traits.buffer_bytes(program.buffers[name])) for name in buffers},
                {name: (program.caches[name].kind, program.caches[name].page_bytes) for name in caches},
                weights(block.split_experts()[0]) if block.experts else {},
            )

        footprint = self._traits.footprint
        return list(map(holdings, program.blocks))

    def of(self, first: int, end: int, experts_in_ram: tuple[int, ...] = ()) -> StageMemory:
        indices, skipped = self._model.block_range(first, end), self._model.blocks[0].kind == "embedding"
        held = _merged((self._blocks[index], index - skipped in experts_in_ram) for index in indices)
        parts = [held]
        if self._draft and has_draft(self._model, self._draft, (first, end)):
            parts.append(drafts := _merged((block, False) for block in self._draft_blocks))
            for kind, _, name in (argument.partition(":") for argument in self._draft.borrowed):
                if kind == "cache" or name in held.weights:
                    (drafts.caches if kind == "cache" else drafts.weights).pop(name)
        sizes = (each for part in parts for each in Counter(part.caches.values()).items())
        return StageMemory(
            self._traits,
            sum(sum(part.weights.values()) for part in parts),
            sum(sum(part.buffers.values()) + self._table for part in parts),
            tuple((kind, size * count) for (kind, size), count in sizes),
            self._pools,
        )


def has_draft(model: Program, draft: Program | None, layers: tuple[int, int]) -> bool:
    """A draft model runs beside the first layer. A built-in draft reads what the last one leaves."""
    return draft is not None and (layers[1] == len(model.layers) if draft.borrowed else layers[0] == 0)


def _merged(blocks: Iterable[tuple[_Holdings, bool]]) -> _Holdings:
    held = _Holdings({}, {}, {})
    for block, experts_in_ram in blocks:
        held.weights.update(block.without_experts if experts_in_ram else block.weights)
        held.buffers.update(block.buffers)
        held.caches.update(block.caches)
    return held
