"""The way of every build through the build cache: into an entry, with its warnings, and out to the user's folder."""

import json
import logging
import shutil
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from infc.artifact.writer import atomic_folder, check_outside, manifest_text
from infc.build_cache.store import BuildCache, pinned, size_limit
from infc.compiler.options import PathLike
from infc.errors import DamagedArtifact, warn
from infc.files.folders import list_files
from infc.files.records import FileDigest
from infc.host.processor import worker_threads
from infc.utils.progress import Progress
from infc.utils.sizes import format_size

_WARNINGS_FILE = "warnings.json"
_log = logging.getLogger("infc")


@dataclass(frozen=True)
class Workspace:
    """Where the driver writes. `folder` is an entry of `weight_cache`, and kernels go through `cache`."""

    folder: Path
    cache: BuildCache
    weight_cache: BuildCache
    dump: Path | None
    progress: Progress


class CachedBuild(ABC):
    """A build that is compiled into the cache under its `key`, unless it is there, and then copied out."""

    def __init__(self, cache_dir: PathLike | None, progress: Progress) -> None:
        self._cache, self._progress, self.was_cached = BuildCache(cache_dir), progress, True
        # A wrong $INFC_CACHE_SIZE should fail now, not after the work.
        size_limit()

    @property
    @abstractmethod
    def key(self) -> str: ...

    @abstractmethod
    def _destination(self, output: PathLike | None, dump: PathLike | None) -> Path: ...

    @abstractmethod
    def _compile(self, work: Workspace) -> None: ...

    @abstractmethod
    def _export(self, entry: Path, cache: BuildCache, folder: Path, destination: Path) -> None:
        """Fills `folder`, which then replaces `destination`. If it stays empty, the destination is left alone."""

    def _packed_bytes(self) -> int:
        """The size of the weights that the entry will hold."""
        return 0

    def write(self, output: PathLike | None, dump: PathLike | None = None) -> Path:
        """Writes the artifact, and returns its folder."""
        destination = self._destination(output, dump)
        check_outside(destination, {"--dump": dump, "The build cache": self._cache.folder})
        # A copy finds damage that changed no file's times. The cache then knows of it, and makes that entry again.
        with suppress(DamagedArtifact):
            return self._write(destination, dump)
        return self._write(destination, dump)

    def _write(self, destination: Path, dump: PathLike | None) -> Path:
        with atomic_folder(destination) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
            cache = weight_cache = self._cache
            if dump or not self._cache.has("artifacts", self.key):
                cache, weight_cache = self._choose_caches(BuildCache(scratch))
            with self._entry(cache, weight_cache, dump) as entry:
                self._export(entry, weight_cache, folder, destination)
        return destination

    def _choose_caches(self, scratch: BuildCache) -> tuple[BuildCache, BuildCache]:
        """The caches for kernels and for weights. `scratch` lies beside the artifact, and goes with the build."""
        if not self._cache.is_writable():
            warn("The build cache %s is not writable, so it is not used.", self._cache.folder)
            return scratch, scratch
        if not self._cache.has_room_for(size := self._packed_bytes()):
            warn(
                "The build cache has no room for %s of weights, so it keeps only the kernels.",
                format_size(size),
            )
            return self._cache, scratch
        return self._cache, self._cache

    def _entry(
        self, cache: BuildCache, weight_cache: BuildCache, dump: PathLike | None = None, quiet: bool = False
    ) -> AbstractContextManager[Path]:
        def make(folder: Path) -> None:
            self.was_cached = False
            dump_folder = Path(dump) if dump else None
            self._compile(Workspace(folder, cache, weight_cache, dump_folder, self._progress))
            cache.trim()

        return entry_with_warnings(weight_cache, self.key, make, again=bool(dump), quiet=quiet)


@contextmanager
def keep_entry(entry: AbstractContextManager[Path]) -> Iterator[Path]:
    """Makes an entry and lets go of its lock, but keeps it from being pruned until the block ends."""
    with ExitStack() as pin:
        with entry as folder:
            pin.enter_context(pinned(folder))
        yield folder


@contextmanager
def record_warnings(quiet: bool) -> Iterator[list[str]]:
    """Collects the warnings that this thread logs. With `quiet` they are not shown, nor seen by an outer call."""
    warnings: list[str] = []
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        if is_own := record.thread == thread and record.levelno == logging.WARNING:
            warnings.append(record.getMessage())
        return not (is_own and quiet)

    _log.filters.insert(0, is_shown)
    try:
        yield warnings
    finally:
        _log.removeFilter(is_shown)


@contextmanager
def entry_with_warnings(
    cache: BuildCache, key: str, make: Callable[[Path], None], again: bool = False, quiet: bool = False
) -> Iterator[Path]:
    """An artifact's entry, which keeps its build's warnings and gives them again. A `quiet` caller is shown none."""
    shown: list[str] = []

    def make_and_record(folder: Path) -> None:
        nonlocal shown
        with record_warnings(quiet) as shown:
            make(folder)
        (folder / _WARNINGS_FILE).write_text(json.dumps(shown))

    with cache.entry("artifacts", key, make_and_record, again) as folder:
        for warning in () if quiet or shown else json.loads((folder / _WARNINGS_FILE).read_bytes()):
            warn("%s", warning)
        yield folder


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
