"""Takes an artifact from its folder to a running pipeline. Everything is checked before a weight is read."""

import logging
from bisect import bisect_right
from contextlib import ExitStack

from infc.artifact.manifest import Stage
from infc.artifact.marks import has_passed, mark_passed
from infc.artifact.pages import PAGE_TOKENS
from infc.artifact.reader import Artifact
from infc.artifact.step import MOST_SEQUENCES, table_words
from infc.errors import DeviceError, InfcError
from infc.progress import Progress, silent
from infc.runtime.devices.base import Device
from infc.runtime.devices.cpu import CpuDevice
from infc.runtime.devices.cuda import CudaDevice
from infc.runtime.devices.discovery import open_driver
from infc.runtime.devices.driver import Driver
from infc.runtime.devices.matching import match_cards
from infc.runtime.devices.processor import physical_memory, usable_cores
from infc.runtime.pipeline import Pipeline
from infc.runtime.stage import Placement
from infc.runtime.stage import Stage as LoadedStage
from infc.targets.catalog import format_size

_log = logging.getLogger("infc")
_MARGIN = 4
"""A miscompiled kernel is grossly wrong. A merely unlucky rounding must not stop a server from starting."""


def load_pipeline(
    artifact: Artifact,
    *,
    on_cpu: bool = False,
    driver: Driver | None = None,
    threads: int | None = None,
    max_batch: int = MOST_SEQUENCES,
    kv_memory: int | None = None,
    check: bool = True,
    with_draft: bool = False,
    cpu_fallback: bool = True,
    progress: Progress = silent,
) -> Pipeline:
    """`check=False` is for callers that check the kernels themselves."""
    manifest = artifact.manifest
    if manifest.cards and not on_cpu and not (driver := driver or open_driver()):
        if not cpu_fallback:
            raise DeviceError(
                "The artifact is for NVIDIA cards, and this machine has none. Add --device cpu to use the CPU."
            )
        _log.warning("This machine has no NVIDIA card, so the artifact runs on the CPU.")
    with ExitStack() as undo:
        opened = _open_devices(artifact, None if on_cpu else driver, threads or usable_cores(), undo)
        placed = [Placement("model", manifest.program, stage.layers, device) for stage, device in opened]
        if with_draft and (draft := manifest.programs.get("draft")):
            placed.append(Placement("draft", draft, (0, len(draft.layers)), placed[0].device))
        words = table_words(manifest.model.max_context, manifest.model.vocabulary)
        pages = _count_pages(placed, manifest.model.max_context, words, max_batch, kv_memory)
        for stage, device in opened:
            if check and isinstance(device, CudaDevice):
                _check_first_load(artifact, stage, device, progress)

        done, total = 0, sum(each.program.weight_bytes(*each.layers) for each in placed)

        def loaded(size: int) -> None:
            nonlocal done
            progress("Loading weights", done := done + size, total)

        stages = [LoadedStage(artifact, each, pages, words, loaded) for each in placed]
        drafting = Pipeline([stages.pop()], pages, words) if len(stages) > len(opened) else None
        undo.pop_all()
    return Pipeline(stages, pages, words, drafting)


def default_cpu_pool(stages: int) -> int:
    """What a CPU stage with no stated size may take beside its weights, which are only mapped."""
    return physical_memory() // 2 // stages


def _open_devices(
    artifact: Artifact, driver: Driver | None, threads: int, undo: ExitStack
) -> list[tuple[Stage, Device]]:
    manifest = artifact.manifest
    stages, cards = manifest.program.stages, {}
    if manifest.cards and driver:
        cards = match_cards(manifest, driver)
    elif manifest.cards:
        stages = (Stage(target="cpu", memory=None, layers=(0, len(manifest.program.layers)), kv_tokens=None),)
    on_cpu = [stage for stage in stages if stage not in cards]
    placed: list[tuple[Stage, Device]] = []
    for stage in stages:
        if driver and stage in cards:
            # Stages that share a card split what is free by their caps. The earlier ones have taken
            # only their scratch so far.
            caps = sum(other.memory or 1 for other, card in cards.items() if card is cards[stage])
            device: Device = CudaDevice(
                driver, cards[stage], artifact, stage.target, stage.memory, (stage.memory or 1) / caps
            )
        else:
            weights = manifest.program.weight_bytes(*stage.layers)
            # Stages run at once, so they share the threads out.
            share = max(1, (threads + on_cpu.index(stage)) // len(on_cpu))
            device = CpuDevice(artifact, share, stage.memory or weights + default_cpu_pool(len(stages)))
        undo.callback(device.close)
        placed.append((stage, device))
    return placed


def _count_pages(
    placed: list[Placement], context: int, table_words: int, max_batch: int, kv_memory: int | None
) -> int:
    pages = max_batch * -(-context // PAGE_TOKENS)
    if kv_memory is not None:
        page_bytes = sum(each.program.page_bytes(*each.layers) for each in placed)
        if kv_memory < page_bytes:
            raise InfcError(
                f"--kv-memory is less than one page, which takes {format_size(page_bytes)}. Raise it."
            )
        pages = kv_memory // page_bytes
    for device in dict.fromkeys(each.device for each in placed):
        pages = min(pages, _pages_that_fit([each for each in placed if each.device is device], table_words))
    if pages * PAGE_TOKENS < context:
        _log.warning(
            "The KV memory holds %d tokens, so requests are limited to that, not %d.",
            pages * PAGE_TOKENS,
            context,
        )
    return pages


def _pages_that_fit(placed: list[Placement], table_words: int) -> int:
    """On the one device of a stage, and perhaps of the draft."""
    device, (first, end) = placed[0].device, placed[0].layers
    fixed = sum(each.fixed_bytes(table_words) for each in placed)
    sizes = [size * len(names) for each in placed for size, names in each.caches_by_size().items()]

    def cost(pages: int) -> int:
        return fixed + sum(device.footprint(pages * size) for size in sizes)

    # Slots are 32-bit numbers.
    if pages := bisect_right(range(1, 1 << 26), device.room, key=cost):
        return pages
    raise DeviceError(
        f"Layers {first} to {end - 1}{' and the draft' * (len(placed) > 1)} need more than {format_size(fixed)}, "
        f"and {device.name} has {format_size(max(0, device.room))} free. Stop other programs on it, or compile "
        "with a smaller --quant or another --split."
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
        if finding.error > _MARGIN * finding.allowed:
            raise DeviceError(
                f"The kernel {finding.kernel} gives wrong numbers on {device.name}: with {finding.rows} rows "
                f"its error is {finding.error:.2g}, where rounding explains {finding.allowed:.2g}. "
                "Run `infc selftest`, and rebuild the artifact with another release of Triton."
            )
    mark_passed(*facts)
