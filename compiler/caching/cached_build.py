"""Makes an artifact of a cached build.

A model's name is its folder's, and moving that must rebuild nothing. So the name is put in last.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import ParamSpec

from infc.artifact.writer import manifest_text, write_manifest
from infc.build_cache.store import BuildCache
from infc.errors import DamagedArtifact
from infc.files.folders import list_files
from infc.files.records import FileDigest
from infc.host.processor import worker_threads

_Arguments = ParamSpec("_Arguments")


def retry_if_damaged(write: Callable[_Arguments, Path]) -> Callable[_Arguments, Path]:
    """A copy finds damage that changed no file's times. The cache then knows of it, and makes that entry again."""

    @wraps(write)
    def write_again(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Path:
        with suppress(DamagedArtifact):
            return write(*arguments, **keywords)
        return write(*arguments, **keywords)

    return write_again


class CachedBuild:
    def __init__(self, built: Path, names: Mapping[str, str]) -> None:
        self._built, self._document = built, json.loads((built / "manifest.json").read_bytes())
        del self._document["infc_checksum"]
        for program, name in names.items():
            self._document["programs"][program]["model"]["name"] = name
        self._files = {name: FileDigest(**file) for name, file in self._document["files"].items()}

    def is_at(self, folder: Path, store: BuildCache) -> bool:
        manifest = folder / "manifest.json"
        if not manifest.is_file() or manifest.read_bytes() != manifest_text(self._document).encode():
            return False
        found = list_files(folder, store.describe)
        del found[manifest.name]
        return found == self._files

    def copy_to(
        self, folder: Path, store: BuildCache, elsewhere: Mapping[str, Path] = {}, moves: bool = False
    ) -> None:
        """Files that are `elsewhere`, in another artifact, need no copy if this one `moves` into its place."""

        def copy(name: str) -> None:
            source, destination = elsewhere.get(name, self._built / name), folder / name
            destination.parent.mkdir(parents=True, exist_ok=True)
            if moves and name in elsewhere and not source.is_symlink():
                store.share(source, destination)
            else:
                shutil.copyfile(source, destination)
            # The artifact's first start finds this hash, and need not read the file again.
            if store.describe(destination) != self._files[name]:
                BuildCache(store.folder, rehash=True).describe(source)
                raise DamagedArtifact(f"{source} is damaged, or changed while it was being copied.")

        with worker_threads() as pool:
            list(pool.map(copy, self._files))
        write_manifest(folder, self._document)

    def link_to(self, folder: Path, store: BuildCache) -> None:
        for name in self._files:
            store.share(self._built / name, folder / name)
        write_manifest(folder, self._document)
