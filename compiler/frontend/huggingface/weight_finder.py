"""Finds the tensors behind each weight of a traced model, whether plain, quantised or a layer's experts."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from infc.artifact.schema.sources import Encoding, Slice, Stack, Transpose, WeightSource
from infc.compiler.frontend.common.imported_model import FLOAT_FORMATS
from infc.compiler.frontend.huggingface import tensor_names
from infc.compiler.frontend.huggingface.quantization import tensors as quantized
from infc.compiler.frontend.huggingface.quantization.schemes import QUANT_REMEDY, QuantizationConfig, Role
from infc.compiler.frontend.huggingface.quantization.tensors import FoundWeight, MatrixModule, is_quantized
from infc.compiler.frontend.torch.recorder import ExpertStack
from infc.compiler.frontend.torch.trace import TracedModel
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor
from infc.weights.checkpoint_reader import CheckpointReader, are_equal, tensor_ref

_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


class WeightFinder:
    """Pairs a checkpoint's tensors with one PyTorch model. With random weights there are no tensors."""

    def __init__(
        self,
        stored: Mapping[str, StoredTensor],
        is_multimodal: bool,
        quantization: QuantizationConfig,
        reader: CheckpointReader,
        model: Any,
    ) -> None:
        self._model, self._is_multimodal = model, is_multimodal
        self._quantization, self._reader, self._matrices = quantization, reader, _matrix_modules(model)
        self._stored = tensor_names.by_parameter_name(stored, model, is_multimodal) if stored else {}
        self._modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        """Tensors by the name of their module's `weight`, then by the last word of their own."""
        for name, tensor in self._stored.items():
            module, _, word = name.rpartition(".")
            self._modules[f"{module}.weight"][word] = tensor

    def stays_tied(self) -> bool:
        """Whether the head equals the embedding. As in transformers, one that differs is used, whatever the config."""
        model = self._model
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        modules = {
            name: each for name, each in self._matrices.items() if model.get_submodule(each.name) in ends
        }
        if not self._stored:
            return len({self._quantization.declared(each.name, each.role) for each in modules.values()}) == 1
        both = [one for name in modules if is_quantized(one := self._modules[name]) or "weight" in one]
        if len(both) < 2:
            return True
        embedding, head = both[0].get("weight"), both[-1].get("weight")
        if any(map(is_quantized, both)) or not (embedding and head) or embedding.shape != head.shape:
            return False
        return are_equal(self._reader.array(tensor_ref(embedding)), self._reader.array(tensor_ref(head)))

    def declared_formats(self, traced: TracedModel, dtype: str) -> dict[str, str]:
        """The formats that the configs imply for the weights, where there are no tensors to look at."""
        names = [names[0] for names, _ in traced.parameters] + [stack.name for stack in traced.stacks]
        formats = dict.fromkeys(names, dtype)
        experts = {stack.name: _expert_module(stack, 0) for stack in traced.stacks if stack.columns}
        for name, module in (self._matrices | experts).items():
            if name in formats and (scheme := self._quantization.declared(module.name, module.role)):
                formats[name] = scheme.format(module.inputs, "F16" if scheme.by_input else dtype.upper())
        return formats

    def find_all(self, traced: TracedModel, is_draft_head: bool) -> dict[str, FoundWeight]:
        """Find every weight, and refuse a checkpoint that has too few tensors or too many."""
        finders = {names[0]: partial(self._parameter, names, shape) for names, shape in traced.parameters}
        finders |= {stack.name: partial(self._experts, stack) for stack in traced.stacks}
        weights, missing = {}, []
        for name, find in finders.items():
            try:
                weights[name] = find()
            except tensor_names.MissingTensor as error:
                missing.append(error.name)
        used = {tensor.name for found in weights.values() for tensor in found.source.tensors}
        # All the tensors of a quantised module have been checked along with it.
        for tensors in filter(is_quantized, self._modules.values()):
            if not used.isdisjoint(own := {tensor.name for tensor in tensors.values()}):
                used |= own
        left = {name: tensor for name, tensor in self._stored.items() if tensor.name not in used}
        if missing:
            tensor_names.refuse_missing(missing, left, self._model)
        if not is_draft_head:
            tensor_names.check_left_over(left, self._model, self._is_multimodal, self._reader)
        if any(quantized.ACTIVATION_SCALES & tensors.keys() for tensors in self._modules.values()):
            logging.getLogger("infc").warning(
                "The checkpoint's scales for activations or the KV cache are not used: infc finds its own for each "
                "token."
            )
        return weights

    def _plain(self, names: list[str], shape: tuple[int, ...]) -> FoundWeight:
        tensor = tensor_names.find_tensor(self._stored, names, shape)
        return FoundWeight(FLOAT_FORMATS[tensor.dtype], WeightSource(tensor=tensor_ref(tensor)))

    def _quantized(self, module: MatrixModule) -> FoundWeight | None:
        if not is_quantized(tensors := self._modules[f"{module.name}.weight"]):
            return None
        return quantized.find_quantized(module, tensors, self._quantization, self._reader)

    def _parameter(self, names: list[str], shape: tuple[int, ...]) -> FoundWeight:
        for module in filter(None, map(self._matrices.get, names)):
            # A tied matrix is an embedding too, whichever name it is stored under.
            if found := self._quantized(replace(module, role=self._matrices.get(names[0], module).role)):
                return found
        return self._plain(names, shape)

    def _experts(self, stack: ExpertStack) -> FoundWeight:
        """Find a layer's experts: in gpt-oss's MXFP4 blocks, in a module each, or in one tensor."""
        words = (word for word in (f"{stack.part}_proj", _MIXTRAL_NAMES[stack.part]) if stack.columns)
        if f"{stack.parameter}_blocks" in self._stored:
            format, source = "mxfp4", self._mxfp4_blocks(stack)
        elif word := next((word for word in words if self._modules[f"{stack.module}.0.{word}.weight"]), None):
            return self._separate_experts(stack, word)
        else:
            format, source, _ = self._plain(
                [stack.parameter], self._model.get_parameter(stack.parameter).shape
            )
            source = source.then(Transpose()) if stack.transposed and stack.columns else source
        source = source.then(
            Slice(start=stack.rows.start, step=stack.rows.step, axis=0 if stack.columns else 1)
        )
        return FoundWeight(format, source.then(Stack(rows=len(stack.rows))) if stack.columns else source)

    def _separate_experts(self, stack: ExpertStack, word: str) -> FoundWeight:
        first, *others = members = [
            self._quantized(module) or self._plain([f"{module.name}.weight"], (module.outputs, module.inputs))
            for module in (_expert_module(stack, expert, word) for expert in range(stack.experts))
        ]
        for format, source, column_places in members:
            if format != first.format or column_places is not None:
                how = (
                    "in act-order" if format == first.format else f"{format}, where others are {first.format}"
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
                    f"The checkpoint should have the tensor {name}, of U8 {list(shape)}. Use the config.json that came "
                    "with these weights."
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
