"""Decides at load which layers each device takes, and how large the pools are. It reads no weight."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import StagePlan
from infc.artifact.step import table_words
from infc.errors import DeviceError, InfcError
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.host.processor import usable_memory
from infc.runtime.devices.cuda.driver import CudaError
from infc.runtime.loading.replan import experts_for, split_for
from infc.targets.memory import MemoryModel, has_draft
from infc.targets.pools import PoolSizer
from infc.utils.sizes import format_size

_Loaded = TypeVar("_Loaded")
_LEAST_TOKENS = 4096
"""A pool that would hold fewer takes from the card's headroom."""
_PROCESS_BYTES = 512 << 20
"""For Python, the tokenizer, grammars and requests."""
_SMALLER_POOLS = 0.9, 0.75, 0.5, 0.25, 0.1, 0
"""What a load tries, as shares of its first pool, when the driver refuses memory that it had reported free."""


class StageCapacity(NamedTuple):
    device: str
    is_card: bool
    bytes: int
    spare: int = 0
    """The part of a card's headroom that the model may take if it has to."""


def cpu_pool(stage: StagePlan, weights: int, sharers: int, is_stated: bool = False) -> int:
    """What a CPU stage may take beside its `weights`, when that many stages share the machine.

    The pools get half of the memory, or the size that a stage was compiled for, but no more than the weights and the
    process leave. Mapped weights can be read again from disk, so they give way to an eighth, or to a stated size.
    """
    memory = usable_memory()
    left = max(memory - _PROCESS_BYTES - (0 if is_stated else weights), memory // 8)
    return min(stage.memory - weights, left) if stage.memory else min(memory // 2, left) // sharers


def stages_of(manifest: Manifest, on_cpu: bool) -> tuple[StagePlan, ...]:
    """An artifact for cards is one stage on the CPU."""
    if on_cpu and manifest.cards:
        return (
            StagePlan(target="cpu", memory=None, layers=(0, len(manifest.program.layers)), kv_tokens=None),
        )
    return manifest.program.stages


class LoadPlanner:
    def __init__(
        self,
        manifest: Manifest,
        max_batch: int,
        kv_memory: int | None,
        context: int | None,
        with_draft: bool,
        scheduled: bool,
    ) -> None:
        model, program = manifest.model, manifest.program
        self.manifest, self._context = manifest, context or model.max_context
        self.draft = manifest.draft if with_draft else None
        self.words = table_words(model.max_context, model.vocabulary, bool(program.window))
        self._pools = PoolSizer(program, self.draft, max_batch, frees=scheduled)
        self._pages = _wanted_pages(self._pools, max_batch * pages_for(self._context), kv_memory)
        self._is_size_given, self._fitted_pages = kv_memory is not None, 0

    def retrying(self, load: Callable[[], _Loaded]) -> _Loaded:
        """`load` calls `fit`, and gives everything back if it fails."""
        smaller: list[int] | None = None
        while True:
            try:
                return load()
            except CudaError as error:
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
            logging.getLogger("infc").warning(
                "The driver ran out of memory with a KV memory of %d tokens, so the load starts again with %d.",
                tried * PAGE_TOKENS,
                self._pages * PAGE_TOKENS,
            )

    def split(self, stages: Sequence[StagePlan], free: Sequence[int | None]) -> list[StagePlan]:
        """The stages, with the layers that each gets. `free` is each card's room, and None for a CPU."""
        if all(room is None for room in free):
            return list(stages)
        layers = split_for(self.manifest, self.draft, self.words, free, self._pages * PAGE_TOKENS)
        return [stage.model_copy(update={"layers": own}) for stage, own in zip(stages, layers, strict=True)]

    def fit(
        self, stages: Sequence[StagePlan], rooms: Sequence[StageCapacity]
    ) -> tuple[list[StagePlan], dict[CacheKind, int]]:
        """The stages, with the experts that each leaves in RAM, and the size of each pool."""
        manifest, fitted, pages, wanted = self.manifest, [], self._pages, self._pages * PAGE_TOKENS
        for stage, room in zip(stages, rooms, strict=True):
            ledger = MemoryModel(manifest.program, self.draft, self.words, room.is_card, self._pools)
            in_ram = experts_for(manifest, stage, ledger, room.bytes, wanted) if room.is_card else ()
            fitted.append(stage.model_copy(update={"experts_in_ram": in_ram}))
            pages = min(pages, self._pages_that_fit(fitted[-1], room, ledger))
        if pages * PAGE_TOKENS < self._context:
            logging.getLogger("infc").warning(
                "The KV memory holds %d tokens, so requests are limited to that, not %d.",
                pages * PAGE_TOKENS,
                self._context,
            )
        self._fitted_pages = pages
        return fitted, self._pools.counts(pages)

    def has_draft(self, stage: StagePlan) -> bool:
        return has_draft(self.manifest.program, self.draft, stage.layers)

    def _pages_that_fit(self, stage: StagePlan, room: StageCapacity, ledger: MemoryModel) -> int:
        manifest, (first, end) = self.manifest, stage.layers
        memory = ledger.of(first, end, stage.experts_in_ram)
        usual, most = memory.tokens_in(room.bytes), memory.tokens_in(room.bytes + room.spare)
        wanted = self._pages * PAGE_TOKENS
        is_owed = self._is_size_given and wanted <= most
        needed = (
            wanted if is_owed else min(wanted, most, _LEAST_TOKENS, pages_for(self._context) * PAGE_TOKENS)
        )
        if needed > usual:
            logging.getLogger("infc").warning(
                "To hold %d tokens, less than usual is left free on %s for %s.",
                needed,
                room.device,
                "a desktop and the driver"
                if room.is_card
                else "the weights, which may be read from disk again",
            )
        if tokens := max(usual, needed):
            return int(tokens) // PAGE_TOKENS
        free = format_size(max(0, room.bytes + room.spare))
        frozen = " A deterministic artifact keeps its split." * (
            manifest.deterministic and len(manifest.program.stages) > 1
        )
        raise DeviceError(
            f"Layers {first} to {end - 1}{' and the draft' * self.has_draft(stage)} need more than "
            f"{format_size(memory.total(0))}, and {room.device} has {free} free.{frozen} "
            "Stop other programs on it, or compile with a smaller --quant or another --split."
        )


def _wanted_pages(pools: PoolSizer, usual: int, kv_memory: int | None) -> int:
    if kv_memory is None:
        return pools.enough(usual)
    if kv_memory < pools.bytes(1):
        states = " with the fewest states" * ("state" in pools.unit_bytes)
        raise InfcError(
            f"--kv-memory is less than one page, which takes {format_size(pools.bytes(1))}{states}. Raise it."
        )
    most = kv_memory // pools.unit_bytes["pages"] if pools.unit_bytes["pages"] else pools.enough(usual)
    return bisect_right(range(1, most + 1), kv_memory, key=pools.bytes)
