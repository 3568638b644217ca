"""The build cache: folders of files, each under a hash of all that went into it.

An entry is `KIND/KEY/files/`, beside an index of those files' hashes that is written last. Whoever makes, reads
or removes an entry holds the lock on `KIND/KEY`, so builds that run together make each entry once. A shared
lock on `files` only keeps the entry from being pruned.
"""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import RootModel

from infc.build_cache.check_cache import cache_folder
from infc.errors import InfcError
from infc.files.folders import list_files, open_descriptor
from infc.files.hashes import FileStamp, HashCache, file_stamp
from infc.files.mappings import faulted_files
from infc.files.records import FileDigest, RelativePath
from infc.utils.paths import user_path, writing_to
from infc.utils.progress import Progress, silent
from infc.utils.sizes import GB, parse_size

KINDS = "artifacts", "weights", "kernels"
DEFAULT_BYTES = 50 * GB
_DAY = 86400

_Index = RootModel[dict[RelativePath, FileDigest]]


def digest(*facts: object) -> str:
    """A cache key for any values that JSON can hold."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def size_limit() -> int:
    return parse_size(text, minimum=0) if (text := os.environ.get("INFC_CACHE_SIZE")) else DEFAULT_BYTES


def listed_files(folder: Path) -> dict[str, FileDigest]:
    """What an entry's folder held when it was made."""
    return _Index.model_validate_json(folder.with_name("index.json").read_bytes()).root


