"""Reads a checkpoint in the transformers layout."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from infc.compiler.frontend.common.checkpoint import Checkpoint
from infc.compiler.frontend.common.imported_model import ExpertStack, ImportedModel, ReadOptions
from infc.compiler.frontend.huggingface.expert_weights import expert_layer, find_stack
from infc.compiler.frontend.huggingface.quantization.configs import read_quantization
from infc.compiler.frontend.huggingface.quantization.schemes import QuantizationConfig, Role
from infc.compiler.frontend.huggingface.quantization.tensors import (
    ACTIVATION_SCALES,
    MatrixModule,
    Repacked,
    as_stored,
    is_quantized,
    mapped,
    repacked,
)
from infc.compiler.frontend.huggingface.safetensors_files import list_tensors
from infc.compiler.frontend.huggingface.tensor_names import (
    MissingTensor,
    by_parameter_name,
    check_left_over,
    find_tensor,
    refuse_missing,
)
from infc.compiler.frontend.text.text_files import read_text_files
from infc.compiler.frontend.torch.draft_head import as_draft_head
from infc.compiler.frontend.torch.meta_model import load_config, meta_model, scale_rope, text_config
from infc.compiler.frontend.torch.trace import TracedModel, trace_config
from infc.files.safetensors import StoredTensor
from infc.weights.checkpoint_reader import CheckpointReader

_ROWS_AT_ONCE = 4096
_DECLARED_FORMATS = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}

_Modules = Mapping[str, Mapping[str, StoredTensor]]
"""Tensors by the name of their module's `weight`, then by the last word of their own."""


@dataclass(frozen=True)
class _Files:
    tensors: Mapping[str, StoredTensor]
    is_multimodal: bool
    sources: CheckpointReader

    def named_for(self, model: Any) -> dict[str, StoredTensor]:
        return by_parameter_name(self.tensors, model, self.is_multimodal)


def read_pretrained(checkpoint: Checkpoint, reading: ReadOptions) -> ImportedModel:
    whole = load_config(checkpoint.folder)
    config = text_config(whole)
    is_multimodal = config is not whole
    quantization = read_quantization(checkpoint.folder)
    stored = list_tensors(checkpoint.files, checkpoint.main) if reading.with_weights else {}
    if reading.draft_head and reading.with_weights:
        stored = as_draft_head(
            {name.replace("language_model.", "", 1): each for name, each in stored.items()}, checkpoint.name
        )
    config = scale_rope(config, reading.rope_scaling)
    files = _Files(stored, is_multimodal, checkpoint.sources())
    if getattr(config, "tie_word_embeddings", False) and (stored or quantization):
        config.tie_word_embeddings = _stays_tied(meta_model(config, "eager"), files, quantization)
    traced = trace_config(config, reading)

    declared = _DECLARED_FORMATS.get(str(config.dtype), "f16")
    formats = dict.fromkeys(
        [names[0] for names, _ in traced.parameters] + [each.name for each in traced.stacks], declared
    )
    recipes, places = {}, {}
    if reading.with_weights:
        quantization = quantization or QuantizationConfig(checkpoint.folder / "config.json", ())
        for name, found in _find_weights(traced, files, quantization, reading.draft_head).items():
            formats[name], recipes[name] = found.format, found.recipe
            if found.column_places is not None:
                places[name] = found.column_places
    elif quantization:
        stacks = {stack.name: expert_layer(stack, 0) for stack in traced.stacks if stack.columns}
        for name, layer in (_layers(traced.model) | stacks).items():
            if name in formats and (scheme := quantization.declared(layer.name, layer.role)):
                formats[name] = scheme.format(layer.inputs, "F16" if scheme.by_input else declared.upper())
    text = read_text_files(checkpoint.folder, whole, reading)
    return ImportedModel(config.model_type, traced.context, traced.module, text, formats, recipes, places)


