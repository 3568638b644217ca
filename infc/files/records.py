"""Split from manifest.py: say what this holds."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints

RelativePath = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class FileDigest(FrozenModel):
    bytes: int
    sha256: str
