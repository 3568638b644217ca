"""Where each weight comes from: a tensor of a checkpoint, its encoding, and the transforms that follow.

A transform works on a matrix of [rows, columns], and a vector counts as one column. `infc.weights` runs them.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, StringConstraints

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
    name: str
    extent: TensorExtent | None = None


class Encoding(FrozenModel):
    """How another program packed a quantised matrix."""

    name: str
    """A key of `ENCODINGS`, or "gptq_embedding", which has no format and decodes to floats."""
    format: str | None
    """The weight format that holds the encoded values exactly."""
    columns: int
    parts: dict[str, TensorRef] = {}
    """The encoding's other tensors, such as scales. `g_idx` gives each column's group."""
    settings: dict[str, int] = {}


class Slice(FrozenModel):
    """Takes the rows or columns `start::step`."""

    kind: Literal["slice"] = "slice"
    start: int
    step: int = 1
    axis: Literal[0, 1] = 0


class Transpose(FrozenModel):
    kind: Literal["transpose"] = "transpose"


class Permute(FrozenModel):
    """Takes rows or columns in the order of some ranges. An order that is shorter than the axis repeats along it."""

    kind: Literal["permute"] = "permute"
    ranges: tuple[tuple[int, int, int], ...]
    axis: Literal[0, 1] = 0


class Concatenate(FrozenModel):
    """Puts the rows of another source, of the same type, after the first `rows` of this one."""

    kind: Literal["concatenate"] = "concatenate"
    rows: int
    other: "WeightSource"


class Stack(FrozenModel):
    """Joins the matrices of a layer's experts, each of `rows` rows and padded to a multiple of `ROW_MULTIPLE`."""

    kind: Literal["stack"] = "stack"
    rows: int
    others: tuple["WeightSource", ...] | None = None
    """The experts after the first. With None, the first axis of this source's tensors counts the experts."""


class MapValues(FrozenModel):
    """Computes `scale * x + offset` of each number, and then its logarithm if `log` is set."""

    kind: Literal["map_values"] = "map_values"
    scale: float = 1
    offset: float = 0
    log: bool = False


Transform = Annotated[
    Slice | Transpose | Permute | Concatenate | Stack | MapValues, Field(discriminator="kind")
]


class WeightSource(FrozenModel):
    """How to get a weight's values from a checkpoint: decode the tensor, then apply the transforms in order."""

    tensor: TensorRef
    encoding: Encoding | None = None
    """None for plain floats."""
    transforms: tuple[Transform, ...] = ()

    def then(self, transform: Transform) -> "WeightSource":
        """Append a transform, unless it does nothing. Two transposes cancel, since quantised blocks allow none."""
        transforms = *self.transforms, transform
        if transforms[-2:] == (Transpose(), Transpose()):
            transforms = transforms[:-2]
        return self if transform == Slice(start=0) else self.model_copy(update={"transforms": transforms})

    @property
    def format(self) -> str | None:
        """The quantised format in which its rows can be read, if there is one. Blocks cannot be transposed."""
        return self.encoding.format if self.encoding and Transpose() not in self.transforms else None

    @property
    def tensors(self) -> list[TensorRef]:
        """Every tensor that it reads."""
        tensors = [self.tensor, *(self.encoding.parts.values() if self.encoding else ())]
        for transform in self.transforms:
            if isinstance(transform, Concatenate):
                tensors += transform.other.tensors
            elif isinstance(transform, Stack):
                tensors += (tensor for other in transform.others or () for tensor in other.tensors)
        return tensors

    @property
    def files(self) -> set[str]:
        return {tensor.file for tensor in self.tensors}


class CheckpointRef(FrozenModel):
    """The checkpoint behind a program's linked weights."""

    hub: str | None
    revision: str | None
    subfolder: str = ""
    """Of the hub's repository."""
    files: dict[FileName, FileDigest]
    sources: dict[str, WeightSource]
    """By the names of the weights."""
    format4_recipes: dict[str, Any] = {}
    """What format 4 had in place of `sources`. Weights that it packed are in the build cache under their hash."""
