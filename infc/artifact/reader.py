"""Opens an artifact. Every file is checked against the manifest before it is used."""

import hashlib
import json
import lzma
import os
import shlex
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from pydantic import ValidationError

from infc.artifact.format4 import read_format4
from infc.artifact.layout import refuse_archive
from infc.artifact.schema.kernels import HOST, KernelLaunch
from infc.artifact.schema.manifest import FORMAT_VERSION, Manifest, called_kernels
from infc.build_cache.store import BuildCache
from infc.errors import DamagedArtifact, InfcError, explain_validation_error
from infc.files.records import FileDigest
from infc.files.safetensors import refuse_lfs_pointer
from infc.files.weight_files import WeightFile
from infc.utils.paths import user_path

REMEDY = "Copy the artifact again, or rebuild it with `infc compile`."
_Taken = TypeVar("_Taken")


def checksum(document: dict[str, Any]) -> str:
    """The hash of a manifest's content, whatever its spacing or line ends."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _parse_manifest(file: Path, data: bytes, shown_path: object) -> tuple[Manifest, str]:
    """Checks a manifest, and migrates one of the older format. Returns it with its checksum."""
    try:
        document = json.loads(data)
        version, expected = document["format_version"], document.pop("infc_checksum")
    except (ValueError, KeyError, TypeError):
        refuse_lfs_pointer(file)
        raise InfcError(f"{file} is damaged, or is not infc's. {REMEDY}") from None
    if version not in (4, FORMAT_VERSION):
        raise InfcError(
            f"{shown_path} has format version {version}, and this infc reads 4 to {FORMAT_VERSION}. "
            "Upgrade infc, or rebuild the artifact with `infc compile MODEL`."
        )
    if checksum(document) != expected:
        raise InfcError(f"{file} is damaged: its checksum does not match. {REMEDY}")
    try:
        return read_format4(document) if version == 4 else Manifest.model_validate(document), expected
    except ValidationError as error:
        cause = explain_validation_error(error)
    except (LookupError, TypeError, ValueError, AttributeError):
        cause = f"it does not have the fields of format {version}"
    raise InfcError(f"{file} is damaged: {cause}. {REMEDY}")


class Artifact:
    """An artifact's folder, with its manifest. One of an older format opens only if it is not `to_run`."""

    def __init__(
        self, path: str | Path, weights_from: Iterable[str | os.PathLike[str]] = (), *, to_run: bool = True
    ) -> None:
        self.path, self.weights_from = Path(path), [user_path(each) for each in weights_from]
        # A symbolic link may be pointed at another artifact, and the current folder may change.
        self._folder = Path(os.path.realpath(path))
        self._init_weight_files()
        if not (file := self._folder / "manifest.json").is_file():
            refuse_archive(self.path)
            problem = "it has no manifest.json" if self.path.is_dir() else "it is a file, not a folder"
            problem = problem if self.path.exists() else "there is no such folder"
            raise InfcError(
                f"{path} is not an artifact: {problem}. Build one with `infc compile MODEL -o FOLDER`."
            )
        self._manifest_bytes = file.read_bytes()
        self.manifest, self.checksum = _parse_manifest(file, self._manifest_bytes, path)
        self._check_kernel_lists()
        if self.weights_from and not self.manifest.links:
            raise InfcError(f"{path} was not compiled with --weights link, so leave out --weights-from.")
        if to_run:
            self.refuse_outdated()

    def _init_weight_files(self) -> None:
        self.linked_files: dict[str, tuple[Path, FileDigest]] = {}
        """The weight files that `infc.weights.loader` has packed into the build cache."""
        self.random_weight: Callable[[str, str, tuple[int, ...]], Any] | None = None
        """If set, the loader makes random weights with it, from a name, a format and a shape."""
        self._open_files: WeakValueDictionary[str, WeightFile] = WeakValueDictionary()
        self._opening: dict[str, threading.Lock] = {}

    def refuse_outdated(self) -> None:
        if self.is_outdated:
            raise InfcError(
                f"{self.path} has format version {self.manifest.format_version}, whose kernels this infc does not "
                "run. On a machine with infc's compiler, this makes new ones and needs no model:\n"
                f"  {self.migration_command}"
            )

    def identity(self, batch_invariant: bool) -> str:
        """The hash that stands for it in the keys of pages that were computed by such devices alone, or by any."""
        lineage = self.manifest.lineage
        return (lineage.cpu if batch_invariant else lineage.cards) or self.checksum

    @property
    def is_outdated(self) -> bool:
        return self.manifest.format_version < FORMAT_VERSION

    @property
    def migration_command(self) -> str:
        """The command that converts it. That writes beside the artifact, so that an older infc can still serve that."""
        old = Path(os.path.abspath(self.path))  # noqa: PTH100
        new = old.with_name(f"{old.name.removesuffix('.infc')}-format{FORMAT_VERSION}.infc")
        return shlex.join(["infc", "compile", str(old), "-o", str(new)])

    def _check_kernel_lists(self) -> None:
        manifest = self.manifest
        staged = [stage for each in manifest.programs.values() for stage in each.stages]
        named = {shard for stage in staged for shard in (stage.shard, stage.host_shard) if shard}
        if lacking := sorted(named - manifest.shards.keys()):
            raise InfcError(f"The artifact is damaged: it lacks the shard {lacking[0]!r}. {REMEDY}")
        for target in dict.fromkeys([*(stage.target for stage in staged), *manifest.kernels, HOST]):
            called = called_kernels(manifest.programs, manifest.shards, target)
            listed = manifest.kernels[target].kernels if target in manifest.kernels else {}
            if lacking := sorted(name for name in called if not listed.get(name)):
                raise InfcError(
                    f"The artifact is damaged: it lacks the kernel {lacking[0]} for {target}. {REMEDY}"
                )

    def path_of(self, name: str) -> Path:
        """Where a file should be."""
        return self.linked_files[name][0] if name in self.linked_files else self._folder / name

    def digest_of(self, name: str) -> FileDigest | None:
        """The size and hash that a file should have."""
        return self.linked_files[name][1] if name in self.linked_files else self.manifest.files.get(name)

    def _damaged(self, problem: str) -> DamagedArtifact:
        """The error for a file that is not right, which may be because the folder now has another artifact."""
        with suppress(OSError):
            if (self._folder / "manifest.json").read_bytes() != self._manifest_bytes:
                return DamagedArtifact(
                    f"{self.path} was replaced after it was opened, so {problem}. Start again to run the new artifact."
                )
        return DamagedArtifact(f"The artifact is damaged: {problem}. {REMEDY}")

    def _checked(self, name: str, take: Callable[[Path, FileDigest], _Taken | None]) -> _Taken:
        """Opens a file with `take`, which returns None if its hash is wrong, and explains any failure."""
        path, stored = self.path_of(name), self.digest_of(name)
        if not stored or not path.is_file():
            raise self._damaged(f"{path} is missing")
        try:
            if (size := path.stat().st_size) != stored.bytes:
                refuse_lfs_pointer(path)
                raise self._damaged(f"{path} has {size:,} bytes, not {stored.bytes:,}")
            taken = take(path, stored)
        except FileNotFoundError:
            raise self._damaged(f"{path} is missing") from None
        except ValueError:
            # A weight file's header is not JSON.
            taken = None
        except OSError as error:
            raise InfcError(f"Cannot read {path}: {error.strerror}.") from None
        if taken is None:
            raise self._damaged(f"the hash of {path} does not match")
        return taken

    def sized_file(self, name: str) -> Path:
        """The path of a file that has the size it was written with."""
        return self._checked(name, lambda path, stored: path)

    def file(self, name: str, rehash: bool = False) -> Path:
        """The path of a file that is right at this moment. To use its contents, call `read` or `mapped`."""
        describe = BuildCache(rehash=rehash).describe
        return self._checked(name, lambda path, stored: path if describe(path) == stored else None)

    def read(self, name: str) -> bytes:
        """A file's contents. The very bytes that are returned are hashed."""

        def take(path: Path, stored: FileDigest) -> bytes | None:
            data = path.read_bytes()
            return data if hashlib.sha256(data).hexdigest() == stored.sha256 else None

        return self._checked(name, take)

    def text(self, name: str) -> str | None:
        """An optional text file."""
        return self.read(name).decode() if name in self.manifest.files else None

    def ptx(self, launch: KernelLaunch) -> bytes:
        return lzma.decompress(self.read(launch.ptx))

    def mapped(self, name: str) -> WeightFile:
        """A weight file in memory. All who use it share one mapping."""
        with self._opening.setdefault(name, threading.Lock()):
            opened = self._open_files.get(name)
            if opened is None or not opened.is_whole():
                opened = self._checked(name, partial(WeightFile.open, hashes=BuildCache().hashes))
                self._open_files[name] = opened
        return opened
