"""Copies a build from its cache entry to the user's folder."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from infc.artifact.writer import manifest_text
from infc.build_cache.store import BuildCache
from infc.errors import DamagedArtifact
from infc.files.folders import list_files
from infc.files.records import FileDigest
from infc.host.processor import worker_threads


class Exporter:
    """A cached build under its models' names. They come from folders' names, so they are no part of its key."""

    def __init__(self, entry: Path, cache: BuildCache, names: Mapping[str, str]) -> None:
        document = json.loads((entry / "manifest.json").read_bytes())
        del document["infc_checksum"]
        for program, name in names.items():
            document["programs"][program]["model"]["name"] = name
        self._entry, self._cache, self._manifest = entry, cache, manifest_text(document).encode()
        self._files = {name: FileDigest(**file) for name, file in document["files"].items()}

    def is_at(self, folder: Path) -> bool:
        """Whether a folder holds exactly this artifact already."""
        manifest = folder / "manifest.json"
        if not manifest.is_file() or manifest.read_bytes() != self._manifest:
            return False
        found = list_files(folder, self._cache.describe)
        del found[manifest.name]
        return found == self._files

    def copy_to(self, folder: Path, elsewhere: Mapping[str, Path] = {}, in_place: bool = False) -> None:
        """Files that are `elsewhere`, in another artifact, need no copy if this one replaces that `in_place`."""

        def copy(name: str) -> None:
            source, destination = elsewhere.get(name, self._entry / name), folder / name
            destination.parent.mkdir(parents=True, exist_ok=True)
            if in_place and name in elsewhere and not source.is_symlink():
                self._cache.share(source, destination)
            else:
                shutil.copyfile(source, destination)
            # The artifact's first start finds this hash, and need not read the file again.
            if self._cache.describe(destination) != self._files[name]:
                BuildCache(self._cache.folder, rehash=True).describe(source)
                raise DamagedArtifact(f"{source} is damaged, or changed while it was being copied.")

        with worker_threads() as pool:
            list(pool.map(copy, self._files))
        (folder / "manifest.json").write_bytes(self._manifest)

    def link_to(self, folder: Path) -> None:
        for name in self._files:
            self._cache.share(self._entry / name, folder / name)
        (folder / "manifest.json").write_bytes(self._manifest)
