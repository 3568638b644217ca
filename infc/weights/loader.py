"""Gives an artifact's weights: mapped from its files, packed from a linked checkpoint, or random."""

import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from infc.artifact.libraries import usable_libraries
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache, WatchedBuildCache, listed_files, pinned
from infc.errors import DamagedArtifact, InfcError
from infc.files.weight_files import WeightFile
from infc.formats.packing import PackedMatrix
from infc.formats.weights import FORMATS
from infc.host.processor import worker_threads
from infc.utils.progress import Progress, silent
from infc.weights.random_weights import random_weight
from infc.weights.weight_packer import Quantizer, find_checkpoint_file, pack_weights, packed_entries


def load_weight(artifact: Artifact, name: str, program: str | None = None) -> PackedMatrix | np.ndarray:
    """A packed matrix or a table of floats, by default of the main program."""
    program = program or artifact.manifest.main_name
    weight = artifact.manifest.programs[program].weights[name]
    if (file := open_weight_file(artifact, name, program)) is None:
        return (artifact.random_weight or random_weight)(name, weight.format, weight.shape)
    if weight.format == "table":
        return file.tensor(name)
    return PackedMatrix(FORMATS[weight.format], weight.shape[0], weight.shape[1], file.tensor(name))


def open_weight_file(artifact: Artifact, name: str, program: str) -> WeightFile | None:
    """The file that holds a weight, or None for a random one."""
    if (file := artifact.manifest.programs[program].weights[name].file) is None:
        return None
    # A model also runs some weights of its drafter's checkpoint.
    for owner in program, *artifact.manifest.links:
        if not artifact.digest_of(file):
            pack_linked_weights(artifact, owner)
    return artifact.mapped(file)


def pack_linked_weights(artifact: Artifact, program: str, progress: Progress = silent) -> list[str]:
    """Make the files of `--weights link` in the build cache, and return their names. They last while it is open."""
    manifest, store = artifact.manifest, BuildCache()
    if not (link := manifest.links.get(program)):
        return []
    weights = manifest.programs[program].weights
    names = sorted({str(weights[name].file) for name in link.sources})
    if all(map(artifact.digest_of, names)):
        return names
    paths, pins = check_sources(artifact, program, store, progress), ExitStack()
    library = artifact.read(usable_libraries(manifest.quantizers)[0].file) if manifest.quantizers else None
    weakref.finalize(artifact, pins.close)
    with worker_threads() as pool:
        quantizer, hashes = Quantizer(library), WatchedBuildCache()
        for name, path in pack_weights(weights, link, paths, hashes, quantizer, store, pool, progress):
            pins.enter_context(pinned(path.parent))
            artifact.linked_files[name] = path.absolute(), listed_files(path.parent)[path.name]
    store.trim()
    return names


def check_sources(artifact: Artifact, program: str, store: BuildCache, progress: Progress) -> list[Path]:
    """Check what `--weights-from` gives, even if the cache makes it needless. Returns the paths to look in."""
    link = artifact.manifest.links[program]
    try:
        for name in link.files if artifact.weights_from else ():
            find_checkpoint_file(link, name, artifact.weights_from, store, progress)
    except InfcError:
        # The paths may be for the model alone.
        if program == artifact.manifest.main_name or not link.hub:
            raise
        return []
    return artifact.weights_from


def verify_packed(artifact: Artifact, program: str, store: BuildCache, progress: Progress) -> int:
    """Check the weight files that the cache has packed, for any processor. Returns how many there are."""
    manifest, count = artifact.manifest, 0
    weights, link = manifest.programs[program].weights, manifest.links[program]
    libraries: list[str | None] = [manifest.files[each.file].sha256 for each in manifest.quantizers]
    for quantizer in libraries or [None]:
        entries = packed_entries(weights, link, quantizer)
        for done, (file, key, _) in enumerate(entries, 1):
            if not store.was_made("weights", key):
                continue
            if not store.has("weights", key):
                raise DamagedArtifact(
                    f"The linked weights are damaged: in the build cache {store.folder}, the hash of {file} does not "
                    "match. The next start packs it again from the checkpoint."
                )
            count += 1
            progress("Checking packed weights", done, len(entries))
    return count
