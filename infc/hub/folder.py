"""The folder of a model's files, which is on a disk or is a repository on the hub.

The hub tells a file's hash and serves parts of it, so a file is downloaded only when its weights have to be packed.
"""

import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants

from infc.build_cache.store import BuildCache
from infc.errors import InfcError
from infc.files.records import FileDigest
from infc.files.safetensors import StoredTensor, parse_header, read_header
from infc.hub.client import cache_folder, cached_blob, download, request_with_retries
from infc.hub.names import HubName
from infc.utils.progress import Progress, silent

_Result = TypeVar("_Result")
_MAX_PREFIX_BYTES = 1 << 26


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    hub: str | None = None
    revision: str | None = None
    subfolder: str = ""
    listing: tuple[str, ...] | None = field(default=None, compare=False, repr=False)
    """All of the repository's files, by their paths from its root. With None, those on disk are all that is known."""
    is_offline: bool = field(default=False, compare=False)
    branch: str = field(default="main", compare=False)
    """The revision as the user gave it."""
    uses_saved_hashes: bool = field(default=False, compare=False)
    """Whether the hashes that the hub once gave stand for files that are absent. A cached build needs no more."""

    def __str__(self) -> str:
        """The folder's name, as the user would give it."""
        if not self.hub:
            return str(self.path)
        return str(HubName(self.hub, self.branch)) + f":{self.subfolder}/" * bool(self.subfolder)

    def inner(self, subfolder: str) -> "ModelFolder":
        inside = posixpath.join(self.subfolder, subfolder).rstrip("/") if self.hub else ""
        return replace(self, path=self.path / subfolder, subfolder=inside)

    def pinned(self) -> "ModelFolder":
        """The same commit, without what was learned about the hub while choosing it."""
        return ModelFolder(self.path, self.hub, self.revision, self.subfolder)

    def glob(self, *patterns: str) -> list[str]:
        """The files that match, whether or not they have been downloaded."""
        if self.listing is None:
            paths = (path for pattern in patterns for path in self.path.glob(pattern) if path.is_file())
            return sorted({path.relative_to(self.path).as_posix() for path in paths})
        prefix = posixpath.join(self.subfolder, "")
        names = (name.removeprefix(prefix) for name in self.listing if name.startswith(prefix))
        return sorted(
            name
            for name in names
            if any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)
        )

    def has(self, name: str) -> bool:
        if self.listing is None:
            return (self.path / name).is_file()
        return posixpath.join(self.subfolder, name) in self.listing

    def is_remote(self, name: str) -> bool:
        return bool(self.hub) and not (self.path / name).is_file()

    def size(self, name: str) -> int | None:
        """A file's size, or None if there is no such file."""
        if self.is_remote(name):
            return (found.size or 0) if (found := self._request(name, file_metadata)) else None
        return path.stat().st_size if (path := self.path / name).is_file() else None

    def describe(self, name: str, store: BuildCache, progress: Progress = silent) -> FileDigest:
        """A file's size and hash, from the hub if it can tell them."""
        if self.uses_saved_hashes and self.is_remote(name):
            with suppress(OSError, ValueError):
                return FileDigest.model_validate_json(self._hash_record(name).read_bytes())
        found = self._request(name, file_metadata) if self.is_remote(name) else None
        # Only a file in large-file storage is tagged with its SHA-256.
        if not (found and found.size and found.etag and len(found.etag) == 64):
            return store.describe(self.fetch(name), progress=progress)
        if cached_blob(str(self.hub), found.etag):
            # This only links it into the new commit's folder, which then works with no network too.
            self.fetch(name)
        described = FileDigest(bytes=found.size, sha256=found.etag)
        with suppress(OSError):
            (record := self._hash_record(name)).parent.mkdir(parents=True, exist_ok=True)
            record.write_text(described.model_dump_json())
        return described

    def _hash_record(self, name: str) -> Path:
        file = quote(posixpath.join(self.subfolder, name), safe="")
        return cache_folder(str(self.hub)) / ".infc/hashes" / str(self.revision) / f"{file}.json"

    def fetch(self, name: str) -> Path:
        if not self.is_remote(name):
            return self.path / name
        self._require_hub(name)
        return download(str(self.hub), self.revision, self.subfolder, name)

    def read(self, name: str, offset: int, count: int) -> bytes:
        def request(url: str) -> bytes | None:
            from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

            span = {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
            with get_session().stream("GET", url, headers=build_hf_headers() | span, timeout=60) as got:
                hf_raise_for_status(got)
                if got.status_code == 206:
                    return got.read()
                # Some mirrors serve only whole files, of which a header needs only the start.
                end = offset + count
                return next(got.iter_bytes(end), b"")[offset:end] if end <= _MAX_PREFIX_BYTES else None

        if self.is_remote(name) and (data := self._request(name, request) if count else b"") is not None:
            return data
        with self.fetch(name).open("rb") as file:
            file.seek(offset)
            return file.read(count)

    def tensors(self, name: str) -> dict[str, StoredTensor]:
        """List a safetensors file. The tensors of one that is still on the hub cannot be mapped."""
        if not self.is_remote(name):
            return read_header(self.path / name, "Download or copy the checkpoint again.")
        remedy = f"Choose another copy of the model than {self}."
        return parse_header(self.path / name, self.size(name) or 0, partial(self.read, name), remedy)

    def _request(self, name: str, request: Callable[[str], _Result]) -> _Result:
        """Call `request` with a file's address, with retries."""
        self._require_hub(name)
        hub = str(self.hub)
        url = huggingface_hub.hf_hub_url(hub, name, subfolder=self.subfolder, revision=self.revision)
        problem = f"The hub did not supply {name} of {hub}"
        return request_with_retries(partial(request, url), problem, hub, self.revision)

    def _require_hub(self, name: str) -> None:
        if self.is_offline:
            raise InfcError(f"{name} has not been downloaded.")


def file_metadata(url: str) -> "huggingface_hub.HfFileMetadata | None":
    """Ask the hub for a file's size, hash and commit. None if the repository has no such file."""
    with suppress(huggingface_hub.errors.EntryNotFoundError):
        return huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return None
