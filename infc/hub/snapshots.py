"""Chooses the commit of a hub repository that a build reads, with the network or without it.

The hub's cache is shared with other programs, which offline read the commit that `refs/BRANCH` names. A build
downloads as little as it can, so that reference moves only to a commit whose folder has every file of the last one.
infc keeps its own record, in `.infc/` beside `refs/`: the commits that each branch has named, and their files.
"""

import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import huggingface_hub

from infc.errors import InfcError, warn
from infc.hub.client import MAX_WAIT_SECONDS, HubError, cache_folder, request_with_retries
from infc.hub.folder import ModelFolder, file_metadata
from infc.hub.names import HubName

_COMMIT = re.compile("[0-9a-f]{40}")
_WAIT_WITH_A_COPY = 10
_Opened = TypeVar("_Opened")


class _RevisionCache:
    """What the hub's cache knows about one revision of a repository. A cache that cannot be written learns nothing."""

    def __init__(self, name: HubName) -> None:
        self.name, self._root = name, cache_folder(name.repository)
        self._reference = self._root / "refs" / name.revision
        self._history = self._root / ".infc/branches" / quote(name.revision, safe="")
        self._is_pinned = bool(_COMMIT.fullmatch(name.revision))

    def folder(self, commit: str, listing: tuple[str, ...] | None) -> ModelFolder:
        path, name = self._snapshot(commit), self.name
        return ModelFolder(path, name.repository, commit, listing=listing, branch=name.revision)

    def commits(self) -> list[str]:
        """The cached commits, latest first. A reference that infc has not seen was written by another program since."""
        own = _lines(self._history)
        shared = [commit for commit in _lines(self._reference) if commit not in own]
        known = [self.name.revision] if self._is_pinned else shared + own
        return [commit for commit in known if _COMMIT.fullmatch(commit) and self._snapshot(commit).is_dir()]

    def listing(self, commit: str) -> tuple[str, ...] | None:
        return tuple(_lines(self._root / ".infc/files" / commit)) or None

    def record(self, root: ModelFolder) -> None:
        with suppress(OSError):
            root.path.mkdir(parents=True, exist_ok=True)
            _replace(self._root / ".infc/files" / str(root.revision), "\n".join(root.listing or ()))
            if not self._is_pinned:
                _replace(self._history, "\n".join(dict.fromkeys([str(root.revision), *self.commits()])))

    def move_reference(self, root: ModelFolder) -> None:
        earlier = (ModelFolder(self._snapshot(commit)) for commit in _lines(self._reference))
        held = (name for folder in earlier for name in folder.glob("**/*"))
        if not self._is_pinned and not any(map(root.is_remote, held)):
            with suppress(OSError):
                _replace(self._reference, str(root.revision))

    def _snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit


def open_snapshot(name: HubName, opener: Callable[[ModelFolder], _Opened]) -> _Opened:
    """Calls `opener` with the repository's root at one commit, however the branch moves meanwhile.

    Without the hub, that is the latest commit for which the cache has all that `opener` asks for. If there is
    none, it is the latest whose weights' hashes are known, since their build may be cached.
    """
    cache = _RevisionCache(name)
    try:
        root = _resolve(cache, _WAIT_WITH_A_COPY if cache.commits() else MAX_WAIT_SECONDS)
    except HubError as error:
        try:
            return _open_cached(cache, opener, error)
        except HubError:
            if not (error.is_transient and cache.commits()):
                raise
        root = _resolve(cache, MAX_WAIT_SECONDS)
    cache.record(root)
    opened = opener(root)
    cache.move_reference(root)
    return opened


def _resolve(cache: _RevisionCache, max_wait: float) -> ModelFolder:
    def request() -> ModelFolder:
        repository, revision = cache.name.repository, cache.name.revision
        if not _COMMIT.fullmatch(revision):
            # The commit is the one whose files are served. A mirror's description of a branch may name an older one.
            found = file_metadata(huggingface_hub.hf_hub_url(repository, "config.json", revision=revision))
            revision = (found and found.commit_hash) or revision
        if _COMMIT.fullmatch(revision) and (listing := cache.listing(revision)):
            return cache.folder(revision, listing)
        about = huggingface_hub.HfApi().model_info(repository, revision=revision, timeout=30)
        if not _COMMIT.fullmatch(commit := revision if _COMMIT.fullmatch(revision) else str(about.sha)):
            raise ValueError("its answer names no commit")
        return cache.folder(commit, tuple(file.rfilename for file in about.siblings or ()))

    problem = f"{cache.name} is not a folder, and the hub did not supply it"
    return request_with_retries(request, problem, cache.name.repository, cache.name.revision, max_wait)


def _open_cached(cache: _RevisionCache, opener: Callable[[ModelFolder], _Opened], error: HubError) -> _Opened:
    failures: list[InfcError] = []
    # A hub that will soon answer is waited for, since the weights may turn out to be needed.
    attempts = [False] if error.is_transient else [False, True]
    for uses_saved_hashes, commit in product(attempts, cache.commits()):
        folder = cache.folder(commit, cache.listing(commit))
        try:
            opened = opener(replace(folder, is_offline=True, uses_saved_hashes=uses_saved_hashes))
        except InfcError as failure:
            failures.append(failure)
            continue
        if commit != cache.commits()[0] or not huggingface_hub.constants.HF_HUB_OFFLINE:
            warn(
                f"The cached commit {commit[:12]} of {cache.name} is used, since the hub supplied none: {error.cause}"
            )
        return opened
    if failures:
        raise HubError(error.problem, f"{error.cause} The cached copy cannot be used: {failures[0]}")
    raise error


def _lines(path: Path) -> list[str]:
    with suppress(OSError, ValueError):
        return path.read_text("utf-8").splitlines()
    return []


def _replace(path: Path, text: str) -> None:
    if _lines(path) != text.splitlines():
        path.parent.mkdir(parents=True, exist_ok=True)
        (new := path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")).write_text(text, "utf-8")
        new.replace(path)
