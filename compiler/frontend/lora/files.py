"""Finds, checks and hashes the adapters of `--lora`, with no heavy import."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from infc.build_cache.store import BuildCache
from infc.compiler.frontend.config_files import TEMPLATE_FILES
from infc.compiler.frontend.interface import FLOAT_FORMATS, Checkpoint
from infc.compiler.frontend.lora.config import ADAPTER_CONFIG, MERGE, AdapterConfig, read_adapter_config
from infc.errors import InfcError, warn
from infc.files.records import FileDigest
from infc.files.safetensors import StoredTensor, read_header
from infc.hub.folder import ModelFolder
from infc.hub.names import parse_hub_name
from infc.hub.snapshots import open_snapshot
from infc.utils.paths import user_path

Lora = Mapping[str, str | os.PathLike[str]] | Sequence[str]
"""Paths by name, or a list of "NAME=PATH"."""

_WEIGHTS, _PICKLED = "adapter_model.safetensors", "adapter_model.bin"
_PROMPT_FILES = "tokenizer.json", "tokenizer_config.json", *TEMPLATE_FILES
_NAME = re.compile(r"\w[\w.:/-]{0,127}", re.ASCII)
_NO_PICKLE = (
    "infc does not open pickled weights, since they can run code. Load the adapter with PEFT, and save it again "
    "with save_pretrained(), which writes safetensors."
)
_PREFIX = "base_model.model."
# A state dictionary that was saved as it is has the adapter's own name before `weight`.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<lookup>embedding_)?(?P<side>[AB])(\.[^.]+){0,2}")
MULTIMODAL_MODULES = re.compile(
    r"(^|\.)(visual|(vision|audio)_\w+|embed_(vision|audio)|(multi_modal|mm)_projector)\."
)
"""The parts of a multimodal model that take images and sound."""
_ROUTED = re.compile(r"\.experts(\.|$)")
_AGAIN = "Save or download the adapter again."


@dataclass(frozen=True)
class LoraPair:
    """The update of one module. A is [rank, inputs] and B is [outputs, rank]. An embedding's inputs are the tokens."""

    module: str
    is_lookup: bool
    a: StoredTensor
    b: StoredTensor
    scaling: float


@dataclass(frozen=True)
class LoraAdapter:
    name: str
    label: str
    """For messages."""
    config: AdapterConfig
    pairs: tuple[LoraPair, ...]
    copies: Mapping[str, StoredTensor]
    """Whole tensors, by the base's names. PEFT saves an embedding or a head beside its adapter."""
    folder: Path
    """It may hold the tokenizer and the chat template that the adapter was trained with."""
    files: tuple[FileDigest, ...]
    """The hashes of its files, which with its name are its part of the build's key."""


def named_paths(lora: Lora | None) -> dict[str, str]:
    if isinstance(lora, Mapping):
        pairs = [(name, os.fspath(path)) for name, path in lora.items()]
    else:
        listed = [lora] if isinstance(lora, str | os.PathLike) else lora or ()
        pairs = [(name, path) for name, _, path in (str(each).partition("=") for each in listed)]
    paths: dict[str, str] = {}
    for name, path in pairs:
        if not path:
            raise InfcError(
                f"--lora {name} lacks a name or a path. Give NAME=PATH, as in --lora sql=./adapter."
            )
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InfcError(
                f"{name!r} cannot name an adapter. Use up to 128 ASCII letters, digits and _ . : / -, and start "
                "with a letter or a digit."
            )
        if name in paths:
            raise InfcError(f"Two adapters are named {name}. Give each --lora a name of its own.")
        paths[name] = path
    return paths


def refuse_unused_adapter(model: str, checkpoint: Checkpoint, adapters: Sequence[LoraAdapter]) -> None:
    """Make the user say if an adapter beside a model applies. transformers uses it, but it may be merged already."""
    beside = checkpoint.small_files.get(ADAPTER_CONFIG)
    is_used = any(beside in each.files for each in adapters)
    if beside and not is_used and not checkpoint.frontend.adapter_refusal:
        hub = parse_hub_name(model)
        alone = f"{hub}:{Path(hub.folder, 'config.json')}" if hub else Path(model, "config.json")
        raise InfcError(
            f"{model} holds both a model and an adapter ({ADAPTER_CONFIG}), which transformers would apply. To use "
            f"the adapter, add --lora NAME={model}. For the model alone, as when it was merged, give {alone}."
        )


