"""Finds the tensors behind each weight of a traced model, and refuses those that are missing or left over."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from infc.artifact.schema.sources import Encoding, Slice, Stack, Transpose, WeightSource
from infc.compiler.frontend.huggingface.derived_weights import find_converted, head_format, stacked_by_head
from infc.compiler.frontend.huggingface.quantization import (
    ACTIVATION_SCALES,
    FP8_BY_TENSOR,
    QUANT_REMEDY,
    FoundWeight,
    MatrixModule,
    QuantizationConfig,
    Role,
    SchemeRule,
    Tensors,
    find_quantized,
    is_quantized,
)
from infc.compiler.frontend.interface import FLOAT_FORMATS
from infc.compiler.frontend.lora.files import MULTIMODAL_MODULES
from infc.compiler.frontend.torch.draft_head import DRAFT_LAYER_COUNTS
from infc.compiler.frontend.torch.recorder import ExpertStack
from infc.compiler.frontend.torch.trace import TracedModel
from infc.errors import InfcError, warn
from infc.files.safetensors import StoredTensor
from infc.weights.checkpoint_reader import CheckpointReader, are_equal, tensor_ref

_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
_OTHER_SCALE_NAMES = "scale", "qscale_weight"
"""DeepSeek-V4's and Mistral's."""
_WITHOUT_EFFECT = (
    r"\.(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|_extra_state)$",
    r"_quantizer\.(_amax|_scale|_bias_value|qscale_act)$",
    r"\.image_newline$",
    r"(^|\.)mtp(_\w+)?\.",
)
"""Tables that older models saved and newer ones compute, what training and calibration leave, LLaVA's row
separator for pictures, and draft heads."""
_USE_OWN_CONFIG = "Use the config.json that came with these weights"


class _MissingTensor(Exception):
    """Names a tensor that the checkpoint lacks."""


class WeightFinder:
    """Pairs a checkpoint's tensors with one PyTorch model. With random weights there are no tensors."""

    def __init__(
        self,
        stored: Tensors,
        is_multimodal: bool,
        quantization: QuantizationConfig,
        reader: CheckpointReader,
        model: Any,
    ) -> None:
        self._model, self._is_multimodal = model, is_multimodal
        self._quantization, self._reader, self._matrices = quantization, reader, _matrix_modules(model)
        self._stored = _by_parameter_name(stored, model, is_multimodal) if stored else {}
        self._modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        """Tensors by their module's name, then by the last word of their own."""
        for name, tensor in self._stored.items():
            module, _, word = name.rpartition(".")
            codes = self._stored.get(f"{module}.weight") if word in _OTHER_SCALE_NAMES else None
            is_scale = codes and codes.dtype not in FLOAT_FORMATS
            self._modules[module]["weight_scale_inv" if is_scale else word] = tensor

    def stays_tied(self) -> bool:
        """Whether the head equals the embedding. As in transformers, one that differs is used, whatever the config."""
        ends = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        modules = [each for each in self._matrices.values() if self._model.get_submodule(each.name) in ends]
        if not self._stored:
            return len({self._quantization.declared(each.name, each.role) for each in modules}) == 1
        both = [one for each in modules if is_quantized(one := self._modules[each.name]) or "weight" in one]
        if len(both) < 2:
            return True
        embedding, head = both[0].get("weight"), both[-1].get("weight")
        if any(map(is_quantized, both)) or not (embedding and head) or embedding.shape != head.shape:
            return False
        return are_equal(self._reader.fetch(embedding), self._reader.fetch(head))

    def declared_formats(self, traced: TracedModel, dtype: str) -> dict[str, str]:
        """The formats that the configs imply for the weights, where there are no tensors to look at."""
        names = [names[0] for names, _ in traced.parameters] + [stack.name for stack in traced.stacks]
        formats = dict.fromkeys(names, dtype)
        experts = {stack.name: _expert_module(stack, 0) for stack in traced.stacks if stack.columns}
        for name, module in (self._matrices | experts).items():
            if name in formats and (scheme := self._quantization.declared(module.name, module.role)):
                formats[name] = scheme.format(module.inputs, "F16" if scheme.by_input else dtype.upper())
        for stack in traced.head_stacks:
            formats[stack.name] = head_format(stack, formats[stack.parameter])
        return formats

    def find_all(self, traced: TracedModel, is_draft_head: bool) -> dict[str, FoundWeight]:
        """Find every weight, and refuse a checkpoint that has too few tensors or too many."""
        finders = {names[0]: partial(self._parameter, names, shape) for names, shape in traced.parameters}
        finders |= {stack.name: partial(self._experts, stack) for stack in traced.stacks}
        weights, missing = {}, []
        for name, find in finders.items():
            try:
                weights[name] = find()
            except _MissingTensor as error:
                missing.append(str(error))
        used = {tensor.name for found in weights.values() for tensor in found.source.tensors}
        # All the tensors of a quantised module have been checked along with it.
        for tensors in filter(is_quantized, self._modules.values()):
            if not used.isdisjoint(own := {tensor.name for tensor in tensors.values()}):
                used |= own
        left = {name: tensor for name, tensor in self._stored.items() if tensor.name not in used}
        if missing:
            _refuse_missing(missing, left, self._model)
        if not is_draft_head:
            _check_left_over(left, self._model, self._is_multimodal, self._reader)
        if any(ACTIVATION_SCALES & tensors.keys() for tensors in self._modules.values()):
            warn(
                "The checkpoint's scales for activations or the KV cache are not used: infc finds its own for each "
                "token."
            )
        return weights | {
            stack.name: stacked_by_head(stack, weights[stack.parameter]) for stack in traced.head_stacks
        }

    def table(self, name: str) -> np.ndarray | None:
        """The data of one of the model's buffers, or None where there are no tensors."""
        if self._stored and name not in self._stored:
            _refuse_missing([name], {}, self._model)
        return self._reader.fetch(self._stored[name]) if self._stored else None

    def _plain(self, names: list[str], shape: tuple[int, ...]) -> FoundWeight:
        """Find an unquantised parameter. A tied one has several names."""
        if (name := next(filter(self._stored.get, names), None)) is None:
            raise _MissingTensor(names[0])
        if (tensor := self._stored[name]).shape != shape:
            raise InfcError(
                f"The tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
                f"{_USE_OWN_CONFIG}."
            )
        if tensor.dtype not in FLOAT_FORMATS:
            raise InfcError(
                f"In {tensor.path}, {name} is {tensor.dtype} and has no scales that infc knows. {QUANT_REMEDY}"
            )
        return FoundWeight(FLOAT_FORMATS[tensor.dtype], WeightSource(tensor=tensor_ref(tensor)))

    def _piece(self, names: list[str], shape: tuple[int, ...]) -> FoundWeight:
        """Find a part of a parameter. The shards of a table in FP8 share its one scale."""
        table, is_shard, _ = names[0].rpartition(".shard_")
        if not (is_shard and is_quantized(scales := self._modules[table])):
            return self._plain(names, shape)
        by_tensor = replace(self._quantization, rules=(SchemeRule("", FP8_BY_TENSOR),))
        module = MatrixModule(table, "embedding", shape[0], shape[1])
        return find_quantized(module, scales | {"weight": self._stored[names[0]]}, by_tensor, self._reader)

    def _quantized(self, module: MatrixModule) -> FoundWeight | None:
        if not is_quantized(tensors := self._modules[module.name]) or self._modules[f"{module.name}.shard_0"]:
            return None
        return find_quantized(module, tensors, self._quantization, self._reader)

    def _parameter(self, names: list[str], shape: tuple[int, ...]) -> FoundWeight:
        for module in filter(None, map(self._matrices.get, names)):
            # A tied matrix is an embedding too, whichever name it is stored under.
            if found := self._quantized(replace(module, role=self._matrices.get(names[0], module).role)):
                return found
        if not any(map(self._stored.get, names)):
            converted = find_converted(self._model, self._stored, self._piece, names[0], shape)
            return converted or self._plain(names, shape)
        return self._plain(names, shape)

    def _experts(self, stack: ExpertStack) -> FoundWeight:
        """Find a layer's experts: in gpt-oss's MXFP4 blocks, in a module each, or in one tensor."""
        words = (word for word in (f"{stack.part}_proj", _MIXTRAL_NAMES[stack.part]) if stack.columns)
        if f"{stack.parameter}_blocks" in self._stored:
            format, source = "mxfp4", self._mxfp4_blocks(stack)
        elif word := next((word for word in words if self._modules[f"{stack.module}.0.{word}"]), None):
            return self._separate_experts(stack, word)
        else:
            shape = self._model.get_parameter(stack.parameter).shape
            format, source, _ = self._plain([stack.parameter], shape)
            source = source.then(Transpose()) if stack.transposed and stack.columns else source
        rows = Slice(start=stack.rows.start, step=stack.rows.step, axis=0 if stack.columns else 1)
        source = source.then(rows)
        return FoundWeight(format, source.then(Stack(rows=len(stack.rows))) if stack.columns else source)

    def _separate_experts(self, stack: ExpertStack, word: str) -> FoundWeight:
        first, *others = members = [
            self._quantized(module) or self._plain([f"{module.name}.weight"], (module.outputs, module.inputs))
            for module in (_expert_module(stack, expert, word) for expert in range(stack.experts))
        ]
        for format, source, column_places in members:
            if format != first.format or column_places is not None:
                how = (
                    f"{format}, where others are {first.format}" if format != first.format else "in act-order"
                )
                raise InfcError(
                    f"The expert {source.tensor.name} is {how}, which infc does not read. {QUANT_REMEDY}"
                )
        joined = Stack(rows=len(stack.rows), others=tuple(each.source for each in others))
        return FoundWeight(first.format, first.source.then(joined))

    def _mxfp4_blocks(self, stack: ExpertStack) -> WeightSource:
        columns, refs = stack.columns or 0, {}
        groups = stack.experts, len(stack.rows) * (1 if stack.part == "down" else 2), columns // 32
        for suffix, shape in ("blocks", (*groups, 16)), ("scales", groups):
            tensor = self._stored.get(name := f"{stack.parameter}_{suffix}")
            if not tensor or (tensor.dtype, tensor.shape) != ("U8", shape):
                raise InfcError(
                    f"The checkpoint should have the tensor {name}, of U8 {list(shape)}. {_USE_OWN_CONFIG}."
                )
            refs[suffix] = tensor_ref(tensor)
        encoding = Encoding(name="fp4", format="mxfp4", columns=columns, parts={"scales": refs["scales"]})
        return WeightSource(tensor=refs["blocks"], encoding=encoding)


