"""Decides at load which layers each device takes, and how large the pools are. It reads no weight."""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.program import argument_names
from infc.artifact.schema.stages import StagePlan
from infc.artifact.step import table_words
from infc.errors import DeviceError, InfcError
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.host.processor import usable_memory
from infc.runtime.devices.base import Device, DriverError
from infc.targets.catalog import targets_of
from infc.targets.experts import ExpertSizes
from infc.targets.memory import MemoryModel, PoolSizer, StageMemory, has_draft, reserve
from infc.targets.placement import DeviceBudget, LayerRange, LayerSplit, SplitPlanner
from infc.targets.traits import DeviceTraits
from infc.utils.sizes import format_size

_Loaded = TypeVar("_Loaded")
_warn = logging.getLogger("infc").warning
_ACCEPTED_SHARE = 0.95
"""A plan stays while it holds this share of the tokens that it was made for."""
_MIN_POOL_TOKENS = 4096
"""A pool that would hold fewer takes from the card's headroom."""
_PROCESS_BYTES = 512 << 20
"""For Python, the tokenizer, grammars and requests."""
_SMALLER_POOLS = 0.9, 0.75, 0.5, 0.25, 0.1, 0
"""What a load tries, as shares of its first pool, when the driver refuses memory that it had reported free."""


class StageCapacity(NamedTuple):
    """The memory that a stage's open device offers."""

    device: str
    traits: DeviceTraits
    free_bytes: int
    spare_bytes: int
    """What the model may take besides, if it has to."""
    host_memory: int
    sharers: int
    """The stages that divide the host's memory."""

    @classmethod
    def of(cls, device: Device, sharers: int) -> "StageCapacity":
        return cls(
            device.name, device.traits, device.free_bytes, device.spare_bytes, usable_memory(), sharers
        )

    def share_for(self, stage: StagePlan, weights: int) -> "StageCapacity":
        """A stage has all of a device's own memory, but only a part of the host's."""
        if not self.traits.shares_host_memory:
            return self
        usual = host_pool(stage, weights, self.host_memory, self.sharers)
        stated = host_pool(stage, weights, self.host_memory, self.sharers, is_stated=True)
        scratch = self.host_memory - self.free_bytes
        return self._replace(free_bytes=weights + usual - scratch, spare_bytes=stated - usual)


