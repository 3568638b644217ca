"""Puts an engine's parts together: the pipeline, the cache's tiers, the scheduler and speculation."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing

from infc.artifact.reader import Artifact
from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.program import argument_names
from infc.artifact.step import MAX_FIXED_WORDS, MAX_SEQUENCES
from infc.errors import InfcError
from infc.formats.kv_cache import PAGE_TOKENS
from infc.host.processor import usable_memory
from infc.runtime.cache.disk import DiskFolder, DiskTier, DiskView
from infc.runtime.cache.keys import digest
from infc.runtime.cache.page_codec import ChecksumCodec, EncryptedCodec, PageCodec
from infc.runtime.cache.receiver import KVReceiver, ReceiverView
from infc.runtime.cache.tiers import MAX_COPIES, TieredCache
from infc.runtime.config import DEFAULT_DISK_BYTES, EngineConfig, size_in_bytes
from infc.runtime.core.client import Mail
from infc.runtime.core.engine_core import EngineCore
from infc.runtime.executor.base import Executor, StageInfo, page_identity, slot_bytes
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.scheduling.cost_model import CostModel
from infc.runtime.scheduling.hybrid_kv_cache_manager import HybridKVCacheManager
from infc.runtime.scheduling.kv_cache_manager import KVCacheManager
from infc.runtime.scheduling.scheduler import Scheduler, SchedulerLimits
from infc.runtime.speculation.corpus import list_corpus, open_corpus
from infc.runtime.speculation.draft_model_proposer import DraftModelProposer
from infc.runtime.speculation.ngram_index import NgramIndex
from infc.runtime.speculation.policy import DraftModel, SpeculationPolicy
from infc.targets.pools import lookback_pages
from infc.tokenizer.codec import TextCodec
from infc.utils.progress import Progress
from infc.utils.sizes import format_size


def corpus_for(artifact: Artifact, options: EngineConfig, progress: Progress) -> NgramIndex | None:
    if not options.ngram_corpus:
        return None
    files = list_corpus(options.ngram_corpus)
    return open_corpus(files, TextCodec(artifact), artifact.manifest.model.vocabulary, progress)


def assemble(
    artifact: Artifact,
    options: EngineConfig,
    load: Callable[..., Executor],
    corpus: NgramIndex | None,
    sharers: int = 1,
    inbox: KVReceiver | None = None,
) -> tuple[EngineCore, InputProcessor]:
    """`load` takes what `LoadPlanner` needs. `sharers` engines divide the machine's RAM."""
    manifest, max_batch = artifact.manifest, options.max_batch or MAX_SEQUENCES
    if options.speculate == "draft" and not manifest.draft:
        raise InfcError("--speculate draft needs a draft model. Compile the artifact with --draft MODEL.")
    mail, codec = Mail(max_batch + options.max_queue), TextCodec(artifact)
    with ExitStack() as undo:
        folder = undo.enter_context(closing(DiskFolder(options.disk_cache))) if options.disk_cache else None
        pipeline = load(
            max_batch=max_batch,
            kv_memory=size_in_bytes(options.kv_memory),
            with_draft=options.speculate in ("auto", "draft"),
            scheduled=True,
            overlap=options.overlap,
        )
        undo.callback(pipeline.close)

        identity, disk = page_identity(artifact, pipeline), None
        slots = _ram_slots(options, pipeline, sharers, is_staging=bool(folder or inbox))
        movers = {kind: pipeline.page_copier(count, kind) for kind, count in slots.items()}
        if inbox:
            undo.callback(inbox.close)
            identity += inbox.sender.encode()
        if folder:
            key = options.disk_cache_key
            seal: PageCodec = EncryptedCodec(os.fsencode(key), digest(identity)) if key else ChecksumCodec()
            cap = size_in_bytes(options.disk_cache_size)
            largest = max(mover.slot_bytes for mover in movers.values())
            disk = DiskTier(folder, DEFAULT_DISK_BYTES if cap is None else cap, seal, largest, mail.wake)
            undo.callback(disk.close)
            identity += seal.secret
        pools = {
            kind: TieredCache(
                pipeline.pools[kind],
                mover,
                DiskView(disk, mover, kind) if disk else None,
                ReceiverView(inbox, mover, kind, mail.wake) if inbox else None,
            )
            for kind, mover in movers.items()
        }
        tiers, window = pools.pop("pages"), manifest.program.window
        kv_manager = (
            HybridKVCacheManager(tiers, max_batch, pools, lookback_pages(window))
            if pools
            else KVCacheManager(tiers, max_batch)
        )

        costs, drafter, draft_model = _guess_costs(pipeline), None, None
        if pipeline.draft and manifest.draft:
            draft_costs = _guess_costs(pipeline.draft)
            is_builtin = bool(manifest.draft.borrowed)
            draft_model = DraftModel(
                draft_costs, manifest.draft.model.max_context, pipeline.step_tokens, tiers.pool, is_builtin
            )
            drafter = DraftModelProposer(
                pipeline.draft, draft_model, manifest.draft.model.vocabulary, manifest.model.vocabulary
            )
        chooser = (
            None
            if options.speculate == "off"
            else SpeculationPolicy(options.speculate, costs, corpus, draft_model)
        )
        budget = options.step_budget and options.step_budget / 1000
        heap = (pipeline.table_words - MAX_FIXED_WORDS) // (2 if window else 1)
        limits = SchedulerLimits(pipeline.step_tokens, heap, len(pipeline.stage_infos), budget)
        scheduler = Scheduler(kv_manager, costs, limits, chooser)
        max_context = min(manifest.model.max_context, pipeline.pools["pages"] * PAGE_TOKENS)
        stepper = EngineCore(pipeline, scheduler, chooser, drafter, mail, undo.pop_all())
    return stepper, InputProcessor(codec, manifest, max_context, identity)


