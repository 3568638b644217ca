"""The outline of a build that the cache does not hold."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from infc.artifact.layout import KERNEL_IR, program_ir
from infc.artifact.schema.kernels import CpuLibrary
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.sources import CheckpointRef
from infc.artifact.writer import write_manifest
from infc.build_cache.store import BuildCache
from infc.compiler.backends.cpu.c_compiler import instruction_sets
from infc.compiler.backends.cpu.libraries import LibraryBuilder, configure
from infc.compiler.backends.cuda.cubins import build_cards
from infc.compiler.backends.cuda.triton_pool import TritonPool
from infc.compiler.backends.rankings import is_current
from infc.compiler.caching.inputs import BuildInputs, BuildSettings, Rankings
from infc.compiler.lowering.kernels import lower
from infc.compiler.planning.activation_bits import default_activation_bits
from infc.compiler.planning.memory import PlacementProblem
from infc.compiler.planning.program import CompiledProgram
from infc.compiler.planning.stages import plan_stages
from infc.compiler.programs import TracedProgram, trace_programs
from infc.compiler.write_weights import write_weights
from infc.host.processor import worker_threads
from infc.ir.graph import Module
from infc.ir.printer import print_module
from infc.targets.catalog import TargetDevice
from infc.targets.memory import CPU_STEP_TOKENS
from infc.targets.placement import PreviousPlan
from infc.targets.records import shipped_records
from infc.templates.c.library import describe, multiplies_bytes
from infc.templates.jobs import TuningJob
from infc.templates.triton.launches import jobs_for
from infc.utils.progress import Progress

_log = logging.getLogger("infc")


def assemble_model(
    inputs: BuildInputs,
    folder: Path,
    store: BuildCache,
    bulk: BuildCache,
    dump: Path | None,
    progress: Progress,
) -> None:
    """Kernels go through `store`. Weights go through `bulk`, which holds the folder."""
    progress("Tracing the model", 0, 1)
    parts = trace_programs(inputs, dump)
    progress("Tracing the model", 1, 1)
    for file, text in parts["model"].source.text.files().items():
        (folder / file).write_text(text, "utf-8")
    weights = partial(write_weights, parts, inputs.options.weights, folder, bulk=bulk, progress=progress)
    manifest = assemble(inputs, parts, weights, folder, store, dump, progress)
    made = {"files": bulk.list_files(folder), "source": inputs.source()}
    write_manifest(folder, manifest.model_copy(update=made).model_dump(mode="json"))


def assemble(
    inputs: BuildSettings,
    parts: Mapping[str, CompiledProgram],
    weights: Callable[[LibraryBuilder], tuple[dict[str, CheckpointRef], tuple[CpuLibrary, ...]]],
    folder: Path,
    store: BuildCache,
    dump: Path | None,
    progress: Progress,
    earlier: PreviousPlan | None = None,
) -> Manifest:
    """Writes the IR and the kernels. `weights` gives the links and quantisers. The manifest lists no files yet."""
    options = inputs.options
    main = next(iter(parts.values())).program
    # A kernel's name is its hash, so programs share the kernels that are alike.
    functions = {each.name: each for part in parts.values() for each in part.kernels.functions}
    kernels = [lower(function, main.model.max_context) for function in functions.values()]

    cards = list({slot.name: slot.card for slot in inputs.slots if slot.card}.values())
    shipped = shipped_records()
    records = {
        slot.card: {job: each.ranking for job, each in shipped.for_device(slot.card).items()}
        | inputs.rankings.get(slot.name, {})
        for slot in (TargetDevice(), *map(TargetDevice, cards))
    }
    bits = 16 if options.deterministic else options.activation_bits or default_activation_bits(main)
    jobs = {
        card: [job for kernel in kernels for job in jobs_for(kernel, card, options.deterministic, bits)]
        for card in cards
    }
    on_cpu = [configure(kernel, records[None]) for kernel in kernels]
    cpu_jobs = [choice.job for each in on_cpu for choice in each.choices]
    tuning = _used(inputs.rankings, {"cpu": cpu_jobs, **{card.name: jobs[card] for card in cards}})

    scratch = {"cpu": CPU_STEP_TOKENS * max(describe(each).row_scratch_bytes for each in on_cpu)}
    for card in cards:
        scratch[card.name] = max(each.scratch_bytes for job in jobs[card] for each in job.candidates.values())
    choices = {name: part.choices for name, part in parts.items() if isinstance(part, TracedProgram)}
    unplaced = {name: part.program for name, part in parts.items()}
    programs, planning = plan_stages(
        PlacementProblem(unplaced, inputs.slots, options, scratch, choices), earlier
    )

    # Triton's processes end first, so that an interrupted build does not wait for them.
    with worker_threads() as pool, closing(TritonPool(store)) as triton:
        cpu = LibraryBuilder(inputs.compiler, store, pool)
        sets = instruction_sets(wide=multiplies_bytes(kernels)) if options.cpu_libraries else ()
        finish_cpu = cpu.kernels(on_cpu, folder, sets)
        listed = [(job, records[card].get(job.name)) for card in cards for job in jobs[card]]
        card_kernels = build_cards(listed, folder, options.candidates, triton, pool, progress)
        triton.close()
        links, quantizers = weights(cpu)
        cpu_kernels = finish_cpu()
    for name, part in parts.items():
        (folder / program_ir(name)).write_text(print_module(part.module), "utf-8")
    (folder / KERNEL_IR).write_text(print_module(Module(tuple(functions.values()))), "utf-8")
    if dump:
        binaries = shutil.ignore_patterns("*.cubin", "*.xz", "*.so")
        shutil.copytree(folder / "kernels", dump / "kernels", ignore=binaries, dirs_exist_ok=True)

    return Manifest(
        toolchain=inputs.toolchain(),
        deterministic=options.deterministic,
        activation_bits=bits,
        programs=programs,
        planning=planning,
        cards=card_kernels,
        cpu=cpu_kernels,
        links=links,
        quantizers=quantizers,
        candidates=options.candidates,
        tuning=tuning,
        files={},
    )


def _used(rankings: Rankings, jobs: Mapping[str, Sequence[TuningJob]]) -> Rankings:
    """The records that are for these jobs. The user is told if they do less than they once did."""
    used = {
        target: {job.name: found[job.name] for job in jobs[target] if job.name in found}
        for target, found in rankings.items()
    }
    stale, given_stale = (
        sum(not is_current(record) for found in each.values() for record in found.values())
        for each in (used, rankings)
    )
    if rankings and not any(used.values()):
        _log.warning(
            "No record in --tuning is for these kernels and devices. Records hold for one shape, format and kind of "
            "card, and those of simulated cards for none."
        )
    elif given_stale:
        _log.warning(
            "%d tuning records are from older kernels: %d only guide the choice, and %d are for kernels that this "
            "build does not have. Run `infc tune` again.",
            *(given_stale, stale, given_stale - stale),
        )
    return {target: found for target, found in used.items() if found}
