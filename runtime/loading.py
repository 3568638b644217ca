"""Takes an artifact from its folder to a running pipeline. Everything is checked before a weight is read."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial

from infc.artifact.manifest import Manifest, Program, Stage
from infc.artifact.marks import has_passed, mark_passed
from infc.artifact.pages import PAGE_TOKENS, pages_for
from infc.artifact.reader import Artifact
from infc.artifact.step import MOST_SEQUENCES, table_words
from infc.errors import DeviceError, InfcError
from infc.processor import physical_memory, usable_cores
from infc.progress import Progress, silent
from infc.runtime.devices.base import Device
from infc.runtime.devices.cpu import CpuDevice
from infc.runtime.devices.cuda import CudaDevice
from infc.runtime.devices.discovery import open_driver
from infc.runtime.devices.driver import Driver
from infc.runtime.devices.matching import match_cards
from infc.runtime.pipeline import Pipeline
from infc.runtime.resplit import experts_for, split_for
from infc.runtime.stage import Placement
from infc.runtime.stage import Stage as LoadedStage
from infc.sizes import format_size
from infc.targets.memory import Ledger, has_draft
from infc.targets.placement import Split
from infc.targets.pools import Pools

_log = logging.getLogger("infc")


def load_pipeline(
    artifact: Artifact,
    *,
    on_cpu: bool = False,
    driver: Driver | None = None,
    threads: int | None = None,
    max_batch: int = MOST_SEQUENCES,
    kv_memory: int | None = None,
    context: int | None = None,
    check: bool = True,
    with_draft: bool = False,
    cpu_fallback: bool = True,
    progress: Progress = silent,
    scheduled: bool = False,
) -> Pipeline:
    """`check=False` is for callers that check the kernels themselves, and `context` for those that need less.

    Only a `scheduled` pipeline has its window pages freed, and so gets by with fewer of them.
    """
    manifest = artifact.manifest
    context = context or manifest.model.max_context
    if manifest.cards and not on_cpu and not (driver := driver or open_driver()):
        if not cpu_fallback:
            raise DeviceError(
                "The artifact is for NVIDIA cards, and this machine has none. Add --device cpu to use the CPU."
            )
        # A kernel that is lacking should be found here, not on the day that the artifact reaches its cards.
        for kernels in manifest.cards.values():
            for launch in kernels.launches:
                artifact.sized_file(launch.cubin)
        _log.warning("This machine has no NVIDIA card, so the artifact runs on the CPU.")
    with ExitStack() as undo:
        draft = manifest.programs.get("draft") if with_draft else None
        program, threads = manifest.program, threads or usable_cores()
        words = table_words(manifest.model.max_context, manifest.model.vocabulary, bool(program.window))
        pools = Pools(program, draft, max_batch, frees=scheduled)
        pages = _wanted_pages(pools, max_batch * pages_for(context), kv_memory)
        split = partial(split_for, manifest, draft, words, wanted=pages * PAGE_TOKENS)
        opened = _open_devices(artifact, None if on_cpu else driver, threads, split, undo)
        host = cache(lambda: undo.enter_context(closing(CpuDevice(artifact, threads))))
        placed, wanted = [], pages * PAGE_TOKENS
        for stage, device in opened:
            ledger = Ledger(program, draft, words, device.is_card, pools)
            in_ram = experts_for(manifest, stage, ledger, device.room, wanted) if device.is_card else ()
            placed.append(
                Placement("model", program, stage.layers, device, host() if in_ram else None, in_ram)
            )
            pages = min(pages, _pages_that_fit(manifest, placed[-1], draft, ledger))
        if pages * PAGE_TOKENS < context:
            _log.warning(
                "The KV memory holds %d tokens, so requests are limited to that, not %d.",
                pages * PAGE_TOKENS,
                context,
            )
        if draft:
            [device] = (each.device for each in placed if has_draft(program, draft, each.layers))
            placed.append(Placement("draft", draft, (0, len(draft.layers)), device))
        for stage, device in opened:
            if check and isinstance(device, CudaDevice):
                _check_first_load(artifact, stage, device, progress)
        for role in dict.fromkeys(each.role for each in placed):
            artifact.make_linked_weights(role, progress)

        done, total = 0, sum(each.program.weight_bytes(*each.layers) for each in placed)

        def loaded(size: int) -> None:
            nonlocal done
            progress("Loading weights", done := done + size, total)

        counts, drafting = pools.counts(pages), None
        stages = [LoadedStage(artifact, each, counts, words, loaded) for each in placed[: len(opened)]]
        if draft:
            drafting = Pipeline(
                [LoadedStage(artifact, placed[-1], counts, words, loaded, stages[-1])], counts, words
            )
            loaded(total - done)
        undo.pop_all()
    return Pipeline(stages, counts, words, drafting)


def default_cpu_pool(stages: int) -> int:
    """What a CPU stage with no stated size may take beside its weights, which are only mapped."""
    return physical_memory() // 2 // stages


def _open_devices(
    artifact: Artifact,
    driver: Driver | None,
    threads: int,
    split: Callable[[Sequence[int | None]], Split],
    undo: ExitStack,
) -> list[tuple[Stage, Device]]:
    """Each stage, with the layers that it gets."""
    manifest = artifact.manifest
    stages, layers = manifest.program.stages, tuple(stage.layers for stage in manifest.program.stages)
    devices: dict[Stage, Device] = {}
    if manifest.cards and driver:
        cards = match_cards(manifest, driver)
        for stage, card in cards.items():
            # Stages that share a card split what is free by their caps. The earlier ones have taken
            # only their scratch so far.
            caps = sum(other.memory or 1 for other, its in cards.items() if its is card)
            device = CudaDevice(
                driver, card, artifact, stage.target, stage.memory, (stage.memory or 1) / caps
            )
            devices[stage] = undo.enter_context(closing(device))
        layers = split([devices[stage].room if stage in devices else None for stage in stages])
    elif manifest.cards:
        layers = ((0, len(manifest.program.layers)),)
        stages = (Stage(target="cpu", memory=None, layers=layers[0], kv_tokens=None),)
    on_cpu = [(stage, own) for stage, own in zip(stages, layers, strict=True) if stage not in devices]
    for index, (stage, own) in enumerate(on_cpu):
        # Stages run at once, so they share the threads out.
        share = max(1, (threads + index) // len(on_cpu))
        room = stage.memory or manifest.program.weight_bytes(*own) + default_cpu_pool(len(stages))
        devices[stage] = undo.enter_context(closing(CpuDevice(artifact, share, room)))
    return [
        (stage.model_copy(update={"layers": own}), devices[stage])
        for stage, own in zip(stages, layers, strict=True)
    ]


def _wanted_pages(pools: Pools, usual: int, kv_memory: int | None) -> int:
    if kv_memory is None:
        return pools.enough(usual)
    if kv_memory < pools.bytes(1):
        states = " with the fewest states" * ("state" in pools.unit_bytes)
        raise InfcError(
            f"--kv-memory is less than one page, which takes {format_size(pools.bytes(1))}{states}. Raise it."
        )
    most = kv_memory // pools.unit_bytes["pages"] if pools.unit_bytes["pages"] else pools.enough(usual)
    return bisect_right(range(1, most + 1), kv_memory, key=pools.bytes)


def _pages_that_fit(manifest: Manifest, placed: Placement, draft: Program | None, ledger: Ledger) -> int:
    device, (first, end) = placed.device, placed.layers
    memory = ledger.of(first, end, placed.experts_in_ram)
    if tokens := memory.tokens_in(device.room):
        return int(tokens) // PAGE_TOKENS
    frozen = " A deterministic artifact keeps its split." * (
        manifest.deterministic and len(manifest.program.stages) > 1
    )
    beside = " and the draft" * has_draft(placed.program, draft, placed.layers)
    raise DeviceError(
        f"Layers {first} to {end - 1}{beside} need more than "
        f"{format_size(memory.total(0))}, and {device.name} has {format_size(max(0, device.room))} free.{frozen} "
        "Stop other programs on it, or compile with a smaller --quant or another --split."
    )


def _check_first_load(artifact: Artifact, stage: Stage, device: CudaDevice, progress: Progress) -> None:
    """Triton and ptxas can miscompile, so each kernel must give known answers once on each card and driver."""
    facts = (
        artifact.checksum,
        stage.target,
        type(device.driver).__name__,
        device.driver.version(),
        str(device.card),
    )
    if has_passed(*facts):
        return
    from infc.runtime.checks import check_kernels

    for finding in check_kernels(artifact, device, progress):
        if finding.is_gross:
            raise DeviceError(
                f"The kernel {finding.kernel} gives wrong numbers on {device.name}: with {finding.rows} rows "
                f"its error is {finding.error:.2g}, where rounding explains {finding.allowed:.2g}. "
                "Run `infc selftest`, and rebuild the artifact with another release of Triton."
            )
    mark_passed(*facts)
