"""Checks the files of an ONNX model. It does not import onnx, which takes longer than all of this."""

from pathlib import Path, PureWindowsPath

from infc.compiler.frontend.onnx.files.protobuf import MalformedProtobuf, StrippedModel
from infc.errors import InfcError
from infc.files.mappings import MappedFile
from infc.files.safetensors import refuse_lfs_pointer

REMEDY = "Download or copy the model again."


def read_stripped(path: Path) -> StrippedModel:
    require_bytes(path, 1)
    with path.open("rb") as file, MappedFile.of(file.fileno(), path) as data:
        try:
            return StrippedModel(data, path.name)
        except MalformedProtobuf as problem:
            raise InfcError(f"{path} {problem}. {REMEDY}") from None


def require_bytes(path: Path, needed: int) -> None:
    refuse_lfs_pointer(path)
    if (size := path.stat().st_size) < needed:
        raise InfcError(f"{path} is truncated: it has {size:,} of at least {needed:,} bytes. {REMEDY}")


def data_name(model: Path, location: str) -> str:
    """The name of a file of external data, which must lie beside the model."""
    if location == model.name:
        return location
    # This class takes either slash for a separator.
    path = PureWindowsPath(location)
    if (outside := path.anchor or ".." in path.parts) or len(path.parts) != 1:
        where = "outside the model's folder" if outside else "not beside it"
        raise InfcError(
            f"{model} keeps external data in {location!r}, which is {where}. Save the model again with its "
            "data in the same folder."
        )
    return path.name


def data_file(model: Path, location: str) -> Path:
    """Find external data. A link may lead only to where the model itself is kept, as those in the hub's cache do."""
    path = model.parent / data_name(model, location)
    if not path.is_file():
        raise InfcError(
            f"{model} keeps weights in {path.name}, which is not beside it. Download or copy it too."
        )
    caches = [
        folder.parent.parent
        for folder in model.parents
        if folder.name == "snapshots" and folder.parent.name.startswith("models--")
    ]
    target = path.resolve()
    if target.parent != model.resolve().parent and not any(
        target.is_relative_to(folder.resolve()) for folder in (model.parent, *caches)
    ):
        raise InfcError(
            f"The external data {path} is a link to {target}, which is outside the model's folder. Put the file "
            "itself there."
        )
    return path
