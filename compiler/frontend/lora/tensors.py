"""Sorts an adapter's tensors by their names, and refuses those that are no part of a low-rank update."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

from infc.compiler.frontend.common.imported_model import FLOAT_FORMATS
from infc.compiler.frontend.lora.config import MERGE, AdapterConfig
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor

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
class AdapterTensors:
    pairs: tuple[LoraPair, ...]
    copies: Mapping[str, StoredTensor]
    """Whole tensors, by the base's names. PEFT saves an embedding or a head beside its adapter."""


def sort_tensors(tensors: Mapping[str, StoredTensor], config: AdapterConfig, label: str) -> AdapterTensors:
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
        logging.getLogger("infc").warning(
            f"{label} has {len(ignored)} tensors for images or sound, such as {ignored[0]}. Only the text model is "
            "compiled, so they are not used."
        )
    return AdapterTensors(pairs, copies)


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
