"""Reads a drafter's folder: its config.json, and its tensors under the names that any of its trainers gives them."""

import re

import numpy as np

from infc.compiler.frontend.config_files import read_json
from infc.compiler.frontend.drafters.importer import FoundTensors
from infc.compiler.frontend.drafters.settings import KNOWN_DRAFTERS, read_settings
from infc.compiler.frontend.huggingface.importer import declared_format
from infc.compiler.frontend.huggingface.quantization import QuantizationConfig
from infc.compiler.frontend.huggingface.quantization_configs import read_quantization
from infc.compiler.frontend.huggingface.safetensors_files import list_tensors
from infc.compiler.frontend.huggingface.weight_finder import WeightFinder
from infc.compiler.frontend.interface import Checkpoint, SmallTensorReader
from infc.compiler.frontend.torch.trace import TracedModel
from infc.errors import InfcError
from infc.weights.checkpoint_reader import tensor_ref

_RENAMINGS = {
    r"^(?:model\.)?(?!lm_head\.)": "model.",
    r"^model\.midlayer\.": "model.layers.0.",
    r"(?<=_codebook)$": ".weight",
}
_FOR_TRAINING = re.compile(r"model\.(t2d$|verifier_)")
"""The mask of the model's tokens that the drafter has, and the copies of the model's weights that score it."""


class HuggingFaceDrafter:
    """The `DrafterFiles` of a folder of safetensors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, file = checkpoint, checkpoint.folder.path / "config.json"
        self.label = f"{checkpoint.name}'s config.json"
        self.settings = read_settings(read_json(file), self.label)
        self._quantization = read_quantization(file.parent) or QuantizationConfig(file, ())
        stored = list_tensors(checkpoint.folder, checkpoint.main) if checkpoint.main else {}
        if any("markov" in name for name in stored):
            raise InfcError(
                f"{checkpoint.name} has a Markov head, so it is a DSpark drafter. {KNOWN_DRAFTERS}"
            )
        self._stored = {_renamed(name): tensor for name, tensor in stored.items()}
        if len(self._stored) < len(stored):
            raise InfcError(
                f"{checkpoint.name} has one tensor under two names. Remove one, or download it again."
            )
        self._offsets = self._stored.pop("model.d2t", None)

    def has(self, parameter: str) -> bool:
        return any(name.startswith(parameter.removesuffix("weight")) for name in self._stored)

    def draft_tokens(self) -> np.ndarray | None:
        """The files hold how far each token's id in the model lies after its own."""
        if not self._offsets:
            return None
        offsets = SmallTensorReader(self._checkpoint.folder).array(tensor_ref(self._offsets))
        return offsets + np.arange(offsets.size).reshape(offsets.shape)

    def find_all(self, traced: TracedModel) -> FoundTensors:
        stored = {name: tensor for name, tensor in self._stored.items() if not _FOR_TRAINING.match(name)}
        finder = WeightFinder(stored, False, self._quantization, self._checkpoint.reader(), traced.model)
        if not self._checkpoint.main:
            return FoundTensors(finder.declared_formats(traced, declared_format(traced.model.config)), {}, {})
        weights = finder.find_all(traced, is_draft_head=False)
        return FoundTensors(
            {name: each.format for name, each in weights.items()},
            {name: each.source for name, each in weights.items()},
            {name: each.column_places for name, each in weights.items() if each.column_places is not None},
        )


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
