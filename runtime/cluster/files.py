"""An artifact on another machine. Each file comes from a shared path if it is there, or is sent once and cached.

Files are fetched as they are opened, and weights are stored by layer, so a stage gets only its own.
"""

import socket
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from infc.artifact.reader import Artifact
from infc.artifact.schema.manifest import Manifest
from infc.build_cache.store import BuildCache, digest, pinned
from infc.errors import DamagedArtifact, InfcError, explain_os_error
from infc.files.records import FileDigest
from infc.runtime.cluster.actors import ActorRef
from infc.utils.progress import Progress
from infc.weights.loader import pack_linked_weights

_PIECE_BYTES, _PIECES_AHEAD = 16 << 20, 3
_NAME = "file"
ArtifactFiles = dict[str, tuple[Path, FileDigest]]
"""By the name in the manifest: where each lies on the serving machine."""


def files_of(artifact: Artifact, progress: Progress) -> ArtifactFiles:
    """All files of an artifact. Linked weights are packed here, so that only this machine needs the checkpoint."""
    linked = [
        name for role in artifact.manifest.links for name in pack_linked_weights(artifact, role, progress)
    ]
    names = *artifact.manifest.files, *linked
    return {name: (artifact.path_of(name), stored) for name in names if (stored := artifact.digest_of(name))}


class FileServer:
    """The actor on the serving machine that gives out the artifacts' files, and no others."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        """`paths` are by the files' hashes."""
        self._paths = paths

    def read(self, sha256: str, offset: int) -> bytes:
        try:
            with self._paths[sha256].open("rb") as file:
                file.seek(offset)
                return file.read(_PIECE_BYTES)
        except OSError as error:
            raise (DamagedArtifact if isinstance(error, FileNotFoundError) else InfcError)(
                f"Cannot send {explain_os_error(error, self._paths[sha256])}"
            ) from None


@dataclass(frozen=True)
class ArtifactHandle:
    """All that another machine needs to open an artifact."""

    path: Path
    checksum: str
    manifest: Manifest
    files: ArtifactFiles
    server: ActorRef


class RemoteArtifact(Artifact):
    def __init__(self, handle: ArtifactHandle) -> None:
        self.path, self.checksum, self.manifest = handle.path, handle.checksum, handle.manifest
        self._init_weight_files()
        self._handle, self._store = handle, BuildCache()
        self._pins = ExitStack()
        """They keep the files from being pruned, for as long as the process lives."""
        self._places = cache(self._find)

    def path_of(self, name: str) -> Path:
        return self._places(name)

    def digest_of(self, name: str) -> FileDigest:
        return self._handle.files[name][1]

    def _damaged(self, problem: str) -> DamagedArtifact:
        return DamagedArtifact(f"A file of {self.path} changed while it was being loaded: {problem}.")

    def _find(self, name: str) -> Path:
        path, stored = self._handle.files[name]
        with suppress(OSError):
            if path.stat().st_size == stored.bytes and self._store.describe(path) == stored:
                return path
        with self._store.entry(
            "weights", digest("sent", stored.sha256), partial(self._fetch, name)
        ) as folder:
            return self._pins.enter_context(pinned(folder)) / _NAME

    def _fetch(self, name: str, folder: Path) -> None:
        (source, stored), server, path = self._handle.files[name], self._handle.server, folder / _NAME
        if stored.bytes > _PIECE_BYTES:
            self._store.trim()
        offsets = deque(range(0, stored.bytes, _PIECE_BYTES))
        pieces: deque[object] = deque()
        try:
            with path.open("wb") as file:
                while offsets or pieces:
                    while offsets and len(pieces) < _PIECES_AHEAD:
                        pieces.append(server.start("read", stored.sha256, offsets.popleft()))
                    file.write(server.get(pieces.popleft()))
        except OSError as error:
            raise InfcError(
                f"{socket.gethostname()} cannot keep {name} in {explain_os_error(error, self._store.folder)} "
                "INFC_CACHE, set before `ray start`, moves that folder."
            ) from None
        if self._store.describe(path) != stored:
            raise DamagedArtifact(
                f"{source} is damaged, or was replaced while it was served: its hash does not match. Start the "
                "server again with a whole artifact."
            )