def _expert_module(stack: ExpertStack, expert: int, word: str = "") -> MatrixModule:
    name = f"{stack.module}.{expert}.{word or f'{stack.part}_proj'}"
    return MatrixModule(name, "linear", len(stack.rows), stack.columns or 0)


def _matrix_modules(model: Any) -> dict[str, MatrixModule]:
    """The modules that may be quantised, by the names of their weights."""
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
            role: Role = "embedding" if isinstance(module, torch.nn.Embedding) else "linear"
            role = "head" if module is model.get_output_embeddings() else role
            transposed = isinstance(module, Conv1D)
            outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
            has_bias = getattr(module, "bias", None) is not None
            found[f"{name}.weight"] = MatrixModule(name, role, outputs, inputs, transposed, has_bias)
    return found


def _by_parameter_name(stored: Tensors, model: Any, is_multimodal: bool) -> dict[str, StoredTensor]:
    """Give tensors the model's names. Those in a file may be an older transformers', or lack the base's prefix."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    state, prefix = model.state_dict(), model.base_model_prefix
    # Llama 4's text model names a base that it does not have.
    base_parts = {} if model.base_model is model else dict(model.base_model.named_children())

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


def _refuse_missing(missing: list[str], left: Tensors, model: Any) -> NoReturn:
    """Explain missing tensors by those that are `left` unused. The files are whole, so the download is not at fault."""
    name, more = missing[0], f" and {len(missing) - 1} more" * (len(missing) > 1)
    lack = f"The checkpoint lacks the tensor {name}{more}, which config.json implies."
    without_numbers = partial(re.sub, r"\.\d+\.", "..")
    expected = set(map(without_numbers, missing))
    unknown = [each for each in _unexpected(left, model) if without_numbers(each) not in expected]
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


def _check_left_over(left: Tensors, model: Any, is_multimodal: bool, reader: CheckpointReader) -> None:
    """Refuse tensors that the model has no place for. transformers drops them, and so changes the answers."""
    state, modules, outside = model.state_dict(), dict(model.named_modules(remove_duplicate=False)), []
    for name in sorted(left.keys() & state.keys()):
        if not state[name].is_meta and not np.array_equal(reader.fetch(left[name]), state[name].numpy()):
            raise InfcError(
                f"The checkpoint's {left[name].name} differs from what the model's code computes, and infc reads only "
                "floats from a checkpoint. Choose a family that docs/models.md lists."
            )
    for name in _unexpected(left, model):
        # The other parts of a multimodal model lie beside the text model's layers, under any names.
        depth = 2 if is_multimodal and name.startswith(f"{model.base_model_prefix}.") else 1
        if ".".join(name.split(".")[:depth]) not in modules or MULTIMODAL_MODULES.search(name):
            outside.append(left[name].name)
        elif not name.endswith(".bias") or reader.fetch(left[name]).any():
            raise InfcError(
                f"The checkpoint has the tensor {left[name].name}, which the {model.config.model_type} model of "
                f"config.json has no place for, so its answers would be wrong. {_USE_OWN_CONFIG}, or remove the "
                "tensor if it is not meant to be used."
            )
    if outside and not is_multimodal:
        warn(
            f"The checkpoint has tensors outside its language model, such as {outside[0]}. They are not used."
        )


def _unexpected(names: Iterable[str], model: Any) -> list[str]:
    known = {*model.state_dict(), *dict(model.named_buffers(remove_duplicate=False))}
    ignored = [*_WITHOUT_EFFECT, *(model._keys_to_ignore_on_load_unexpected or ())]
    # Some checkpoints store their draft heads as further layers.
    layers = getattr(model.config, "num_hidden_layers", 0)
    counts = (getattr(model.config, name, 0) for name in DRAFT_LAYER_COUNTS)
    drafts = min(64, max((count for count in counts if isinstance(count, int)), default=0))
    ignored += [rf"\.layers\.{layers + each}\." for each in range(drafts)]
    pattern = re.compile("|".join(f"(?:{each})" for each in ignored))
    others = (name for name in names if name not in known and not pattern.search(name))
    return sorted(name for name in others if name.rpartition(".")[2] not in ACTIVATION_SCALES)
