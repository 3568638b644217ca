"""Opens an artifact. Every file is checked against the manifest before it is used."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from infc.artifact.formats import FORMATS
from infc.artifact.manifest import FORMAT_VERSION, Manifest
from infc.artifact.marks import has_passed, mark_passed
from infc.artifact.packing import Matrix
from infc.artifact.tensor_files import StoredTensor, read_header
from infc.errors import InfcError, explain

REMEDY = "Copy the artifact again, or rebuild it with `infc compile`."


def checksum(document: dict[str, Any]) -> str:
    """The hash of a manifest's content, whatever its spacing or line ends."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Artifact:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        file = self.path / "manifest.json"
        if not file.is_file():
            problem = "it has no manifest.json" if self.path.exists() else "there is no such folder"
            raise InfcError(
                f"{path} is not an artifact: {problem}. Build one with `infc compile MODEL -o FOLDER`."
            )
        try:
            document = json.loads(file.read_bytes())
            version, self.checksum = document["format_version"], document.pop("infc_checksum")
        except (ValueError, KeyError, TypeError):
            raise InfcError(f"{file} is damaged, or is not infc's. {REMEDY}") from None
        if version not in range(1, FORMAT_VERSION + 1):
            raise InfcError(
                f"{path} has format version {version}, and this infc reads up to {FORMAT_VERSION}. "
                "Upgrade infc, or rebuild the artifact with `infc compile`."
            )
        if checksum(document) != self.checksum:
            raise InfcError(f"{file} is damaged: its checksum does not match. {REMEDY}")
        try:
            self.manifest = Manifest.model_validate(document)
        except ValidationError as error:
            raise InfcError(f"{file} is damaged: {explain(error)}. {REMEDY}") from None

    def sized_file(self, name: str) -> Path:
        """The path of a file that has the size it was written with."""
        path, stored = self.path / name, self.manifest.files[name]
        if not path.is_file():
            raise InfcError(f"The artifact is damaged: {path} is missing. {REMEDY}")
        status = path.stat()
        if status.st_size != stored.bytes:
            raise InfcError(
                f"The artifact is damaged: {path} has {status.st_size:,} bytes, not {stored.bytes:,}. {REMEDY}"
            )
        return path

    def file(self, name: str) -> Path:
        """The path of a file that has the size and the hash it was written with."""
        path, stored = self.sized_file(name), self.manifest.files[name]
        status = path.stat()
        # Weights are too large to hash at every start. Any write to a file changes its ctime.
        large = name.endswith(".safetensors")
        state = stored.sha256, status.st_dev, status.st_ino, status.st_ctime_ns
        if large and has_passed(*state):
            return path
        if file_hash(path) != stored.sha256:
            raise InfcError(f"The artifact is damaged: the hash of {path} does not match. {REMEDY}")
        if large:
            mark_passed(*state)
        return path

    def text(self, name: str) -> str | None:
        """An optional text file."""
        return self.file(name).read_text("utf-8") if name in self.manifest.files else None

    def weight(self, name: str, program: str = "model") -> Matrix | np.ndarray:
        weight = self.manifest.programs[program].weights[name]
        if weight.file is None:
            from infc.artifact.random_weights import random_weight

            return random_weight(name, weight.format, weight.shape)
        if weight.file not in self._headers:
            self._headers[weight.file] = read_header(self.file(weight.file), REMEDY)
        data = self._headers[weight.file][name].map()
        if weight.format == "table":
            return data
        return Matrix(FORMATS[weight.format], weight.shape[0], weight.shape[1], data)
