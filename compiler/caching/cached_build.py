"""What a build from a model and one from an artifact have in common: the way through the build cache."""

import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from infc.artifact.writer import atomic_folder, check_outside
from infc.build_cache.store import BuildCache, pinned, size_limit
from infc.compiler.caching.build_warnings import entry_with_warnings
from infc.compiler.options import PathLike
from infc.errors import DamagedArtifact
from infc.utils.progress import Progress
from infc.utils.sizes import format_size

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
            is_cached = not dump and self._cache.has("artifacts", self.key)
            cache, weight_cache = (
                (self._cache,) * 2 if is_cached else self._choose_caches(BuildCache(scratch))
            )
            with self._entry(cache, weight_cache, dump) as entry:
                self._export(entry, weight_cache, folder, destination)
        return destination

    def _choose_caches(self, scratch: BuildCache) -> tuple[BuildCache, BuildCache]:
        """The caches for kernels and for weights. `scratch` lies beside the artifact, and goes with the build."""
        if not self._cache.is_writable():
            _log.warning("The build cache %s is not writable, so it is not used.", self._cache.folder)
            return scratch, scratch
        if not self._cache.has_room_for(size := self._packed_bytes()):
            _log.warning(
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
            self._compile(
                Workspace(folder, cache, weight_cache, Path(dump) if dump else None, self._progress)
            )
            cache.trim()

        return entry_with_warnings(weight_cache, self.key, make, again=bool(dump), quiet=quiet)


@contextmanager
def keep_entry(entry: AbstractContextManager[Path]) -> Iterator[Path]:
    """Makes an entry and lets go of its lock, but keeps it from being pruned until the block ends."""
    with ExitStack() as pin:
        with entry as folder:
            pin.enter_context(pinned(folder))
        yield folder
