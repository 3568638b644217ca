"""An artifact on another machine. Each file comes from a shared path if it is there, or is sent once and cached.

Files are fetched as they are opened, and weights are stored by layer, so a stage gets only its own.
"""

import socket
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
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


class RemoteArtifact(Artifact):
    """An artifact that can be pickled, and then opens its files on any machine."""

    def __init__(
        self, path: Path, checksum: str, manifest: Manifest, files: ArtifactFiles, server: ActorRef
    ) -> None:
        self.path, self.checksum, self.manifest = path, checksum, manifest
        self._init_weight_files()
        self._files, self._server, self._pins = files, server, ExitStack()
        """The pins keep the files from being pruned, for as long as the process lives."""
        self._places = cache(self._find)

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteArtifact, (self.path, self.checksum, self.manifest, self._files, self._server)

    def path_of(self, name: str) -> Path:
        return self._places(name)

    def digest_of(self, name: str) -> FileDigest:
        return self._files[name][1]

    def _damaged(self, problem: str) -> DamagedArtifact:
        return DamagedArtifact(f"A file of {self.path} changed while it was being loaded: {problem}.")

    def _find(self, name: str) -> Path:
        (path, stored), store = self._files[name], BuildCache()
        with suppress(OSError):
            if path.stat().st_size == stored.bytes and store.describe(path) == stored:
                return path
        fetch = partial(self._fetch, store, name)
        with store.entry("weights", digest("sent", stored.sha256), fetch) as folder:
            return self._pins.enter_context(pinned(folder)) / _NAME

    def _fetch(self, store: BuildCache, name: str, folder: Path) -> None:
        (source, stored), server, path = self._files[name], self._server, folder / _NAME
        if stored.bytes > _PIECE_BYTES:
            store.trim()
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
                f"{socket.gethostname()} cannot keep {name} in {explain_os_error(error, store.folder)} "
                "INFC_CACHE, set before `ray start`, moves that folder."
            ) from None
        if store.describe(path) != stored:
            raise DamagedArtifact(
                f"{source} is damaged, or was replaced while it was served: its hash does not match. Start the "
                "server again with a whole artifact."
            )
