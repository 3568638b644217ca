"""Reads a checkpoint in the transformers layout."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from infc.artifact.tensor_files import StoredTensor
from infc.compiler.frontend.checkpoint import Checkpoint, find_tensor, list_tensors
from infc.compiler.frontend.configuration import hollow_model, load_config, scale_rope, text_config
from infc.compiler.frontend.draft_head import as_draft_head
from infc.compiler.frontend.quantization_config import read_quantization
from infc.compiler.frontend.quantized_tensors import (
    ACTIVATION_SCALES,
    Layer,
    Repacked,
    as_stored,
    is_quantized,
    repacked,
    unread,
)
from infc.compiler.frontend.schemes import Quantization, Role
from infc.compiler.frontend.source import Reading, Source
from infc.compiler.frontend.stacks import expert_layer, find_stack
from infc.compiler.frontend.text_files import read_text_files
from infc.compiler.frontend.trace import TracedModel, trace_config

_DECLARED_FORMATS = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}

_Modules = Mapping[str, Mapping[str, StoredTensor]]
"""Tensors by the name of their module's `weight`, then by the last word of their own."""


def read_pretrained(checkpoint: Checkpoint, reading: Reading) -> Source:
    whole = load_config(checkpoint.folder)
    config = text_config(whole)
    quantization = read_quantization(checkpoint.folder)
    stored = list_tensors(checkpoint.folder, checkpoint.hub) if reading.with_weights else {}
    if config is not whole:
        stored = {name.replace("language_model.", "", 1): tensor for name, tensor in stored.items()}
        config.tie_word_embeddings &= "lm_head.weight" not in stored
    if reading.draft_head and reading.with_weights:
        stored = as_draft_head(stored, checkpoint.name)
    config = scale_rope(config, reading.rope_scaling)
    if quantization and getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = _stays_tied(hollow_model(config, "eager"), stored, quantization)
    traced = trace_config(config, reading)

    declared = _DECLARED_FORMATS.get(str(config.dtype), "f16")
    formats = dict.fromkeys(
        [names[0] for names, _ in traced.parameters] + [each.name for each in traced.stacks], declared
    )
    recipes, places = {}, {}
    if reading.with_weights:
        quantization = quantization or Quantization(checkpoint.folder / "config.json", ())
        for name, found in _find_weights(checkpoint, traced, stored, quantization).items():
            formats[name], recipes[name] = found.format, found.recipe
            if found.column_places is not None:
                places[name] = found.column_places
    elif quantization:
        stacks = {stack.name: expert_layer(stack, 0) for stack in traced.stacks if stack.columns}
        for name, layer in (_layers(traced.model) | stacks).items():
            if name in formats and (scheme := quantization.declared(layer.name, layer.role)):
                formats[name] = scheme.format(layer.inputs, "F16" if scheme.by_input else declared.upper())
    text = read_text_files(checkpoint.folder, whole, reading.chat_template)
    return Source(config.model_type, traced.context, traced.module, text, formats, recipes, places)


def _find_weights(
    checkpoint: Checkpoint,
    traced: TracedModel,
    stored: Mapping[str, StoredTensor],
    quantization: Quantization,
) -> dict[str, Repacked]:
    stored = _by_parameter_name(stored, traced.model)
    layers, modules, sources = _layers(traced.model), _by_module(stored), checkpoint.sources()
    weights = {}
    for names, shape in traced.parameters:
        if name := next((name for name in names if name in layers and is_quantized(modules[name])), None):
            # A tied matrix is an embedding too, whichever name it is stored under.
            layer = replace(layers[name], role=layers.get(names[0], layers[name]).role)
            weights[names[0]] = repacked(layer, modules[name], quantization, sources)
        else:
            weights[names[0]] = as_stored(find_tensor(stored, names, shape))
    for stack in traced.stacks:
        shape = tuple(traced.model.get_parameter(stack.parameter).shape)
        weights[stack.name] = find_stack(stack, shape, stored, modules, quantization, sources)
    for tensors in modules.values():
        # AutoAWQ divides some models' activations by a `scales` that is no parameter of theirs.
        for word in {"scales", "pre_quant_scale"} & tensors.keys():
            if quantization.rules and not is_quantized(tensors):
                raise unread(tensors[word])
    if any(ACTIVATION_SCALES & tensors.keys() for tensors in modules.values()):
        logging.getLogger("infc").warning(
            "The checkpoint's scales for activations or the KV cache are not used: infc finds its own for each token."
        )
    return weights


def _layers(model: Any) -> dict[str, Layer]:
    """By the names of their weights."""
    layers = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
            role: Role = "embedding" if isinstance(module, torch.nn.Embedding) else "linear"
            role = "head" if module is model.get_output_embeddings() else role
            transposed = isinstance(module, Conv1D)
            outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
            has_bias = getattr(module, "bias", None) is not None
            layers[f"{name}.weight"] = Layer(name, role, outputs, inputs, transposed, has_bias)
    return layers


def _stays_tied(model: Any, stored: Mapping[str, StoredTensor], quantization: Quantization) -> bool:
    """Quantising a tied head, or its embedding, makes two matrices of one, and configs do not tell."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    layers = {
        name: layer for name, layer in _layers(model).items() if model.get_submodule(layer.name) in ends
    }
    if not stored:
        return len({quantization.declared(layer.name, layer.role) for layer in layers.values()}) == 1
    modules = _by_module(_by_parameter_name(stored, model))
    both = [modules[name] for name in layers]
    return not (any(map(is_quantized, both)) and all(is_quantized(one) or "weight" in one for one in both))


def _by_module(stored: Mapping[str, StoredTensor]) -> _Modules:
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        module, _, word = name.rpartition(".")
        modules[f"{module}.weight"][word] = tensor
    return modules


def _by_parameter_name(stored: Mapping[str, StoredTensor], model: Any) -> dict[str, StoredTensor]:
    """Checkpoints keep the names of the day they were saved, and a base model's lack its prefix."""
    renamings = [
        change for change in get_model_conversion_mapping(model) if isinstance(change, WeightRenaming)
    ]
    state = model.state_dict()

    def renamed(name: str) -> str:
        return (
            name
            if name in state
            else rename_source_key(name, renamings, [], model.base_model_prefix, state)[0]
        )

    def placed(name: str) -> str:
        """Scales and their like go where their module's weight goes."""
        if (direct := renamed(name)) in state:
            return direct
        module, _, word = name.rpartition(".")
        return renamed(f"{module}.weight").removesuffix("weight") + word

    return {placed(name): tensor for name, tensor in stored.items()}