def _ram_slots(
    options: EngineConfig, pipeline: Executor, sharers: int, is_staging: bool
) -> dict[CacheKind, int]:
    """Each pool has one slot, and of the rest the share that it has of the devices' memory."""
    size, units = (
        size_in_bytes(options.ram_cache),
        {kind: slot_bytes(pipeline, kind) for kind in pipeline.pools},
    )
    page, on_devices = sum(units.values()), sum(count * units[kind] for kind, count in pipeline.pools.items())
    if size is None:
        # The CPU's own pool is RAM already.
        size = (
            usable_memory() // 8 // sharers
            if not all(stage.traits.shares_host_memory for stage in pipeline.stage_infos)
            else 0
        )
    elif 0 < size < page:
        raise InfcError(
            f"--ram-cache is less than one page, which takes {format_size(page)}. Raise it, or give 0."
        )
    if size >= page:
        return {kind: 1 + (size - page) * count // on_devices for kind, count in pipeline.pools.items()}
    # Pages reach the disk, and come from a prefill worker, only through RAM.
    return {kind: (2 if kind == "state" else MAX_COPIES) * is_staging for kind in units}


def _guess_costs(pipeline: Executor) -> CostModel:
    program = pipeline.program

    def weight_bytes(stage: StageInfo, with_layers: bool = True) -> float:
        first, end = stage.layers
        blocks = program.layers[first:end] * with_layers + program.blocks[-1:] * (end == len(program.layers))
        weights = (program.weights[name] for name in argument_names(blocks, "weight"))
        return sum(weight.bytes * weight.share for weight in weights)

    slowest = max(pipeline.stage_infos, key=lambda stage: weight_bytes(stage) / stage.traits.bytes_per_second)
    pace = slowest.traits
    return CostModel(
        weight_bytes(slowest) / pace.bytes_per_second,
        weight_bytes(slowest, with_layers=False) / weight_bytes(slowest),
        max(1, program.page_bytes(*slowest.layers)) / PAGE_TOKENS / pace.bytes_per_second,
        pace.free_rows,
    )
