"""Takes an artifact from its folder to a running pipeline. Everything is checked before a weight is read."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache

from infc.artifact.reader import Artifact
from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.stages import StagePlan
from infc.artifact.step import MAX_SEQUENCES
from infc.build_cache.check_cache import has_passed, mark_passed
from infc.errors import DeviceError
from infc.host.processor import usable_cores
from infc.runtime.devices.base import Cleanup, Device
from infc.runtime.devices.cpu.device import CpuDevice
from infc.runtime.devices.cuda.device import CudaDevice, LaunchOptions
from infc.runtime.devices.cuda.discovery import open_driver
from infc.runtime.devices.cuda.driver import Driver, PhysicalCard
from infc.runtime.devices.cuda.matching import match_cards
from infc.runtime.executor.local import LocalExecutor
from infc.runtime.executor.stage import Placement
from infc.runtime.executor.stage import Stage as LoadedStage
from infc.runtime.loading.sizing import LoadPlanner, StageCapacity, cpu_pool, stages_of
from infc.utils.progress import Progress, silent


def load_executor(
    artifact: Artifact,
    *,
    on_cpu: bool = False,
    driver: Driver | None = None,
    threads: int | None = None,
    max_batch: int = MAX_SEQUENCES,
    kv_memory: int | None = None,
    context: int | None = None,
    check: bool = True,
    with_draft: bool = False,
    cpu_fallback: bool = True,
    progress: Progress = silent,
    scheduled: bool = False,
    ordinals: Collection[int] | None = None,
    sharers: int = 1,
    overlap: bool = True,
) -> LocalExecutor:
    """`check=False` is for callers that check the kernels themselves, and `context` for those that need less.

    Only a `scheduled` pipeline has its window pages freed, and so gets by with fewer of them. One of several
    `sharers` of a machine takes its share of the RAM, and only the cards with these `ordinals`.
    """
    manifest, threads = artifact.manifest, threads or usable_cores()
    driver = None if on_cpu else driver_for(artifact, driver, cpu_fallback)
    sizing = LoadPlanner(manifest, max_batch, kv_memory, context, with_draft, scheduled)

    def load() -> LocalExecutor:
        with Cleanup() as undo:
            cards = match_cards(manifest, driver, ordinals) if driver else {}
            opened = {
                stage: undo.enter_context(closing(open_card(artifact, driver, stage, cards, overlap)))
                for stage in cards
                if driver
            }
            planned = stages_of(manifest, not driver)
            stages = sizing.split(
                planned, [opened[each].room if each in opened else None for each in planned]
            )
            shares = iter(thread_shares(threads, len(stages) - len(cards)))
            devices: list[Device] = [
                opened.get(before)
                or undo.enter_context(closing(open_cpu(artifact, stage, next(shares), len(stages) * sharers)))
                for before, stage in zip(planned, stages, strict=True)
            ]
            stages, pools = sizing.fit(stages, list(map(room_of, devices)))
            pipeline = load_stages(artifact, sizing, stages, devices, pools, threads, undo, check, progress)
            undo.pop_all()
        return pipeline

    return sizing.retrying(load)


def driver_for(artifact: Artifact, driver: Driver | None, cpu_fallback: bool) -> Driver | None:
    """None if the artifact is to run on the CPU."""
    if not artifact.manifest.cards:
        return None
    if driver := driver or open_driver():
        return driver
    if not cpu_fallback:
        raise DeviceError(
            "The artifact is for NVIDIA cards, and this machine has none. Add --device cpu to use the CPU."
        )
    # A kernel that is lacking should be found here, not on the day that the artifact reaches its cards.
    for kernels in artifact.manifest.cards.values():
        for launch in kernels.launches:
            artifact.sized_file(launch.cubin)
    logging.getLogger("infc").warning("This machine has no NVIDIA card, so the artifact runs on the CPU.")
    return None


def open_card(
    artifact: Artifact,
    driver: Driver,
    stage: StagePlan,
    cards: Mapping[StagePlan, PhysicalCard],
    overlap: bool,
) -> CudaDevice:
    # Stages that share a card split what is free by their caps. The earlier ones have taken only their scratch so far.
    caps = sum(other.memory or 1 for other, its in cards.items() if its == cards[stage])
    share, launching = (stage.memory or 1) / caps, LaunchOptions(overlap)
    return CudaDevice(driver, cards[stage], artifact, stage.target, stage.memory, share, launching=launching)


def open_cpu(artifact: Artifact, stage: StagePlan, threads: int, sharers: int) -> CpuDevice:
    weights = artifact.manifest.program.weight_bytes(*stage.layers)
    usual, most = (cpu_pool(stage, weights, sharers, is_stated) for is_stated in (False, True))
    device = CpuDevice(artifact, threads, weights + usual)
    device.spare = most - usual
    return device


def thread_shares(threads: int, stages: int) -> list[int]:
    """Stages run at once, so they share the threads out."""
    return [max(1, (threads + index) // stages) for index in range(stages)]


def room_of(device: Device) -> StageCapacity:
    return StageCapacity(device.name, device.is_card, device.room, device.spare)


def load_stages(
    artifact: Artifact,
    sizing: LoadPlanner,
    stages: Sequence[StagePlan],
    devices: Sequence[Device],
    pools: Mapping[CacheKind, int],
    threads: int,
    undo: ExitStack,
    check: bool = True,
    progress: Progress = silent,
) -> LocalExecutor:
    """All of a model's stages, or those of one machine. `threads` compute the experts that are in RAM."""
    program, draft, words = artifact.manifest.program, sizing.draft, sizing.words
    host = cache(lambda: undo.enter_context(closing(CpuDevice(artifact, threads))))
    placed, drafts = [], []
    for stage, device in zip(stages, devices, strict=True):
        in_ram = stage.experts_in_ram
        placed.append(Placement("model", program, stage.layers, device, host() if in_ram else None, in_ram))
        if draft and sizing.has_draft(stage):
            drafts.append(Placement("draft", draft, (0, len(draft.layers)), device))
        if check and isinstance(device, CudaDevice):
            _check_first_load(artifact, stage, device, progress)
    for role in dict.fromkeys(each.role for each in (*placed, *drafts)):
        artifact.make_linked_weights(role, progress)

    done, total = 0, sum(each.program.weight_bytes(*each.layers) for each in (*placed, *drafts))

    def loaded(size: int) -> None:
        nonlocal done
        progress("Loading weights", done := done + size, total)

    own, drafting = [LoadedStage(artifact, each, pools, words, loaded) for each in placed], None
    for each in drafts:
        drafting = LocalExecutor([LoadedStage(artifact, each, pools, words, loaded, own[-1])], pools, words)
        loaded(total - done)
    # A draft only guesses, so its files are watched with the model's steps and not with its own.
    mapped = [file for stage in (*own, *(drafting.stages if drafting else ())) for file in stage.mapped_files]
    return LocalExecutor(own, pools, words, drafting, mapped)


def _check_first_load(artifact: Artifact, stage: StagePlan, device: CudaDevice, progress: Progress) -> None:
    """Triton and ptxas can miscompile, so each kernel must give known answers once on each card and driver."""
    facts = (
        artifact.checksum,
        stage.target,
        type(device.driver).__name__,
        device.driver.version(),
        str(device.card),
        device.overlaps,
    )
    if has_passed(*facts):
        return
    from infc.runtime.checks.kernels import check_kernels

    with closing(check_kernels(artifact, device, progress)) as findings:
        wrong = next((finding for finding in findings if finding.is_far_off), None)
    if wrong:
        raise DeviceError(
            f"The kernel {wrong.kernel} gives wrong numbers on {device.name}: with {wrong.rows} rows "
            f"its error is {wrong.error:.2g}, where rounding explains {wrong.allowed:.2g}. "
            "Run `infc selftest`, and rebuild the artifact with another release of Triton."
        )
    mark_passed(*facts)
