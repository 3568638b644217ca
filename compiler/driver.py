"""The outline of a build that the cache does not hold."""

import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from infc.artifact.layout import KERNEL_IR, program_ir
from infc.artifact.schema.kernels import CpuLibrary
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.sources import CheckpointRef
from infc.artifact.writer import write_manifest
from infc.build_cache.store import BuildCache
from infc.compiler.backends.base import BuildContext
from infc.compiler.backends.builder import KernelBuilder
from infc.compiler.caching.inputs import BuildInputs, BuildSettings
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
from infc.targets.placement import PreviousPlan
from infc.utils.progress import Progress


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
    weights: Callable[[BuildContext], tuple[dict[str, CheckpointRef], tuple[CpuLibrary, ...]]],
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

    bits = 16 if options.deterministic else options.activation_bits or default_activation_bits(main)
    builder = KernelBuilder(inputs.backends, kernels, inputs.slots, options, bits, inputs.rankings)
    tuning, scratch = builder.used_rankings(), builder.scratch_bytes()
    choices = {name: part.choices for name, part in parts.items() if isinstance(part, TracedProgram)}
    unplaced = {name: part.program for name, part in parts.items()}
    programs, planning = plan_stages(
        PlacementProblem(unplaced, inputs.slots, options, scratch, choices), earlier
    )

    with worker_threads() as pool:
        context = BuildContext(store, pool, progress)
        wait_for_kernels = builder.build(folder, context)
        links, quantizers = weights(context)
        built = wait_for_kernels()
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
        kernels=built,
        links=links,
        quantizers=quantizers,
        candidates=options.candidates,
        tuning=tuning,
        files={},
    )