def _find_weights(
    traced: TracedModel, files: _Files, quantization: QuantizationConfig, is_draft_head: bool
) -> dict[str, Repacked]:
    model, sources = traced.model, files.sources
    stored = files.named_for(model)
    layers, modules = _layers(model), _by_module(stored)

    def parameter(names: list[str], shape: tuple[int, ...]) -> Repacked:
        if name := next((name for name in names if name in layers and is_quantized(modules[name])), None):
            # A tied matrix is an embedding too, whichever name it is stored under.
            layer = replace(layers[name], role=layers.get(names[0], layers[name]).role)
            return repacked(layer, modules[name], quantization, sources)
        return as_stored(find_tensor(stored, names, shape))

    def experts(stack: ExpertStack) -> Repacked:
        shape = tuple(model.get_parameter(stack.parameter).shape)
        return find_stack(stack, shape, stored, modules, quantization, sources)

    finders = {names[0]: partial(parameter, names, shape) for names, shape in traced.parameters}
    finders |= {stack.name: partial(experts, stack) for stack in traced.stacks}
    weights, missing = {}, []
    for name, find in finders.items():
        try:
            weights[name] = find()
        except MissingTensor as error:
            missing.append(error.name)
    used = {place.tensor for found in weights.values() for place in found.recipe.places}
    # All the tensors of a quantised module have been checked along with it.
    for tensors in filter(is_quantized, modules.values()):
        if not used.isdisjoint(own := {tensor.name for tensor in tensors.values()}):
            used |= own
    left = {name: tensor for name, tensor in stored.items() if tensor.name not in used}
    if missing:
        refuse_missing(missing, left, model)
    if not is_draft_head:
        check_left_over(left, model, files.is_multimodal, sources)
    if any(ACTIVATION_SCALES & tensors.keys() for tensors in modules.values()):
        logging.getLogger("infc").warning(
            "The checkpoint's scales for activations or the KV cache are not used: infc finds its own for each token."
        )
    return weights


def _layers(model: Any) -> dict[str, MatrixModule]:
    """By the names of their weights."""
    layers = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
            role: Role = "embedding" if isinstance(module, torch.nn.Embedding) else "linear"
            role = "head" if module is model.get_output_embeddings() else role
            transposed = isinstance(module, Conv1D)
            outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
            has_bias = getattr(module, "bias", None) is not None
            layers[f"{name}.weight"] = MatrixModule(name, role, outputs, inputs, transposed, has_bias)
    return layers


def _stays_tied(model: Any, files: _Files, quantization: QuantizationConfig | None) -> bool:
    """As in transformers, a head that differs from the embedding is used, whatever the config says.

    Training may have parted the two, and so does quantising either.
    """
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    layers = {
        name: layer for name, layer in _layers(model).items() if model.get_submodule(layer.name) in ends
    }
    if quantization and not files.tensors:
        return len({quantization.declared(layer.name, layer.role) for layer in layers.values()}) == 1
    modules = _by_module(files.named_for(model))
    both = [one for name in layers if is_quantized(one := modules[name]) or "weight" in one]
    if len(both) < 2:
        return True
    return not any(map(is_quantized, both)) and _are_equal(
        both[0]["weight"], both[-1]["weight"], files.sources
    )


def _are_equal(one: StoredTensor, other: StoredTensor, sources: CheckpointReader) -> bool:
    def rows(tensor: StoredTensor, first: int) -> np.ndarray:
        return np.atleast_1d(mapped(tensor, sources))[first : first + _ROWS_AT_ONCE].astype(np.float32)

    firsts = range(0, one.shape[0] if one.shape else 1, _ROWS_AT_ONCE)
    return one.shape == other.shape and all(np.array_equal(rows(one, at), rows(other, at)) for at in firsts)


def _by_module(stored: Mapping[str, StoredTensor]) -> _Modules:
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        module, _, word = name.rpartition(".")
        modules[f"{module}.weight"][word] = tensor
    return modules
