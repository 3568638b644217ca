"""Makes the weight files of an artifact that was compiled with `--weights link`."""

import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from infc.artifact.libraries import usable_libraries
from infc.build_cache.store import BuildCache, listed_files, pinned
from infc.build_cache.watched import WatchedBuildCache
from infc.errors import DamagedArtifact, InfcError
from infc.files.records import FileDigest
from infc.host.processor import worker_threads
from infc.utils.progress import Progress
from infc.weights.checkpoint_files import find_checkpoint_file
from infc.weights.quantizer import Quantizer
from infc.weights.weight_packer import pack_weights, packed_entries

if TYPE_CHECKING:
    from infc.artifact.reader import Artifact


def check_sources(artifact: "Artifact", program: str, store: BuildCache, progress: Progress) -> list[Path]:
    """Check what `--weights-from` gives, even if the cache makes it needless. Returns the places to look in."""
    link = artifact.manifest.links[program]
    try:
        for name in link.files if artifact.weights_from else ():
            find_checkpoint_file(link, name, artifact.weights_from, store, progress)
    except InfcError:
        # The paths may be for the model alone.
        if program == "model" or not link.hub:
            raise
        return []
    return artifact.weights_from


def make_weights(
    artifact: "Artifact", program: str, progress: Progress
) -> dict[str, tuple[Path, FileDigest]]:
    """Where each file lies, and what it holds. They are not pruned while the artifact is open."""
    manifest, store = artifact.manifest, BuildCache()
    link, places = manifest.links[program], check_sources(artifact, program, store, progress)
    library = artifact.read(usable_libraries(manifest.quantizers)[0].file) if manifest.quantizers else None
    weights, files, pins = manifest.programs[program].weights, {}, ExitStack()
    weakref.finalize(artifact, pins.close)
    with worker_threads() as pool:
        packed = pack_weights(
            weights, link, places, WatchedBuildCache(), Quantizer(library), store, pool, progress
        )
        for name, path in packed:
            pins.enter_context(pinned(path.parent))
            files[name] = path.absolute(), listed_files(path.parent)[path.name]
    store.trim()
    return files


def verify_packed(artifact: "Artifact", program: str, store: BuildCache, progress: Progress) -> int:
    """Check the weight files that the cache has packed, for any processor. Returns how many there are."""
    manifest, count = artifact.manifest, 0
    weights, link = manifest.programs[program].weights, manifest.links[program]
    libraries: list[str | None] = [manifest.files[each.file].sha256 for each in manifest.quantizers]
    for quantizer in libraries or [None]:
        entries = packed_entries(weights, link, quantizer)
        for done, (file, (key, _)) in enumerate(entries.items(), 1):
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
