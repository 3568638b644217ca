"""Puts the weights into an artifact: packed, or as links to the checkpoint for the first load to pack."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from infc.artifact.schema.kernels import CpuLibrary
from infc.artifact.schema.program import Program
from infc.artifact.schema.sources import CheckpointRef
from infc.build_cache.store import BuildCache, WatchedBuildCache
from infc.compiler.backends.base import BuildContext
from infc.compiler.backends.cpu.c_compiler import CCompiler, best_instruction_set, instruction_sets
from infc.compiler.backends.cpu.libraries import LibraryBuilder
from infc.compiler.programs import TracedProgram
from infc.files.safetensors import write_tensors
from infc.formats.packing import pack_dense
from infc.formats.weights import FORMATS, DenseFormat
from infc.templates.c.library import render_quantizer
from infc.weights.weight_packer import Quantizer, needs_search, pack_weights, stored_as

_QUANTIZER = "kernels/quantizer/quantize"


def write_weights(
    programs: Mapping[str, TracedProgram],
    how: str,
    folder: Path,
    context: BuildContext,
    weight_cache: BuildCache,
) -> tuple[dict[str, CheckpointRef], tuple[CpuLibrary, ...]]:
    """Write the constants, and pack or link the rest. Returns the manifest's links and quantisers."""
    for traced in programs.values():
        _write_constants(traced, folder)
    if how == "random":
        return {}, ()
    links = {key: _link(traced) for key, traced in programs.items()}
    plans = {key: traced.program for key, traced in programs.items()}
    if how == "link":
        return links, build_quantizers(plans, links, folder, context)

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = build_quantizers(plans, links, Path(scratch), context, for_here=True)
        quantizer = Quantizer(Path(scratch, built[0].file).read_bytes() if built else None)
    for key, traced in programs.items():
        files, weights = traced.checkpoint.folder, traced.program.weights
        paths, hashes = [] if files.hub else [files.path], WatchedBuildCache(context.store.folder)
        for name, path in pack_weights(
            weights, links[key], paths, hashes, quantizer, weight_cache, context.pool, context.progress
        ):
            weight_cache.share(path, folder / name)
    return {}, ()


def build_quantizers(
    programs: Mapping[str, Program],
    links: Mapping[str, CheckpointRef],
    folder: Path,
    context: BuildContext,
    for_here: bool = False,
) -> tuple[CpuLibrary, ...]:
    """Compile the C libraries that quantise these weights. Formats that need no search need none."""
    used = {
        format
        for key, link in links.items()
        for name, source in link.sources.items()
        if (format := programs[key].weights[name].format) != source.format
    }
    if not (formats := [format for name, format in FORMATS.items() if name in used and needs_search(format)]):
        return ()
    sets = [best_instruction_set()] if for_here else instruction_sets()
    builder = LibraryBuilder(CCompiler(), context.store, context.pool)
    return builder.libraries(render_quantizer(formats), folder, _QUANTIZER, sets)()


def _link(traced: TracedProgram) -> CheckpointRef:
    ops, checkpoint, folder = traced.weight_ops, traced.checkpoint, traced.checkpoint.folder
    sources = {name: traced.source.weight_source(op) for name, op in ops.items() if "tensor" in op.attributes}
    needed = {file for source in sources.values() for file in source.files}
    files = {name: file for name, file in checkpoint.weight_files.items() if name in needed}
    return CheckpointRef(
        hub=folder.hub, revision=folder.revision, subfolder=folder.subfolder, files=files, sources=sources
    )


def _write_constants(traced: TracedProgram, folder: Path) -> None:
    """Write what the model's code computes, such as the rotary tables, and the adapters' matrices."""
    weights = traced.program.weights
    if names := [name for name, op in traced.weight_ops.items() if "tensor" not in op.attributes]:
        path = folder / str(weights[names[0]].file)
        path.parent.mkdir(parents=True, exist_ok=True)

        def data(name: str) -> np.ndarray:
            values, format = traced.module.constants[name], FORMATS.get(weights[name].format)
            if isinstance(format, DenseFormat):
                return pack_dense(format, values).words
            return values.astype(np.float32)

        # Matrices come first, as their sizes keep every one of them aligned.
        names.sort(key=lambda name: weights[name].format == "table")
        write_tensors(path, {name: stored_as(weights[name]) for name in names}, map(data, names))
