"""Finds a model's folder, and the tensors in its safetensors files."""

import re
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub
from pydantic import BaseModel, ValidationError

from infc.artifact.tensor_files import StoredTensor, read_header
from infc.errors import InfcError, explain

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["*config.json", "tokenizer.*", "vocab.json", "merges.txt", "*tokens*.json", "*.jinja"]
_WEIGHT_FILES = [_INDEX, "model*.safetensors"]
_REMEDY = "Download or copy the checkpoint again."


class _Index(BaseModel):
    weight_map: dict[str, str]


def locate(model: str, with_weights: bool) -> Path:
    """A checkpoint folder, or the local copy of a hub `name[@revision]`."""
    path = Path(model).expanduser()
    if path.is_file():
        if path.name != "config.json":
            raise InfcError(
                f"{model} is a file. Give a hub name, or a folder with config.json and safetensors."
            )
        path = path.parent
    if not path.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@.+)?", model):
            raise InfcError(f"There is no folder {model}. Give a checkpoint folder or a hub name.")
        name, _, revision = model.partition("@")
        patterns = _SMALL_FILES + _WEIGHT_FILES * with_weights
        try:
            path = Path(
                huggingface_hub.snapshot_download(
                    name, revision=revision or None, allow_patterns=patterns, ignore_patterns="*/*"
                )
            )
        except Exception as error:
            cause = str(error).strip().splitlines()[0]
            raise InfcError(
                f"{model} is not a folder, and the hub did not supply it ({cause}). "
                "Check the name and the network; a gated model needs `hf auth login`."
            ) from None
    if not (path / "config.json").is_file():
        raise InfcError(f"{model} has no config.json. Give a checkpoint in the transformers layout.")
    return path


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    if (folder / _SINGLE).is_file():
        files = [_SINGLE]
    elif (folder / _INDEX).is_file():
        try:
            files = sorted(
                set(_Index.model_validate_json((folder / _INDEX).read_bytes()).weight_map.values())
            )
        except ValidationError as error:
            raise InfcError(f"{folder / _INDEX} is damaged: {explain(error)}. {_REMEDY}") from None
    else:
        raise InfcError(
            f"{folder} has no {_SINGLE}. infc does not open pickled weights (.bin, .pt), since they can run "
            "code: convert them to safetensors, or use --weights random to compile the shape alone."
        )
    tensors: dict[str, StoredTensor] = {}
    for name in files:
        if Path(name).name != name or not (folder / name).is_file():
            raise InfcError(f"The shard {name} is not in {folder}. {_REMEDY}")
        tensors |= read_header(folder / name, _REMEDY)
    return tensors


def find_tensor(
    tensors: Mapping[str, StoredTensor], names: list[str], shape: tuple[int, ...]
) -> StoredTensor:
    """A parameter's tensor. A tied one has several names."""
    for name in names:
        if (tensor := tensors.get(name)) is None:
            continue
        if tensor.shape != shape:
            raise InfcError(
                f"The tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
                "Use the config.json that came with these weights."
            )
        if tensor.dtype not in ("F64", "F32", "F16", "BF16"):
            raise InfcError(
                f"The tensor {name} is {tensor.dtype}. Compile the unquantised model with --quant."
            )
        return tensor
    raise InfcError(f"The checkpoint lacks the tensor {names[0]}. {_REMEDY}")
