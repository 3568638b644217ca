"""Builds an `EngineCore` from a configuration: its executor, the tiers of its cache, its scheduler and proposers."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from infc.artifact.reader import Artifact
from infc.artifact.schema.caches import CacheKind
from infc.artifact.step import MAX_FIXED_WORDS
from infc.errors import InfcError
from infc.formats.kv_cache import PAGE_TOKENS
from infc.host.processor import usable_memory
from infc.runtime.cache.disk import ChecksumCodec, DiskFolder, DiskTier, EncryptedCodec, PageCodec
from infc.runtime.cache.keys import digest
from infc.runtime.cache.receiver import KVReceiver
from infc.runtime.cache.tiers import MAX_COPIES, TieredCache
from infc.runtime.config import EngineConfig
from infc.runtime.core.client import InputQueue
from infc.runtime.core.cost_estimates import estimate_costs
from infc.runtime.core.engine_core import EngineCore
from infc.runtime.executor.base import Executor, page_identity, slot_bytes
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.scheduling.hybrid_kv_cache_manager import HybridKVCacheManager
from infc.runtime.scheduling.kv_cache_manager import KVCacheManager
from infc.runtime.scheduling.scheduler import Scheduler, SchedulerLimits
from infc.runtime.speculation.block_proposer import BlockProposer
from infc.runtime.speculation.draft_model_proposer import DraftModelProposer
from infc.runtime.speculation.ngram_index import NgramIndex
from infc.runtime.speculation.ngram_proposer import NgramProposer
from infc.runtime.speculation.policy import SpeculationPolicy
from infc.runtime.speculation.proposer import Proposer
from infc.targets.memory import lookback_pages
from infc.tokenizer.codec import TextCodec
from infc.utils.sizes import format_size


def build_core(
    artifact: Artifact,
    config: EngineConfig,
    load: Callable[..., Executor],
    corpus: NgramIndex | None,
    sharers: int = 1,
    receiver: KVReceiver | None = None,
) -> EngineCore:
    """`load` takes what `LoadPlanner` needs. `sharers` engines divide the machine's RAM."""
    manifest, input_queue, codec = artifact.manifest, InputQueue(), TextCodec(artifact)
    if config.speculate == "draft" and not manifest.draft:
        raise InfcError("--speculate draft needs a draft model. Compile the artifact with --draft MODEL.")
    wake = partial(input_queue.put, lambda: None)
    with ExitStack() as undo:
        folder = undo.enter_context(closing(DiskFolder(config.disk_cache))) if config.disk_cache else None
        executor = load(
            max_batch=config.max_batch,
            kv_memory=config.kv_memory,
            with_draft=config.speculate in ("auto", "draft"),
            scheduled=True,
            overlap=config.overlap,
        )
        undo.callback(executor.close)

        identity, disk = page_identity(artifact, executor), None
        slots = _ram_slots(config, executor, sharers, is_staging=bool(folder or receiver))
        copiers = {kind: executor.page_copier(count, kind) for kind, count in slots.items()}
        if receiver:
            undo.callback(receiver.close)
            identity += receiver.sender.encode()
        if folder:
            key = config.disk_cache_key
            pages: PageCodec = EncryptedCodec(os.fsencode(key), digest(identity)) if key else ChecksumCodec()
            largest = max(copier.slot_bytes for copier in copiers.values())
            disk = DiskTier(folder, config.disk_cache_bytes, pages, largest)
            undo.callback(disk.close)
            identity += pages.secret
        caches = {
            kind: TieredCache(kind, executor.pools[kind], copier, disk, receiver, wake)
            for kind, copier in copiers.items()
        }
        scheduler, speculation = _build_scheduler(config, executor, caches, corpus)
        max_context = min(manifest.model.max_context, executor.pools["pages"] * PAGE_TOKENS)
        processor = InputProcessor(codec, manifest, max_context, identity)
        resources = undo.pop_all()
    return EngineCore(processor, config.max_open, executor, scheduler, speculation, input_queue, resources)


def _build_scheduler(
    config: EngineConfig, executor: Executor, caches: dict[CacheKind, TieredCache], corpus: NgramIndex | None
) -> tuple[Scheduler, SpeculationPolicy]:
    window, costs = executor.program.window, estimate_costs(executor)
    kv_manager = (
        HybridKVCacheManager(caches, config.max_batch, lookback_pages(window))
        if len(caches) > 1
        else KVCacheManager(caches, config.max_batch)
    )
    proposers: list[Proposer] = [NgramProposer(corpus)] if config.speculate in ("auto", "ngram") else []
    if (draft := executor.draft) and draft.program.model.block_size:
        proposers.append(BlockProposer(draft, estimate_costs(draft)))
    elif draft:
        vocabulary = executor.program.model.vocabulary
        proposers.append(DraftModelProposer(draft, estimate_costs(draft), costs, kv_manager.pool, vocabulary))
    speculation = SpeculationPolicy(proposers, costs, is_forced=config.speculate != "auto")
    budget = config.step_budget and config.step_budget / 1000
    heap_words = (executor.table_words - MAX_FIXED_WORDS) // (2 if window else 1)
    limits = SchedulerLimits(executor.step_tokens, heap_words, len(executor.stage_infos), budget)
    return Scheduler(kv_manager, costs, limits, speculation if proposers else None), speculation


def _ram_slots(
    config: EngineConfig, executor: Executor, sharers: int, is_staging: bool
) -> dict[CacheKind, int]:
    """Divide the RAM tier. Each pool gets one slot, and of the rest the share that it has of the devices' memory."""
    size, units = config.ram_cache, {kind: slot_bytes(executor, kind) for kind in executor.pools}
    page, on_devices = sum(units.values()), sum(count * units[kind] for kind, count in executor.pools.items())
    if size is None:
        is_in_ram = all(stage.traits.shares_host_memory for stage in executor.stage_infos)
        size = 0 if is_in_ram else usable_memory() // 8 // sharers
    elif 0 < size < page:
        raise InfcError(
            f"--ram-cache is less than one page, which takes {format_size(page)}. Raise it, or give 0."
        )
    if size >= page:
        return {kind: 1 + (size - page) * count // on_devices for kind, count in executor.pools.items()}
    # Pages reach the disk, and come from a prefill worker, only through RAM.
    return {kind: (2 if kind == "state" else MAX_COPIES) * is_staging for kind in units}
