"""The memory that some layers take on a device. The compiler's planner and the loader count with the same model."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.program import Block, BufferSpec, Program, argument_names
from infc.artifact.step import MAX_SEQUENCES, MAX_STEP_TOKENS
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.targets.traits import DeviceTraits
from infc.utils.sizes import GB

_MIN_STATES = 4
_WINDOW_SHARE = 1 / 4
"""Of the pages, in a model that has only windows, whose pages so take no memory."""
MIN_HEADROOM = 256 << 20
MAX_KV_TOKENS = ((1 << 26) - 1) * PAGE_TOKENS
"""Slots are 32-bit numbers."""


def lookback_pages(window: int) -> int:
    """The pages that a token at the start of a page looks back over."""
    return pages_for(window - 1) if window else 0


@dataclass(frozen=True)
class _PoolRule:
    """A pool has `ratio` entries for each page, within limits."""

    ratio: float
    min_size: int
    max_size: int


class PoolSizer:
    """Sizes the pools of window pages and states. They grow with the pages, until a full batch has enough.

    With no scheduler to free them, window pages are as many as pages, and each sequence has a state.
    """

    def __init__(
        self,
        model: Program,
        draft: Program | None = None,
        max_batch: int = MAX_SEQUENCES,
        scheduled: bool = True,
    ) -> None:
        kinds: tuple[CacheKind, ...] = "pages", "window", "state"
        sizes = {
            kind: sum(each.page_bytes(0, len(each.layers), kind) for each in (model, draft) if each)
            for kind in kinds
        }
        self.unit_bytes = {kind: size for kind, size in sizes.items() if size or kind == "pages"}
        self._rules: dict[CacheKind, _PoolRule] = {}
        self._scheduled, others, held = scheduled, len(self.unit_bytes) - 1, lookback_pages(model.window) + 2

        def ratio(kind: CacheKind) -> float:
            return model.pool_share * (sizes["pages"] / sizes[kind] / others or _WINDOW_SHARE)

        # Beside each sequence's own, there is room for its resume points, and for a step's prompt or drafts.
        if sizes["window"]:
            max_size = (2 * max_batch + 8) * held + pages_for(MAX_STEP_TOKENS)
            rule = _PoolRule(ratio("window"), 2 * held, max_size)
            self._rules["window"] = rule if scheduled else _PoolRule(1, 0, 1 << 62)
        if sizes["state"]:
            limits = (_MIN_STATES, 4 * max_batch + 16) if scheduled else (max_batch, max_batch)
            self._rules["state"] = _PoolRule(ratio("state"), *limits)

    def counts(self, pages: int) -> dict[CacheKind, int]:
        counts: dict[CacheKind, int] = {"pages": pages}
        for kind, rule in self._rules.items():
            count = min(max(int(pages * rule.ratio), rule.min_size), rule.max_size)
            counts[kind] = min(count, pages) if kind == "window" else count * bool(pages)
        return counts

    def bytes(self, pages: int) -> int:
        return sum(count * self.unit_bytes[kind] for kind, count in self.counts(pages).items())

    def pages_for_full_pools(self, pages: int) -> int:
        """Those pages, or as many as bring the other pools to their full size."""
        needed = [math.ceil(rule.max_size / rule.ratio) for rule in self._rules.values() if self._scheduled]
        return max([pages, *needed])


def headroom(memory: int) -> int:
    """What a load leaves free on any card, for graphs and the driver's later allocations."""
    return max(MIN_HEADROOM, min(GB // 2, memory // 16))


def reserve(memory: int) -> int:
    """The headroom, and an estimate of what the driver, the context and the kernels take of a card."""
    return int(min(0.25 * GB + 0.02 * memory + headroom(memory), memory / 8))


@dataclass(frozen=True)
class StageMemory:
    """The bytes that one stage takes of its device, for any number of tokens of KV."""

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
        caches = sum(self.traits.footprint(counts[kind] * size) for kind, size in self.groups)
        return self.weights + self.buffers + caches

    def tokens_in(self, budget: float) -> float:
        """The most tokens of KV with which it fits that many bytes."""
        if budget == math.inf:
            return budget
        whole_pages = range(PAGE_TOKENS, MAX_KV_TOKENS + 1, PAGE_TOKENS)
        return PAGE_TOKENS * bisect_right(whole_pages, budget, key=self.total)


class _Allocations(NamedTuple):
    """What some blocks need. It is kept by name, since blocks share a tied embedding, tables and most buffers."""

    weights: dict[str, int]
    buffers: dict[str, int]
    caches: dict[str, tuple[CacheKind, int]]


class MemoryModel:
    """The memory of any run of a model's layers, on one kind of device."""

    def __init__(
        self,
        model: Program,
        draft: Program | None,
        table_words: int,
        traits: DeviceTraits,
        pools: PoolSizer | None = None,
        rank: int = 0,
    ) -> None:
        """For a shard, `pools` are those of the whole program. A draft runs on the first device of its stage."""
        self._rank, draft = rank, None if rank else draft
        self._traits, self._table = traits, traits.footprint(4 * table_words)
        self._model, self._draft, self._pools = model, draft, pools or PoolSizer(model, draft)
        self._blocks = [self._allocations(model, [block]) for block in model.blocks]
        self._draft_blocks = self._allocations(draft, draft.blocks) if draft else _Allocations({}, {}, {})

    def _allocations(self, program: Program, blocks: Sequence[Block]) -> _Allocations:
        weights, buffers, caches = (argument_names(blocks, kind) for kind in ("weight", "buffer", "cache"))
        buffers += [value.buffer for block in blocks for value in block.outputs]
        own = [name for name in caches if "cache:" + name not in program.borrowed]
        footprint = self._traits.footprint
        size = attrgetter("host_bytes" if self._traits.shares_host_memory else "bytes")
        # What it receives lies in its own memory if the sender can reach that. A host beside a card holds it all.
        mailboxes = {name: program.mailboxes[name] for name in argument_names(blocks, "mailbox")}
        rows: dict[str, BufferSpec] = {name: program.buffers[name] for name in buffers}
        rows |= {
            name: each
            for name, each in mailboxes.items()
            if each.target == self._rank and not each.for_experts
        }
        return _Allocations(
            {name: footprint(size(program.weights[name])) for name in weights},
            {name: footprint(each.size(self._traits.max_step_tokens)) for name, each in rows.items()},
            {name: (program.caches[name].kind, program.caches[name].page_bytes) for name in own},
        )

    def of(self, first: int, end: int, with_experts: bool = True) -> StageMemory:
        """Without its experts, a device holds none of the weights that may stay in RAM."""
        parts, specs = [held := _Allocations({}, {}, {})], self._model.weights
        for index in self._model.block_range(first, end):
            weights, buffers, caches = self._blocks[index]
            held.weights.update(
                each for each in weights.items() if with_experts or not specs[each[0]].may_stay_in_ram
            )
            held.buffers.update(buffers)
            held.caches.update(caches)
        if self._draft and has_draft(self._model, self._draft, (first, end)):
            lent = {name.removeprefix("weight:") for name in self._draft.borrowed} & held.weights.keys()
            own = {name: size for name, size in self._draft_blocks.weights.items() if name not in lent}
            parts.append(self._draft_blocks._replace(weights=own))
        sizes = (each for part in parts for each in Counter(part.caches.values()).items())
        return StageMemory(
            self._traits,
            sum(sum(part.weights.values()) for part in parts),
            sum(sum(part.buffers.values()) + self._table for part in parts),
            tuple((kind, size * count) for (kind, size), count in sizes),
            self._pools,
        )


def has_draft(model: Program, draft: Program | None, layers: tuple[int, int]) -> bool:
    """Whether the draft runs with these layers. A draft model goes with the first, and a built-in one with the last."""
    return draft is not None and (layers[1] == len(model.layers) if draft.borrowed else layers[0] == 0)
