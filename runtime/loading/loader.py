"""Loads an artifact into an executor in this process. Everything is checked before a weight is read."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache

from infc.artifact.reader import Artifact
from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import StagePlan, by_stage
from infc.artifact.step import MAX_SEQUENCES
from infc.build_cache.check_cache import has_passed, mark_passed
from infc.errors import DeviceError, InfcError
from infc.host.processor import usable_cores
from infc.runtime.devices.base import Cleanup, Device, Platform
from infc.runtime.devices.registry import HOST_PLATFORM, Driver, open_device, select_platform
from infc.runtime.executor.local import LocalExecutor
from infc.runtime.executor.stage import Stage
from infc.runtime.loading.sizing import LoadPlanner, StageCapacity
from infc.targets.memory import has_draft
from infc.utils.progress import Progress, silent
from infc.weights.loader import pack_linked_weights


def load_executor(
    artifact: Artifact,
    platform: Platform | None = None,
    *,
    program: str | None = None,
    device: str = "auto",
    driver: Driver | None = None,
    threads: int | None = None,
    max_batch: int = MAX_SEQUENCES,
    kv_memory: int | None = None,
    context: int | None = None,
    check: bool = True,
    with_draft: bool = False,
    progress: Progress = silent,
    scheduled: bool = False,
    ordinals: Collection[int] | None = None,
    sharers: int = 1,
    overlap: bool = True,
    expert_cache: int | None = None,
) -> LocalExecutor:
    """Load the main program, or the named one. Without a `platform`, `device` and `driver` select one.

    `check=False` is for callers that check the kernels themselves, and `context` for those that need less. Only a
    `scheduled` executor has its window pages freed, and so gets by with fewer of them. One of several `sharers` of a
    machine takes its share of the RAM, and only the cards with these `ordinals`.
    """
    manifest = artifact.manifest if program is None else _with_only(artifact.manifest, program)
    threads = threads or usable_cores()
    platform = platform or select_platform(artifact, device, driver)
    planner = LoadPlanner(manifest, max_batch, kv_memory, with_draft, scheduled, context, expert_cache)

    def load() -> LocalExecutor:
        planned, cards = platform.stages(manifest), platform.local_cards(manifest, ordinals)
        # Stages on the host run at once, so they share its threads out.
        on_host = [stage for stage in planned if stage not in cards]
        shares = {stage: max(1, (threads + index) // len(on_host)) for index, stage in enumerate(on_host)}
        with Cleanup() as undo:
            devices = []
            for stage in planned:
                opened = open_device(platform, artifact, stage, cards, shares.get(stage, 0), overlap)
                devices.append(undo.enter_context(closing(opened)))
            capacities = [StageCapacity.of(each, len(planned) * sharers) for each in devices]
            stages, pools = planner.fit(planned, capacities)
            executor = load_stages(artifact, planner, stages, devices, pools, threads, undo, check, progress)
            undo.pop_all()
        return executor

    return planner.retrying(load)


def _with_only(manifest: Manifest, name: str) -> Manifest:
    """The manifest as it would be if this were its one program."""
    if not (program := manifest.programs.get(name)):
        raise InfcError(f"The artifact has no program {name!r}. It has {', '.join(manifest.programs)}.")
    targets = [stage.target for stage in manifest.program.stages]
    cards = [manifest.planning.cards[targets.index(stage.target)] for stage in program.stages]
    planning = manifest.planning.model_copy(update={"cards": cards})
    return manifest.model_copy(update={"programs": {name: program}, "planning": planning})


def load_stages(
    artifact: Artifact,
    planner: LoadPlanner,
    plans: Sequence[StagePlan],
    devices: Sequence[Device],
    pools: Mapping[CacheKind, int],
    threads: int,
    undo: ExitStack,
    check: bool = True,
    progress: Progress = silent,
) -> LocalExecutor:
    """Load all of a model's stages, or those of one machine. `threads` compute the experts that are in RAM."""
    manifest, draft, words = planner.manifest, planner.draft, planner.table_words
    program, name, draft_name = manifest.program, manifest.main_name, manifest.draft_name or ""
    host = cache(
        lambda: undo.enter_context(closing(HOST_PLATFORM.open(artifact, plans[0], {}, threads, False)))
    )
    groups = by_stage(zip(plans, devices, strict=True), lambda each: each[0].rank)
    for plan, device in zip(plans, devices, strict=True) if check else ():
        _check_first_load(artifact, plan.target, device, progress)
    beside_draft = [group[0] for group in groups if has_draft(program, draft, group[0][0].layers)]
    shards = [(manifest.program_of(plan), plan) for plan in plans]
    shards += [(manifest.shards[plan.host_shard], plan) for plan in plans if plan.host_shard]
    done, total = 0, sum(shard.weight_bytes(*plan.layers) for shard, plan in shards)
    pack_linked_weights(artifact, name, progress)
    if draft and beside_draft:
        pack_linked_weights(artifact, draft_name, progress)
        total += draft.weight_bytes(0, len(draft.layers))

    def on_loaded(size: int) -> None:
        nonlocal done
        progress("Loading weights", done := done + size, total)

    stages = []
    for group in groups:
        own, members = map(list, zip(*group, strict=True))
        members += [host()] if own[0].host_shard else []
        stages.append(
            undo.enter_context(closing(Stage(artifact, name, own, members, pools, words, on_loaded)))
        )
    if not (draft and beside_draft):
        return LocalExecutor(stages, pools, words)
    plan, device = beside_draft[0]
    stage = Stage(
        artifact,
        draft_name,
        [plan.for_whole(len(draft.layers))],
        [device],
        pools,
        words,
        on_loaded,
        stages[-1],
    )
    on_loaded(total - done)
    return LocalExecutor(stages, pools, words, LocalExecutor([stage], pools, words))


def _check_first_load(artifact: Artifact, target: str, device: Device, progress: Progress) -> None:
    """Triton and ptxas can miscompile, so each kernel must give known answers once on each card and driver."""
    if not (fingerprint := device.fingerprint()) or has_passed(artifact.checksum, target, *fingerprint):
        return
    from infc.runtime.checks.kernels import check_kernels

    with closing(check_kernels(artifact, device, progress)) as results:
        wrong = next((result for result in results if result.is_far_off), None)
    if wrong:
        raise DeviceError(
            f"The kernel {wrong.kernel} gives wrong numbers on {device.name}: with {wrong.rows} rows "
            f"its error is {wrong.error:.2g}, where rounding explains {wrong.allowed:.2g}. "
            "Run `infc selftest`, and rebuild the artifact with another release of Triton."
        )
    mark_passed(artifact.checksum, target, *fingerprint)
