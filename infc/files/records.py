"""The base class of JSON records on disk, and the record of one file."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints

RelativePath = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class FrozenModel(BaseModel):
    """An immutable record that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class FileDigest(FrozenModel):
    """A file's size and hash."""

    bytes: int
    sha256: str
