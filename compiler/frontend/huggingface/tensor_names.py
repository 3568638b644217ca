"""Matches a checkpoint's tensors with a model's parameters, and refuses those that are missing or left over."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from infc.compiler.frontend.common.imported_model import FLOAT_FORMATS
from infc.compiler.frontend.huggingface.quantization.schemes import QUANT_REMEDY
from infc.compiler.frontend.huggingface.quantization.tensors import ACTIVATION_SCALES
from infc.compiler.frontend.lora.tensors import MULTIMODAL_MODULES
from infc.compiler.frontend.torch.draft_head import no_draft_head
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor
from infc.weights.checkpoint_reader import CheckpointReader, tensor_ref

_WITHOUT_EFFECT = (
    r"\.(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|_extra_state)$",
    r"_quantizer\.(_amax|_scale|_bias_value|qscale_act)$",
    r"\.image_newline$",
    r"(^|\.)mtp(_\w+)?\.",
)
"""Tables that older models saved and newer ones compute, what training and calibration leave, LLaVA's row
separator for pictures, and draft heads."""
_USE_OWN_CONFIG = "Use the config.json that came with these weights"


class MissingTensor(InfcError):
    def __init__(self, name: str) -> None:
        super().__init__(f"The checkpoint lacks the tensor {name}.")
        self.name = name


def by_parameter_name(
    stored: Mapping[str, StoredTensor], model: Any, is_multimodal: bool
) -> dict[str, StoredTensor]:
    """Give tensors the model's names. Those in a file may be an older transformers', or lack the base's prefix."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    state, prefix = model.state_dict(), model.base_model_prefix
    base_parts = dict(model.base_model.named_children())

    def renamed(name: str) -> str:
        new, _ = rename_source_key(name, renamings, [], prefix, state)
        if new in state or name in state:
            return str(new if new in state else name)
        return f"{prefix}.{new}" if new.partition(".")[0] in base_parts else str(new)

    def placed(name: str) -> str:
        """Scales and their like go where their module's weight goes."""
        if (direct := renamed(name)) in state or "." not in name:
            return direct
        module, _, word = name.rpartition(".")
        return renamed(f"{module}.weight").removesuffix("weight") + word

    tensors: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        name = placed(name.replace("language_model.", "", 1) if is_multimodal else name)
        if (other := tensors.setdefault(name, tensor)) is not tensor and name in state:
            raise InfcError(
                f"The checkpoint has both {other.name} and {tensor.name}, and either could be the model's {name}. "
                "Remove the one that is not."
            )
    return tensors


def as_draft_head(stored: Mapping[str, StoredTensor], model_name: str) -> dict[str, StoredTensor]:
    """A checkpoint's tensors, with those of its multi-token-prediction layer in the places of the model's own."""
    stored = {name.replace("language_model.", "", 1): tensor for name, tensor in stored.items()}
    if not any(name.startswith("mtp.fc.") for name in stored):
        raise no_draft_head(model_name)
    return {
        re.sub(r"^mtp(?=\.(layers|norm)\.)", "model", name): tensor
        for name, tensor in stored.items()
        if not name.startswith(("model.layers.", "model.norm."))
    }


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
                f"{_USE_OWN_CONFIG}."
            )
        if tensor.dtype not in FLOAT_FORMATS:
            raise InfcError(
                f"In {tensor.path}, {name} is {tensor.dtype} and has no scales that infc knows. {QUANT_REMEDY}"
            )
        return tensor
    raise MissingTensor(names[0])


def refuse_missing(missing: list[str], left: Mapping[str, StoredTensor], model: Any) -> NoReturn:
    """Explain missing tensors by those that are `left` unused. The files are whole, so the download is not at fault."""
    name, more = missing[0], f" and {len(missing) - 1} more" * (len(missing) > 1)
    lack = f"The checkpoint lacks the tensor {name}{more}, which config.json implies."
    expected = set(map(_without_numbers, missing))
    unknown = [each for each in _unexpected(left, model) if _without_numbers(each) not in expected]
    if unknown := [each for each in unknown if not MULTIMODAL_MODULES.search(each)]:
        [closest] = difflib.get_close_matches(name, unknown[:2000], 1, 0)
        raise InfcError(
            f"{lack} It has tensors whose names infc does not understand for a {model.config.model_type} model, such "
            f"as {left[closest].name}. Give a checkpoint with transformers' usual names, or a GGUF copy."
        )
    if missing == ["lm_head.weight"]:
        raise InfcError(
            f"{lack} It may be of a model that does not generate text. If its head is its embedding, set "
            "tie_word_embeddings to true in config.json."
        )
    raise InfcError(f"{lack} Its files are whole, so they were saved without it. {_USE_OWN_CONFIG}.")


def check_left_over(
    left: Mapping[str, StoredTensor], model: Any, is_multimodal: bool, reader: CheckpointReader
) -> None:
    """Refuse tensors that the model has no place for. transformers drops them, and so changes the answers."""
    state, modules, outside = model.state_dict(), dict(model.named_modules(remove_duplicate=False)), []
    for name in sorted(left.keys() & state.keys()):
        if not state[name].is_meta and not np.array_equal(
            reader.array(tensor_ref(left[name])), state[name].numpy()
        ):
            raise InfcError(
                f"The checkpoint's {left[name].name} differs from what the model's code computes, and infc reads only "
                "floats from a checkpoint. Choose a family that docs/models.md lists."
            )
    for name in _unexpected(left, model):
        # The other parts of a multimodal model lie beside the text model's layers, under any names.
        depth = 2 if is_multimodal and name.startswith(f"{model.base_model_prefix}.") else 1
        if ".".join(name.split(".")[:depth]) not in modules or MULTIMODAL_MODULES.search(name):
            outside.append(left[name].name)
        elif not name.endswith(".bias") or reader.array(tensor_ref(left[name])).any():
            raise InfcError(
                f"The checkpoint has the tensor {left[name].name}, which the {model.config.model_type} model of "
                f"config.json has no place for, so its answers would be wrong. {_USE_OWN_CONFIG}, or remove the "
                "tensor if it is not meant to be used."
            )
    if outside and not is_multimodal:
        logging.getLogger("infc").warning(
            "The checkpoint has tensors outside its language model, such as %s. They are not used.",
            outside[0],
        )


def _unexpected(names: Iterable[str], model: Any) -> list[str]:
    known: Collection[str] = {*model.state_dict(), *dict(model.named_buffers(remove_duplicate=False))}
    ignored = [*_WITHOUT_EFFECT, *(model._keys_to_ignore_on_load_unexpected or ())]
    # Some checkpoints store their draft heads as further layers.
    layers = getattr(model.config, "num_hidden_layers", 0)
    ignored += [rf"\.layers\.{layers + each}\." for each in range(_draft_layers(model.config))]
    pattern = re.compile("|".join(f"(?:{each})" for each in ignored))
    return sorted(
        name
        for name in names
        if name not in known and name.rpartition(".")[2] not in ACTIVATION_SCALES and not pattern.search(name)
    )


def _draft_layers(config: Any) -> int:
    counts = (
        getattr(config, name, 0) for name in ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
    )
    return min(64, max((count for count in counts if isinstance(count, int)), default=0))


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)
