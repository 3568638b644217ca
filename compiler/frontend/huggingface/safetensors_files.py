"""Chooses a checkpoint's safetensors files as transformers does, and lists their tensors."""

from pathlib import Path

from pydantic import BaseModel

from infc.compiler.frontend.config_files import read_json, validate
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor
from infc.hub.folder import ModelFolder

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_OTHER_LAYOUTS = "consolidated", "adapter_"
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
    others = [name for name in folder.glob("*.safetensors") if not name.startswith(_OTHER_LAYOUTS)]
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
    """The file that holds each tensor. A single file has no index, and is listed under no name."""
    if not main.endswith(".json"):
        return {"": main}
    file = folder.fetch(main)
    index = validate(_Index, read_json(file), lambda cause: f"{file} is damaged: {cause}. {_REMEDY}")
    return index.weight_map


def checked_files(folder: ModelFolder, main: str) -> list[str]:
    """List the files of weights, and check the header and the size of each that is on disk."""
    files = sorted(set(_weight_map(folder, main).values()))
    for name in files:
        if Path(name).name != name:
            raise InfcError(
                f"{main} of {folder} names the shard {name}, and infc reads only shards that lie beside the index. "
                "Move them there, and mend the index."
            )
        if not folder.has(name):
            raise InfcError(f"The shard {name} is not in {folder}, though {main} names it. {_REMEDY}")
        if not folder.is_remote(name):
            folder.tensors(name)
    return files


def list_tensors(folder: ModelFolder, main: str = "") -> dict[str, StoredTensor]:
    """List a checkpoint's tensors. Where several shards hold one, the index says which counts."""
    shards = _weight_map(folder, main := main or main_file(folder))
    tensors: dict[str, StoredTensor] = {}
    for file in sorted(set(shards.values())):
        for name, tensor in folder.tensors(file).items():
            if name not in tensors or tensors[name].path.name != shards.get(name):
                tensors[name] = tensor
    return tensors
