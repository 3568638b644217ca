"""Notices a checkpoint that changes between being hashed and being read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from infc.build_cache.store import BuildCache
from infc.errors import InfcError
from infc.files.hashes import FileStamp, file_stamp
from infc.files.mappings import faulted_files
from infc.files.records import FileDigest
from infc.utils.progress import Progress, silent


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
                is_same = now == stamp or (
                    not now.differs_beyond_ctime(stamp) and self.describe(path) == found
                )
                if is_same and path.resolve() not in faulted:
                    continue
            raise InfcError(
                f"{path} changed while infc was reading it, or its disk failed. Nothing was kept of it. Try again "
                "when the file is complete."
            ) from None
