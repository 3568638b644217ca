"""Finds the checkpoint files that weights are made from, and checks that they are the very ones."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from infc.artifact.schema.sources import CheckpointRef
from infc.build_cache.store import BuildCache
from infc.errors import InfcError
from infc.files.safetensors import refuse_lfs_pointer
from infc.utils.progress import Progress

_SHARD = re.compile(r"-\d+-of-\d+\.")


def _candidates(link: CheckpointRef, name: str, place: Path) -> Iterator[Path]:
    """The paths to try. A given file stands for its neighbours too, and one of the right size may be renamed."""
    folder, size = place if place.is_dir() else place.parent, link.files[name].bytes
    if place.is_file() and place.stat().st_size == size:
        yield place
    if place.exists():
        yield from (folder / inner / name for inner in ("", link.subfolder, "onnx"))
        yield from (
            path for path in sorted(folder.glob("*.gguf")) if path.is_file() and path.stat().st_size == size
        )
    if len(link.files) == 1 and not _SHARD.search(name):
        yield place


def find_checkpoint_file(
    link: CheckpointRef, name: str, search_paths: Sequence[Path], store: BuildCache, progress: Progress
) -> Path:
    """Look in some folders or files, or with none, on the hub."""
    wanted = link.files[name]
    if search_paths:
        paths = [path for place in search_paths for path in _candidates(link, name, place) if path.is_file()]
        if not paths:
            raise InfcError(
                f"There is no {name} in {' or '.join(map(str, search_paths))}. Give --weights-from the "
                "checkpoint's folder."
            )
    elif link.hub:
        from infc.hub.client import cached_blob, download

        try:
            paths = [
                cached_blob(link.hub, wanted.sha256)
                or download(link.hub, link.revision, link.subfolder, name)
            ]
        except InfcError as error:
            raise InfcError(
                f"{error} Linked weights can also come from a copy, with --weights-from."
            ) from None
    else:
        raise InfcError(
            f"The artifact links to {name} of a checkpoint that has no hub name. Give that folder with "
            "--weights-from PATH, or the file itself."
        )
    for path in paths:
        if path.stat().st_size == wanted.bytes and store.describe(path, progress=progress) == wanted:
            return path
    refuse_lfs_pointer(paths[0])
    raise InfcError(
        f"{paths[0]} is not the file that the artifact was compiled from, which has {wanted.bytes:,} bytes and the "
        f"SHA-256 {wanted.sha256}. Download it again, or compile the artifact for these weights."
    )