def host_pool(stage: StagePlan, weights: int, memory: int, sharers: int, is_stated: bool = False) -> int:
    """What a stage may take of the host's `memory` beside its `weights`, when that many stages share the machine.

    The pools get half of the memory, or the size that a stage was compiled for, but no more than the weights and the
    process leave. Mapped weights can be read again from disk, so they give way to an eighth, or to a stated size.
    """
    left = max(memory - _PROCESS_BYTES - (0 if is_stated else weights), memory // 8)
    return min(stage.memory - weights, left) if stage.memory else min(memory // 2, left) // sharers


class LoadPlanner:
    """Fits a manifest's plan to the memory that is free now, wherever the stages are."""

    def __init__(
        self,
        manifest: Manifest,
        max_batch: int,
        kv_memory: int | None,
        with_draft: bool,
        scheduled: bool,
        context: int | None = None,
        expert_cache: int | None = None,
    ) -> None:
        model, program = manifest.model, manifest.program
        self.manifest, self._context = manifest, context or model.max_context
        self.draft = manifest.draft if with_draft else None
        self.table_words = table_words(model.max_context, model.vocabulary, bool(program.window))
        self._pools = PoolSizer(program, self.draft, max_batch, scheduled)
        self._pages = _wanted_pages(self._pools, max_batch * pages_for(self._context), kv_memory)
        self._is_size_given, self._fitted_pages = kv_memory is not None, 0
        self._expert_cache, self._cache_share = expert_cache, 1.0
        """The size that was asked for, and the share of a cache that a load tries."""
        if expert_cache is not None and not manifest.planning.hosts_experts:
            raise InfcError(
                "--expert-cache needs a mixture of experts that was compiled for cards and the CPU, as with "
                "--target rtx4090,cpu."
            )

    def retrying(self, load: Callable[[], _Loaded]) -> _Loaded:
        """Run `load` with smaller pools until the driver has the memory. It calls `fit`, and frees all if it fails."""
        smaller: list[int] | None = None
        while True:
            try:
                return load()
            except DriverError as error:
                if not error.is_out_of_memory:
                    raise
                tried = self._fitted_pages
                if smaller is None:
                    smaller = [max(1, int(tried * share)) for share in _SMALLER_POOLS]
                if not (smaller := [pages for pages in smaller if pages < tried]):
                    raise DeviceError(
                        f"The model does not fit, even with the least KV memory. {error} Stop other programs on "
                        "the card, or compile with a smaller --quant or another --split."
                    ) from None
            self._pages = smaller.pop(0)
            self._cache_share *= self._pages / tried
            _warn(
                "The driver ran out of memory with a KV memory of %d tokens, so the load starts again with %d.",
                tried * PAGE_TOKENS,
                self._pages * PAGE_TOKENS,
            )

    def fit(
        self, planned: Sequence[StagePlan], capacities: Sequence[StageCapacity]
    ) -> tuple[list[StagePlan], dict[CacheKind, int]]:
        """The stages, with the layers and the expert caches that suit their devices, and the size of each pool."""
        manifest, pages = self.manifest, self._pages
        sized: list[tuple[StagePlan, StageMemory, StageCapacity]] = []
        split = iter(self._split(planned, capacities))
        for stage, capacity in zip(planned, capacities, strict=True):
            layers = sized[-1][0].layers if stage.rank else next(split)
            stage, program = stage.model_copy(update={"layers": layers}), manifest.program_of(stage)
            model = MemoryModel(
                program, self.draft, self.table_words, capacity.traits, self._pools, stage.rank
            )
            names, memory = argument_names(program.stage_blocks(*layers), "weight"), model.of(*layers)
            share = capacity.share_for(stage, sum(program.weights[name].host_bytes for name in names))
            sized.append((stage, memory, share))
            if stage.host_shard:
                share = share._replace(free_bytes=share.free_bytes - self._least_cache(stage, memory, share))
            pages = min(pages, self._pages_that_fit(layers, memory, share))
        fitted = [self._with_cache(*each, pages) if each[0].host_shard else each[0] for each in sized]
        if (held := pages * PAGE_TOKENS) < self._context:
            _warn(
                "The KV memory holds %d tokens, so requests are limited to that, not %d.", held, self._context
            )
        self._fitted_pages = pages
        return fitted, self._pools.counts(pages)

    def _split(self, stages: Sequence[StagePlan], capacities: Sequence[StageCapacity]) -> LayerSplit:
        """The planned split, or a better one if a card has less memory free than the plan counted on."""
        manifest, planning, wanted = self.manifest, self.manifest.planning, self._pages * PAGE_TOKENS
        planned = tuple(stage.layers for stage in stages if not stage.rank)
        all_in_ram = all(each.traits.shares_host_memory for each in capacities)
        # The kind of device decides a layer's arithmetic.
        if manifest.deterministic or len(planned) == 1 or planning.hosts_experts or all_in_ram:
            return planned
        budgets = []
        for target, stage, capacity in zip(targets_of(manifest), stages, capacities, strict=True):
            stated = target.cap - reserve(target.cap) if target.cap else math.inf
            size = stated if target.traits.shares_host_memory else capacity.free_bytes
            budgets.append(DeviceBudget(target, size, manifest.program_of(stage)))
        planner = SplitPlanner(manifest.program, self.draft, self.table_words, budgets, planning.machine)
        held = planner.tokens(planned)
        expected = min([wanted, *(stage.kv_tokens for stage in stages if stage.kv_tokens is not None)])
        # A split that is the user's own gives way only if it cannot run.
        if held and (planning.by_hand or held >= _ACCEPTED_SHARE * expected):
            return planned
        split = planner.choose(planning.goal, min(planning.tokens, wanted))
        if planner.tokens(split) <= held:
            return planned
        _warn(
            "Less memory is free than planned, so the layers are split %s, not %s. That holds %s tokens, not %s.",
            *(",".join(str(end - first) for first, end in each) for each in (split, planned)),
            *(f"{planner.tokens(each):,.0f}" for each in (split, planned)),
        )
        return split

    def _least_cache(self, stage: StagePlan, memory: StageMemory, capacity: StageCapacity) -> int:
        """What KV has to leave for a card's experts: the size that was asked for, or all beyond the planned tokens."""
        manifest, wanted = self.manifest, self._pages * PAGE_TOKENS
        sizes = ExpertSizes.of(manifest.program, stage.layers)
        least, room = (
            sizes.layer_bytes * manifest.deterministic,
            capacity.free_bytes - memory.total(PAGE_TOKENS),
        )
        if self._expert_cache is None:
            tokens = wanted if self._is_size_given else min(wanted, stage.kv_tokens or wanted)
            size = max(least, min(sizes.whole_cache, capacity.free_bytes - memory.total(tokens)))
        elif (size := min(sizes.whole_cache, self._expert_cache)) < least:
            raise InfcError(
                f"A deterministic artifact computes every expert on the card, so --expert-cache has to hold one "
                f"layer's, which take {format_size(least)}. Raise it."
            )
        if size > max(0, room):
            raise DeviceError(
                f"An expert cache of {format_size(size)} does not fit {capacity.device}, which has room for "
                f"{format_size(max(0, room))}. Lower --expert-cache, or stop other programs on the card."
            )
        return size

    def _with_cache(
        self, stage: StagePlan, memory: StageMemory, capacity: StageCapacity, pages: int
    ) -> StagePlan:
        """Unless its size was given, the cache also takes what another stage's smaller pool leaves."""
        sizes, size = (
            ExpertSizes.of(self.manifest.program, stage.layers),
            self._least_cache(stage, memory, capacity),
        )
        if self._expert_cache is None:
            left = int((capacity.free_bytes - memory.total(pages * PAGE_TOKENS)) * self._cache_share)
            size = min(sizes.whole_cache, max(left, sizes.layer_bytes * self.manifest.deterministic))
            if size < _ACCEPTED_SHARE * stage.expert_cache and not self._is_size_given:
                _warn(
                    "Less memory is free on %s than planned, so its expert cache has %s, not %s.",
                    *(capacity.device, format_size(size), format_size(stage.expert_cache)),
                )
        return stage.model_copy(update={"expert_cache": size})

    def _pages_that_fit(self, layers: LayerRange, memory: StageMemory, capacity: StageCapacity) -> int:
        manifest, max_bytes = self.manifest, capacity.free_bytes + capacity.spare_bytes
        usual, max_tokens = memory.tokens_in(capacity.free_bytes), memory.tokens_in(max_bytes)
        wanted = self._pages * PAGE_TOKENS
        min_tokens = min(wanted, max_tokens, _MIN_POOL_TOKENS, pages_for(self._context) * PAGE_TOKENS)
        needed = wanted if self._is_size_given and wanted <= max_tokens else min_tokens
        if needed > usual:
            _warn(
                "To hold %d tokens, less than usual is left free on %s for %s.",
                needed,
                capacity.device,
                "the weights, which may be read from disk again"
                if capacity.traits.shares_host_memory
                else "a desktop and the driver",
            )
        if tokens := max(usual, needed):
            return int(tokens) // PAGE_TOKENS
        free = format_size(max(0, max_bytes))
        draft = " and the draft" * has_draft(manifest.program, self.draft, layers)
        is_frozen = manifest.deterministic and len(manifest.program.stages) > 1
        frozen = " A deterministic artifact keeps its split." * is_frozen
        raise DeviceError(
            f"Layers {layers[0]} to {layers[1] - 1}{draft} need more than "
            f"{format_size(memory.total(0))}, and {capacity.device} has {free} free.{frozen} "
            "Stop other programs on it, or compile with a smaller --quant or another --split."
        )


def _wanted_pages(pools: PoolSizer, usual: int, kv_memory: int | None) -> int:
    if kv_memory is None:
        return pools.pages_for_full_pools(usual)
    if kv_memory < pools.bytes(1):
        states = " with the fewest states" * ("state" in pools.unit_bytes)
        raise InfcError(
            f"--kv-memory is less than one page, which takes {format_size(pools.bytes(1))}{states}. Raise it."
        )
    page_bytes = pools.unit_bytes["pages"]
    max_pages = kv_memory // page_bytes if page_bytes else pools.pages_for_full_pools(usual)
    return bisect_right(range(1, max_pages + 1), kv_memory, key=pools.bytes)
