"""Chooses a checkpoint's safetensors files as transformers does, and lists their tensors."""

from functools import partial
from pathlib import Path

from pydantic import BaseModel, ValidationError

from infc.compiler.frontend.common.config_files import read_json
from infc.errors import InfcError, explain_validation_error
from infc.files.safetensors import StoredTensor, parse_header, read_header
from infc.hub.folder import ModelFolder

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_REMEDY = "Download or copy the checkpoint again."


class _Index(BaseModel):
    weight_map: dict[str, str]


def main_file(folder: ModelFolder) -> str:
    """The one file of weights, or the index of several."""
    named = read_json(folder.fetch("config.json")).get("transformers_weights")
    if named is None:
        if found := next(filter(folder.has, (SINGLE, INDEX)), None):
            return found
        raise InfcError(_why_no_weights(folder))
    is_readable = isinstance(named, str) and named.endswith((".safetensors", ".safetensors.index.json"))
    if not (is_readable and Path(named).name == named and folder.has(named)):
        raise InfcError(
            f"In config.json of {folder}, transformers_weights is {named!r}. It should name a safetensors file, or "
            "an index of such files, that lies beside config.json."
        )
    return str(named)


def _why_no_weights(folder: ModelFolder) -> str:
    others = [
        name for name in folder.glob("*.safetensors") if not name.startswith(("consolidated", "adapter_"))
    ]
    if others:
        indexes = folder.glob("*.safetensors.index*.json")
        fix = f"Put {INDEX} beside it" if "-of-" in others[0] else f"Rename it {SINGLE}"
        fix = f"Rename {indexes[0]} to {INDEX}" if indexes else fix
        return f"{folder} has {others[0]}, but no {SINGLE} and no index of shards. {fix}."
    if own := folder.glob("consolidated*.safetensors"):
        return (
            f"{folder} has only {own[0]}, in Mistral's own layout, which infc does not read. Give a copy in the "
            "transformers layout, or a GGUF file."
        )
    if pickled := folder.glob("pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt"):
        return (
            f"{folder} has {pickled[0]}, and no {SINGLE}. infc does not open pickled weights, since they can run "
            "code: convert them to safetensors, or use --weights random to compile the shape alone."
        )
    return f"{folder} has no {SINGLE} or other weights. Add them, or use --weights random to compile the shape alone."


def _weight_map(folder: ModelFolder, main: str) -> dict[str, str]:
    if not main.endswith(".json"):
        return {}
    try:
        return _Index.model_validate(read_json(index := folder.fetch(main))).weight_map
    except ValidationError as error:
        raise InfcError(f"{index} is damaged: {explain_validation_error(error)}. {_REMEDY}") from None


def checked_files(folder: ModelFolder, main: str) -> list[str]:
    """The files of weights. Those on disk have whole headers and their full sizes."""
    files = sorted(set(_weight_map(folder, main).values())) if main.endswith(".json") else [main]
    for name in files:
        if Path(name).name != name:
            raise InfcError(
                f"{main} of {folder} names the shard {name}, and infc reads only shards that lie beside the index. "
                "Move them there, and mend the index."
            )
        if not folder.has(name):
            raise InfcError(f"The shard {name} is not in {folder}, though {main} names it. {_REMEDY}")
        if not folder.is_remote(name):
            file_tensors(folder, name)
    return files


def file_tensors(folder: ModelFolder, name: str) -> dict[str, StoredTensor]:
    """A tensor in a file that is still on the hub has its type, shape and offset, but cannot be mapped."""
    if not folder.is_remote(name):
        return read_header(folder.path / name, _REMEDY)
    remedy = f"Choose another copy of the model than {folder}."
    return parse_header(folder.path / name, folder.size(name) or 0, partial(folder.read, name), remedy)


def list_tensors(folder: ModelFolder, main: str = "") -> dict[str, StoredTensor]:
    """Where several shards hold a tensor, the index says which one counts."""
    places = _weight_map(folder, main := main or main_file(folder))
    tensors: dict[str, StoredTensor] = {}
    for file in sorted(set(places.values())) if main.endswith(".json") else [main]:
        for name, tensor in file_tensors(folder, file).items():
            if name not in tensors or tensors[name].path.name != places.get(name):
                tensors[name] = tensor
    return tensors