def open_adapter(name: str, given: str, base: Checkpoint, store: BuildCache) -> LoraAdapter:
    label = f"The adapter {name}"
    if base.frontend.adapter_refusal:
        raise InfcError(base.frontend.adapter_refusal)
    if name == base.name:
        raise InfcError(f"{label} has the model's own name, so no request could tell them apart. Rename it.")

    def read(folder: ModelFolder, file: str) -> LoraAdapter:
        if not folder.has(ADAPTER_CONFIG):
            inner = [folder.inner(each.partition("/")[0]) for each in folder.glob(f"*/{ADAPTER_CONFIG}")]
            fix = f"Did you mean {inner[-1]}?" if inner else "Give the folder that PEFT or Unsloth saved."
            raise InfcError(f"{folder} has no {ADAPTER_CONFIG}, which holds an adapter's scaling. {fix}")
        config = read_adapter_config(folder.fetch(ADAPTER_CONFIG), label)
        if not folder.has(file):
            if folder.has(_PICKLED):
                raise InfcError(f"{folder} has only {_PICKLED}. {_NO_PICKLE}")
            raise InfcError(f"{folder} has no {file}. Give the path of the adapter's safetensors file.")
        stored = read_header(folder.fetch(file), "Download or copy the adapter again.")
        pairs, copies = _sort_tensors(stored, config, label)
        paths = map(folder.fetch, (ADAPTER_CONFIG, file, *folder.glob(*_PROMPT_FILES)))
        return LoraAdapter(name, label, config, pairs, copies, folder.path, tuple(map(store.describe, paths)))

    if hub := parse_hub_name(given):
        weights = hub.file if hub.file.endswith(".safetensors") else _WEIGHTS
        adapter = open_snapshot(hub, lambda root: read(root.inner(hub.folder), weights))
    else:
        adapter = read(*_locate(given))
    trained_on = adapter.config.original_base
    if _normalized(trained_on.rpartition("/")[2].removeprefix("Meta-")) not in _normalized(base.name):
        warn(f"{label} was trained on {trained_on}. Its answers are right only if {base.name} is that model.")
    return adapter


def _normalized(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _locate(given: str) -> tuple[ModelFolder, str]:
    """Find an adapter's folder on disk, and the name of the file with its weights."""
    path, weights = user_path(given), _WEIGHTS
    if path.is_file():
        if path.suffix.lower() in (".bin", ".pt", ".pth"):
            raise InfcError(f"{given} is a pickle. {_NO_PICKLE}")
        if path.suffix.lower() != ".safetensors" and path.name != ADAPTER_CONFIG:
            raise InfcError(f"{given} is not a safetensors file. Give the folder that PEFT or Unsloth saved.")
        path, weights = path.parent, _WEIGHTS if path.name == ADAPTER_CONFIG else path.name
    if not path.is_dir():
        raise InfcError(f"There is no {given}. Give --lora a folder, a safetensors file or a hub name.")
    return ModelFolder(path), weights


def _sort_tensors(
    tensors: Mapping[str, StoredTensor], config: AdapterConfig, label: str
) -> tuple[tuple[LoraPair, ...], dict[str, StoredTensor]]:
    """Sort tensors into pairs and whole copies, and refuse those that are no part of a low-rank update."""
    factors: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
    copies, ignored = {}, []
    for key, tensor in tensors.items():
        name = key.removeprefix(_PREFIX)
        if MULTIMODAL_MODULES.search(name):
            ignored.append(name)
            continue
        if tensor.dtype not in FLOAT_FORMATS:
            raise InfcError(f"{label} has {key} in {tensor.dtype}. Save it in F32, F16 or BF16.")
        found = _FACTOR.fullmatch(name)
        if not found or name.endswith(".bias"):
            copies[_copied(name, config, label)] = tensor
            continue
        sides = factors.setdefault((found["module"], bool(found["lookup"])), {})
        if (other := sides.setdefault(found["side"], tensor)) is not tensor:
            raise InfcError(f"{label} has both {other.name} and {key}. Save one adapter in each folder.")
    if not factors:
        raise InfcError(
            f"{label} has no LoRA matrices for a text model. Give an adapter that was trained on text."
        )
    pairs = tuple(_pair(*place, sides, config, label) for place, sides in sorted(factors.items()))
    if ignored:
        warn(
            f"{label} has {len(ignored)} tensors for images or sound, such as {ignored[0]}. Only the text model is "
            "compiled, so they are not used."
        )
    return pairs, copies


def _copied(name: str, config: AdapterConfig, label: str) -> str:
    module, _, word = name.replace(".base_layer.", ".").rpartition(".")
    if "lora_magnitude_vector" in name:
        what = f"is a DoRA adapter ({name})"
    elif config.saves_whole(module):
        what = f"replaces all of {module} (modules_to_save)"
    elif word == "bias" and (config.bias not in (None, "none") or ".lora_" in name):
        what = f"has trained biases ({name})"
    elif word not in ("weight", "bias") or ".lora_" in name:
        what = f"has the tensor {name}"
    else:
        return f"{module}.{word}"
    raise InfcError(f"{label} {what}, which infc does not read. {MERGE}")


def _pair(
    module: str, is_lookup: bool, sides: Mapping[str, StoredTensor], config: AdapterConfig, label: str
) -> LoraPair:
    if _ROUTED.search(module):
        raise InfcError(f"{label} adapts routed experts ({module}), which infc does not read. {MERGE}")
    if len(sides) < 2:
        raise InfcError(f"{label} has only lora_{next(iter(sides))} for {module}. {_AGAIN}")
    a, b = sides["A"], sides["B"]
    if not (len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] and all(a.shape + b.shape)):
        raise InfcError(
            f"{label} has A of {list(a.shape)} and B of {list(b.shape)} for {module}, which are not two matrices of "
            "one rank. Save it again; sharded training has to gather the parameters first."
        )
    its_own = "Use the adapter_config.json that came with these weights."
    if not config.selects(module):
        raise InfcError(f"{label} has matrices for {module}, which its settings do not target. {its_own}")
    if a.shape[0] != (rank := config.rank(module)):
        raise InfcError(f"{label} has rank {a.shape[0]} for {module}, and its settings say {rank}. {its_own}")
    return LoraPair(module, is_lookup, a, b, config.scaling(module))