@contextmanager
def pinned(folder: Path) -> Iterator[Path]:
    """Keep an entry from being pruned, without making others wait. Enter this while the entry is held."""
    with open_descriptor(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield folder


@dataclass(frozen=True)
class BuildCacheUsage:
    """The disk space of one entry."""

    kind: str
    path: Path
    last_used: float
    sizes: dict[int, int]
    """The size of each file by its inode, since entries share files."""


class BuildCache:
    """The build cache in a folder, by default the user's. With `rehash`, no remembered hash is trusted."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, rehash: bool = False) -> None:
        self.folder = user_path(folder) if folder else cache_folder()
        self._root = self.folder / "builds-v1"
        self.hashes = HashCache(self._root / "hashes", rehash)

    def is_writable(self) -> bool:
        with suppress(OSError):
            self._root.mkdir(parents=True, exist_ok=True)
        return os.access(self._root, os.W_OK)

    def describe(self, path: Path, progress: Progress = silent) -> FileDigest:
        with path.open("rb") as file:
            return self.hashes.describe(file.fileno(), path.name, progress)

    def share(self, source: Path, destination: Path) -> None:
        """Hard-links a file, or copies it. Never link the cache to a user's folder: a write would reach both."""
        destination.parent.mkdir(parents=True, exist_ok=True)
        with open_descriptor(source) as descriptor:
            known = self.hashes.lookup(descriptor, before := file_stamp(descriptor))
            try:
                destination.hardlink_to(source)
            except OSError:
                shutil.copyfile(source, destination)
            # The link has changed the file's ctime, which is no reason to hash it again.
            if known and not (after := file_stamp(descriptor)).differs_beyond_ctime(before):
                self.hashes.store(descriptor, after, known)

    def has(self, kind: str, key: str) -> bool:
        return self._is_intact(self._root / kind / key)

    def was_made(self, kind: str, key: str) -> bool:
        """Whether an entry exists, even a damaged one."""
        return (self._root / kind / key / "index.json").exists()

    def has_room_for(self, size: int) -> bool:
        """Whether that many bytes are within its limit, and leave as much again free on its disk."""
        return self.is_writable() and size <= min(size_limit(), shutil.disk_usage(self._root).free // 2)

    def list_files(self, folder: Path) -> dict[str, FileDigest]:
        return list_files(folder, self.describe)

    @contextmanager
    def entry(
        self, kind: str, key: str, make: Callable[[Path], object], again: bool = False
    ) -> Iterator[Path]:
        """The entry's folder, which stays until the block ends. `make` fills it if it is absent or damaged."""
        entry_path = self._root / kind / key
        folder, index = entry_path / "files", entry_path / "index.json"
        if not (self.is_writable() or self._is_intact(entry_path)):
            raise InfcError(
                f"The build cache {self.folder} is not writable. Give --cache-dir another folder."
            )
        with _locked(entry_path):
            if again or not self._is_intact(entry_path):
                index.unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                try:
                    with writing_to(self.folder):
                        make(folder)
                        index.write_text(_Index(self.list_files(folder)).model_dump_json())
                except BaseException:
                    shutil.rmtree(entry_path, ignore_errors=True)
                    raise
            with suppress(OSError):
                os.utime(entry_path)
            yield folder

    def _is_intact(self, entry_path: Path) -> bool:
        try:
            return listed_files(entry_path / "files") == self.list_files(entry_path / "files")
        except (OSError, ValueError):
            return False

    def usage(self) -> list[BuildCacheUsage]:
        """Every entry, the longest unused first."""
        found = []
        for kind in KINDS:
            for entry_path in self._root.glob(f"{kind}/*"):
                # Another process may be removing it.
                with suppress(FileNotFoundError):
                    files = (path.stat() for path in entry_path.rglob("*") if path.is_file())
                    sizes = {file.st_ino: file.st_size for file in files}
                    found.append(BuildCacheUsage(kind, entry_path, entry_path.stat().st_mtime, sizes))
        return sorted(found, key=lambda usage: usage.last_used)

    def prune(self, max_bytes: int, min_days: float = 0, max_days: float | None = None) -> tuple[int, int]:
        """Remove entries that are not in use, oldest first. Returns how many went, and their bytes."""
        entries, now, removed, freed = self.usage(), time.time(), 0, 0
        holders = Counter(inode for entry in entries for inode in entry.sizes)
        total = total_bytes(entries)
        for entry in entries:
            days = (now - entry.last_used) / _DAY
            too_large = (total - freed > max_bytes or not max_bytes) and days >= min_days
            if too_large or (max_days is not None and days > max_days):
                with suppress(BlockingIOError), _locked(entry.path, fcntl.LOCK_NB):
                    with suppress(FileNotFoundError), open_descriptor(entry.path / "files") as pin:
                        fcntl.flock(pin, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(entry.path)
                    holders.subtract(entry.sizes.keys())
                    freed += sum(size for inode, size in entry.sizes.items() if not holders[inode])
                    removed += 1
        for memo in self.hashes.folder.glob("*"):
            with suppress(FileNotFoundError):
                if not max_bytes or now - memo.stat().st_mtime > 90 * _DAY:
                    memo.unlink()
        return removed, freed

    def trim(self) -> None:
        """Keep to the size limit after making entries, but never at the cost of today's."""
        with suppress(OSError):
            self.prune(size_limit(), min_days=1)


def total_bytes(entries: list[BuildCacheUsage]) -> int:
    return sum({inode: size for entry in entries for inode, size in entry.sizes.items()}.values())


@contextmanager
def _locked(entry_path: Path, flags: int = 0) -> Iterator[None]:
    """Locks an entry's folder, and starts again if the last holder has removed it."""
    while True:
        with suppress(FileExistsError):
            entry_path.mkdir(parents=True)
        try:
            descriptor = os.open(entry_path, os.O_RDONLY)
        except FileNotFoundError:
            if entry_path.parent.is_dir() and not entry_path.is_symlink():
                continue
            raise
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
            if os.fstat(descriptor).st_nlink:
                yield
                return
        finally:
            os.close(descriptor)


class WatchedBuildCache(BuildCache):
    """A build cache that keeps a list of the files that it has hashed.

    Their hashes are the keys of cache entries. An entry that was made from other bytes would be served for ever.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        super().__init__(folder)
        self._hashed: dict[Path, tuple[FileStamp, FileDigest]] = {}
        self._earlier_faults = len(faulted_files)

    def describe(self, path: Path, progress: Progress = silent) -> FileDigest:
        stamp, found = file_stamp(path), super().describe(path, progress)
        self._hashed.setdefault(path, (stamp, found))
        return found

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises if one of those files changes during the block, in place of any error that the change caused."""
        try:
            yield
        except Exception:
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        faulted = {path.resolve() for path in faulted_files[self._earlier_faults :]}
        for path, (stamp, found) in self._hashed.items():
            with suppress(OSError):
                now = file_stamp(path)
                is_same = not now.differs_beyond_ctime(stamp) and (
                    now == stamp or self.describe(path) == found
                )
                if is_same and path.resolve() not in faulted:
                    continue
            raise InfcError(
                f"{path} changed while infc was reading it, or its disk failed. Nothing was kept of it. Try again "
                "when the file is complete."
            ) from None
