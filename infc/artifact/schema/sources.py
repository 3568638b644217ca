"""Split from manifest.py: say what this holds."""

from typing import Annotated, Literal

from pydantic import NonNegativeInt, StringConstraints

from infc.files.records import FileDigest, FrozenModel

FileName = Annotated[str, StringConstraints(pattern=r"^[^/]+$")]


class TensorExtent(FrozenModel):
    offset: NonNegativeInt
    dtype: str
    """As safetensors names them."""
    shape: tuple[NonNegativeInt, ...]


class TensorRef(FrozenModel):
    """A tensor in a checkpoint's file. In safetensors the header gives its extent."""

    file: FileName
    tensor: str
    extent: TensorExtent | None = None


class WeightSource(TensorRef):
    """How to get a weight's values from a checkpoint."""

    transposed: bool = False
    first_row: int = 0
    rotary_heads: int = 0
    """If each of this many heads has its two halves' rows interleaved."""
    encoding: str | None = None
    """A key of `ENCODINGS`, for a tensor that is not plain floats."""
    format: str | None = None
    """The one that holds the encoded values exactly."""
    parts: dict[str, TensorRef] = {}
    """The encoding's other tensors, such as scales. `g_idx` gives each column's group."""
    settings: dict[str, int] = {}
    """The encoding's own numbers."""
    row_step: int = 1
    expert_rows: int = 0
    """For a stack of experts: the rows of each. The tensors' first axis is the expert, unless there are members."""
    members: tuple["WeightSource", ...] = ()
    """Each expert's own recipe, in a checkpoint that keeps them apart."""
    row_runs: tuple[tuple[int, int], ...] = ()
    """For rows that are stored in another order: the first and the end of each run of them, in the weight's order."""
    column_runs: tuple[tuple[int, int], ...] = ()
    """The same for columns. Quantised blocks cannot follow them, and stay in the file's order."""
    continued: TensorRef | None = None
    """A tensor of the same type, whose rows `row_runs` counts after this one's."""
    stored_as: Literal["plus_one", "minus_exp"] | None = None
    """What the file holds in place of each number of a vector."""

    @property
    def places(self) -> list[TensorRef]:
        members = (place for member in self.members for place in member.places)
        return [self, *self.parts.values(), *members, *filter(None, [self.continued])]

    @property
    def files(self) -> set[str]:
        return {place.file for place in self.places}


class CheckpointRef(FrozenModel):
    """The checkpoint behind a program's weights."""

    hub: str | None
    revision: str | None
    files: dict[FileName, FileDigest]
    recipes: dict[str, WeightSource]
    subfolder: str = ""
    """Of the hub's repository."""
