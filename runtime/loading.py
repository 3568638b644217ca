"""Takes an artifact from its folder to a running pipeline. Everything is checked before a weight is read."""

import logging
from contextlib import ExitStack

from infc.artifact.manifest import Stage
from infc.artifact.marks import has_passed, mark_passed
from infc.artifact.pages import PAGE_TOKENS
from infc.artifact.reader import Artifact
from infc.artifact.step import MOST_SEQUENCES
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
from infc.runtime.stage import fixed_bytes, pages_that_fit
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
    progress: Progress = silent,
) -> Pipeline:
    """`check=False` is for callers that check the kernels themselves."""
    with ExitStack() as undo:
        placed = _open_devices(artifact, on_cpu, driver, threads or usable_cores(), undo)
        pages = _count_pages(artifact, placed, max_batch, kv_memory)
        for stage, device in placed:
            if check and isinstance(device, CudaDevice):
                _check_first_load(artifact, stage, device, progress)
        pipeline = Pipeline(artifact, [(stage.layers, device) for stage, device in placed], pages, progress)
        undo.pop_all()
    return pipeline


def default_cpu_pool(stages: int) -> int:
    """What a CPU stage with no stated size may take beside its weights, which are only mapped."""
    return physical_memory() // 2 // stages


def _open_devices(
    artifact: Artifact, on_cpu: bool, driver: Driver | None, threads: int, undo: ExitStack
) -> list[tuple[Stage, Device]]:
    manifest = artifact.manifest
    stages, cards = manifest.program.stages, {}
    if manifest.cards:
        driver = None if on_cpu else driver or open_driver()
        if driver:
            cards = match_cards(manifest, driver)
        else:
            if not on_cpu:
                _log.warning("This machine has no NVIDIA card, so the artifact runs on the CPU.")
            stages = (
                Stage(target="cpu", memory=None, layers=(0, len(manifest.program.layers)), kv_tokens=None),
            )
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
            device = CpuDevice(artifact, threads, stage.memory or weights + default_cpu_pool(len(stages)))
        undo.callback(device.close)
        placed.append((stage, device))
    return placed


def _count_pages(
    artifact: Artifact, placed: list[tuple[Stage, Device]], max_batch: int, kv_memory: int | None
) -> int:
    program, context = artifact.manifest.program, artifact.manifest.model.max_context
    pages = max_batch * -(-context // PAGE_TOKENS)
    if kv_memory is not None:
        page_bytes = program.page_bytes(0, len(program.layers))
        if kv_memory < page_bytes:
            raise InfcError(
                f"--kv-memory is less than one page, which takes {format_size(page_bytes)}. Raise it."
            )
        pages = min(pages, kv_memory // page_bytes)
    for stage, device in placed:
        pages = min(pages, pages_that_fit(program, stage.layers, device))
        if pages < 1:
            raise DeviceError(
                f"Layers {stage.layers[0]} to {stage.layers[1] - 1} need more than "
                f"{format_size(fixed_bytes(program, stage.layers, device))}, and {device.name} has "
                f"{format_size(max(0, device.room))} free. Stop other programs on it, or compile with a "
                "smaller --quant or another --split."
            )
    if pages * PAGE_TOKENS < context:
        _log.warning(
            "The KV memory holds %d tokens, so requests are limited to that, not %d.",
            pages * PAGE_TOKENS,
            context,
        )
    return pages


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
