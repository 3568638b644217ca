"""The steps of a build that the cache does not hold. Each of the two entries fills a folder with an artifact."""

import platform
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

from infc.artifact.layout import CHAT_TEMPLATES, KERNEL_IR, RESPONSE_TEMPLATE, TOKENIZER, program_ir
from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import CpuLibrary
from infc.artifact.schema.manifest import Manifest, called_kernels
from infc.artifact.schema.sources import CheckpointRef
from infc.artifact.writer import write_manifest
from infc.compiler.backends.base import BuildContext
from infc.compiler.backends.builder import KernelBuilder
from infc.compiler.caching.cached_build import Workspace
from infc.compiler.caching.inputs import BuildInputs, BuildSettings
from infc.compiler.caching.lineage import with_lineage
from infc.compiler.lowering.kernels import lower
from infc.compiler.planning.memory import PlacementProblem
from infc.compiler.planning.precision import default_activation_bits
from infc.compiler.planning.program import CompiledProgram
from infc.compiler.planning.shards import ShardPlanner
from infc.compiler.programs import TracedProgram, trace_programs
from infc.compiler.stored_ir import stored_programs
from infc.compiler.write_weights import build_quantizers, write_weights
from infc.host.processor import worker_threads
from infc.ir.graph import Module
from infc.ir.printer import print_module

_LinkedWeights = tuple[dict[str, CheckpointRef], tuple[CpuLibrary, ...]]
"""The manifest's `links` and `quantizers`."""


def compile_model(inputs: BuildInputs, work: Workspace) -> None:
    """Traces the programs from their checkpoints, and packs their weights."""
    work.progress("Tracing the model", 0, 1)
    programs = trace_programs(inputs, work.dump)
    work.progress("Tracing the model", 1, 1)
    for traced in programs.values():
        for file, text in traced.source.text.files().items() if traced.program.task == "generate" else ():
            (work.folder / file).write_text(text, "utf-8")

    def weights(context: BuildContext) -> _LinkedWeights:
        return write_weights(programs, inputs.options.weights, work.folder, context, work.weight_cache)

    manifest = _compile_programs(inputs, programs, weights, work)
    files = work.weight_cache.list_files(work.folder)
    write_manifest(work.folder, manifest.model_copy(update={"files": files, "source": inputs.source_hash()}))


def compile_artifact(source: Artifact, settings: BuildSettings, work: Workspace) -> None:
    """Takes the programs from an artifact's stored IR. The manifest lists its weight files, which are not copied."""
    old = source.manifest

    def copy(names: Iterable[str]) -> None:
        for name in filter(old.files.__contains__, names):
            (work.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (work.folder / name).write_bytes(source.read(name))

    def weights(context: BuildContext) -> _LinkedWeights:
        if any(library.machine != platform.machine() for library in old.quantizers):
            return old.links, build_quantizers(old.programs, old.links, work.folder, context)
        # Weights that an earlier load has packed are cached under the hash of this very library.
        copy(name for name in old.files if name.startswith("kernels/quantizer/"))
        return old.links, old.quantizers

    copy([TOKENIZER, RESPONSE_TEMPLATE, *CHAT_TEMPLATES.values()])
    new = _compile_programs(settings, stored_programs(source), weights, work)
    files = work.cache.list_files(work.folder) | {name: old.files[name] for name in old.weight_files}
    # The toolchain still names the packages that read the model.
    kept = {
        "toolchain": old.toolchain | new.toolchain,
        "files": dict(sorted(files.items())),
        "source": old.source,
    }
    write_manifest(work.folder, with_lineage(new.model_copy(update=kept), source))


def _compile_programs(
    settings: BuildSettings,
    programs: Mapping[str, CompiledProgram],
    weights: Callable[[BuildContext], _LinkedWeights],
    work: Workspace,
) -> Manifest:
    """Lowers the kernels, plans the stages, and writes the kernels, weights and IR. The manifest lists no files."""
    options, main = settings.options, next(iter(programs.values())).program
    # A kernel's name is its hash, so programs share the kernels that are alike.
    functions = {kernel.name: kernel for each in programs.values() for kernel in each.kernels.functions}
    kernels = [lower(function, main.model.max_context) for function in functions.values()]
    bits = 16 if options.deterministic else options.activation_bits or default_activation_bits(main)
    builder = KernelBuilder(settings.backends, settings.targets, options, bits, settings.rankings)

    unplaced = {name: each.program for name, each in programs.items()}
    choices = {name: each.choices for name, each in programs.items() if isinstance(each, TracedProgram)}
    # A shard's kernels are taken to need the scratch memory of the whole ones.
    builder.choose(lambda target: kernels)
    problem = PlacementProblem(unplaced, settings.targets, options, builder.scratch_bytes(), choices)
    placed = ShardPlanner(next(iter(programs.values())), settings.previous).place(problem)
    shards = {name: each.program for name, each in placed.shards.items()}
    for function in (function for each in placed.shards.values() for function in each.kernels.functions):
        if function.name not in functions:
            functions[function.name] = function
            kernels.append(lower(function, main.model.max_context))
    needed = cache(partial(called_kernels, placed.programs, shards))
    builder.choose(lambda target: [kernel for kernel in kernels if kernel.name in needed(target)])
    tuning = builder.used_rankings()

    with worker_threads() as pool:
        context = BuildContext(work.cache, pool, work.progress)
        wait_for_kernels = builder.build(work.folder, context)
        links, quantizers = weights(context)
        built = wait_for_kernels()
    for name, each in programs.items():
        (work.folder / program_ir(name)).write_text(print_module(each.module), "utf-8")
    (work.folder / KERNEL_IR).write_text(print_module(Module(tuple(functions.values()))), "utf-8")
    if work.dump:
        binaries = shutil.ignore_patterns("*.cubin", "*.xz", "*.so")
        shutil.copytree(work.folder / "kernels", work.dump / "kernels", ignore=binaries, dirs_exist_ok=True)

    return Manifest(
        toolchain=settings.toolchain(),
        deterministic=options.deterministic,
        activation_bits=bits,
        programs=placed.programs,
        shards=shards,
        planning=placed.planning,
        kernels=built,
        links=links,
        quantizers=quantizers,
        candidates=options.candidates,
        tuning=tuning,
        files={},
    )
