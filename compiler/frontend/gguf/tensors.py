"""Pairs a GGUF file's tensors with a traced model's parameters, and undoes what llama.cpp's converter did to them."""

import math
import re
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from infc.artifact.schema.sources import (
    Concatenate,
    Encoding,
    MapValues,
    Permute,
    Slice,
    Stack,
    TensorExtent,
    TensorRef,
    Transpose,
    WeightSource,
)
from infc.compiler.frontend.builder import Shape
from infc.compiler.frontend.gguf.families import HYBRIDS
from infc.compiler.frontend.gguf.model import RECONVERT, GgufModel, GgufTensor
from infc.compiler.frontend.interface import FLOAT_FORMATS
from infc.compiler.frontend.torch.recorder import ExpertStack
from infc.compiler.frontend.torch.trace import TracedModel
from infc.errors import InfcError
from infc.weights.checkpoint_reader import permute
from infc.weights.gguf_blocks import BLOCK_TYPES

_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
# What the converter renames by itself, before it asks the gguf package.
_RENAMED = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.in_proj_qkvz.weight": "ssm_in.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
DRAFT_INPUT = "nextn.eh_proj.weight"
_OF_DRAFT = {
    "mtp.fc.weight": DRAFT_INPUT,
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "model.norm.weight": "nextn.shared_head_norm.weight",
}
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""The tensors that hold the rows of others, one after another."""
_NORMS_PLUS_ONE = "gemma2", "gemma3", *HYBRIDS


class DeltaNetHeads:
    """A Gated DeltaNet's sizes. Each method gives the file's index for each row or column of transformers' matrix."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.key_heads = settings["linear_num_key_heads"]
        self.value_heads = settings["linear_num_value_heads"]
        self.value_width = settings["linear_value_head_dim"]
        self.keys = self.key_heads * settings["linear_key_head_dim"]
        self.values = self.value_heads * self.value_width

    def interleaved(self, width: int, before: int = 0) -> np.ndarray:
        """A Qwen3.5 file has the first value head of every key head, then the second of each, and so on."""
        heads = np.arange(self.value_heads * width).reshape(-1, self.key_heads, width)
        return np.concatenate([np.arange(before), before + heads.swapaxes(0, 1).ravel()])

    def by_key_head(self) -> np.ndarray:
        """A Qwen3-Next file has all the queries, then the keys, values and gates. Its checkpoint goes by key head."""
        sizes = self.keys, self.keys, self.values, self.values
        parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1]))
        return np.hstack([part.reshape(self.key_heads, -1) for part in parts]).ravel()

    def beta_or_alpha(self, which: int) -> np.ndarray:
        """Qwen3-Next's `ssm_ba` has the betas and then the alphas of one key head after another."""
        return np.arange(2 * self.value_heads).reshape(self.key_heads, 2, -1)[:, which].ravel()


def gguf_names(
    model: GgufModel, layers: int, traced: TracedModel, is_draft_head: bool
) -> dict[str, list[str]]:
    """GGUF's names for each of a traced model's weights. A tied one has several, and is stored under the last."""
    [known] = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == model.architecture)
    usual = gguf.get_tensor_name_map(known, layers + 1)
    # A draft head's one layer is the block after the model's last.
    first = layers if is_draft_head else 0

    def translate(name: str) -> str:
        if is_draft_head and name in _OF_DRAFT:
            return f"blk.{first}.{_OF_DRAFT[name]}"
        if match := _IN_LAYER.fullmatch(name):
            layer = first + int(match[1])
            if match[2] in _RENAMED:
                return f"blk.{layer}.{_RENAMED[match[2]]}"
            name = f"model.layers.{layer}.{match[2]}"
        return usual.get_name(name, (".weight", ".bias")) or name

    names = {own[0]: [translate(each) for each in own[::-1]] for own, _ in traced.parameters}
    for stack in traced.stacks:
        layer = first + int(stack.module.split(".")[2])
        names[stack.name] = [f"blk.{layer}.ffn_{stack.part}_exps.{'weight' if stack.columns else 'bias'}"]
    if is_draft_head and names["model.norm.weight"][0] not in model.tensors:
        names["model.norm.weight"] = ["output_norm.weight"]
    return names


class TensorFinder:
    """Gives a file's tensors as weight sources, checks their shapes, and knows which have not been asked for."""

    def __init__(self, model: GgufModel, settings: dict[str, Any]) -> None:
        self._model, self._settings, self._stored = model, settings, model.tensors
        self.unused = dict(self._stored)
        self._wanted: dict[str, Shape] = {}
        """The shapes of the model's weights, by their names in a file that fuses none."""

    def find_all(self, traced: TracedModel, names: Mapping[str, list[str]]) -> dict[str, WeightSource]:
        """The source of each parameter and each stack of experts, given GGUF's names for them."""
        stored_as = {name: own[-1] for name, own in names.items()}
        for (name, *_), shape in traced.parameters:
            self._wanted[stored_as[name]] = shape[::-1] if self._is_transposed(stored_as[name]) else shape
        for stack in traced.stacks:
            columns = (stack.columns,) if stack.columns else ()
            self._wanted[stored_as[stack.name]] = stack.experts, len(stack.rows), *columns
        sources = {name: self._parameter(stored_as[name]) for (name, *_), _ in traced.parameters}
        return sources | {stack.name: self._experts(stored_as[stack.name], stack) for stack in traced.stacks}

    def _is_transposed(self, name: str) -> bool:
        """Whether a matrix is in one of GPT-2's layers, which transformers keeps as [inputs, outputs]."""
        is_matrix = name.startswith("blk.") and name.endswith(".weight") and "norm" not in name
        return is_matrix and self._model.architecture == "gpt2"

    def _parameter(self, name: str) -> WeightSource:
        """The source of transformers' parameter, with the transforms that undo the converter's."""
        architecture, settings = self._model.architecture, self._settings
        word = name.split(".")[2] if name.startswith("blk.") else ""
        source = self._qwen3_next(name, word) if architecture == "qwen3next" else self._find(name)
        if architecture in ("qwen35", "qwen35moe"):
            source = _with_grouped_heads(source, word, DeltaNetHeads(settings))
        if architecture == "llama" and word in ("attn_q", "attn_k"):
            # llama.cpp rotates neighbouring pairs where transformers rotates a head's halves.
            return source.then(Permute(ranges=((0, settings["head_dim"], 2), (1, settings["head_dim"], 2))))
        if architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight") and word != "ssm_norm":
            return source.then(MapValues(offset=-1))
        if word == "ssm_a":
            return source.then(MapValues(scale=-1, log=True))
        return source.then(Transpose()) if self._is_transposed(name) else source

    def _experts(self, name: str, stack: ExpertStack) -> WeightSource:
        """The source of a layer's experts. The first Mixtral files have a tensor for each."""
        if not stack.columns:
            return self._find(name)
        separate = [name.replace("_exps.", f".{expert}.") for expert in range(stack.experts)]
        if separate[0] not in self._stored:
            return self._find(name).then(Stack(rows=len(stack.rows)))
        first, *others = (self._take(each, (len(stack.rows), stack.columns)) for each in separate)
        if len(kinds := {self._stored[each].kind for each in separate}) > 1:
            raise InfcError(
                f"In {self._model.label}, {separate[0]} and the other experts of its layer are of the types "
                f"{' and '.join(sorted(kinds))}, and infc needs one. Download a file made by a current llama.cpp."
            )
        return first.then(Stack(rows=len(stack.rows), others=tuple(others)))

    def _qwen3_next(self, name: str, word: str) -> WeightSource:
        heads, width = DeltaNetHeads(self._settings), self._settings["hidden_size"]
        if word == "ssm_in" and name not in self._stored:
            qkv = self._take(name.replace(word, "attn_qkv"), (rows := 2 * heads.keys + heads.values, width))
            gate = self._take(name.replace(word, "attn_gate"), (heads.values, width))
            return qkv.then(Concatenate(rows=rows, other=gate)).then(permute(heads.by_key_head()))
        if word in ("ssm_beta", "ssm_alpha"):
            both = self._take(name.replace(word, "ssm_ba"), (2 * heads.value_heads, width))
            return both.then(permute(heads.beta_or_alpha(int(word == "ssm_alpha"))))
        return self._find(name)

    def _find(self, name: str) -> WeightSource:
        """The source of a wanted tensor, which the file may hold alone or inside a fused one."""
        if name not in self._stored and name.count(".") == 3:
            block, word, suffix = name.rsplit(".", 2)
            for whole, words in _FUSED.items():
                if word in words and (fused := f"{block}.{whole}.{suffix}") in self._stored:
                    return self._part(name, fused, [f"{block}.{each}.{suffix}" for each in words])
        return self._take(name, self._wanted[name])

    def _take(self, name: str, shape: Shape) -> WeightSource:
        """The source of one of the file's tensors, which must have this shape."""
        if (tensor := self._stored.get(name)) is None:
            self._model.mismatch(f"lacks the tensor {name}")
        # Some writers keep a dimension of one, and others drop it.
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise InfcError(
                f"In {tensor.file.label}, {name} has shape {list(tensor.shape)}, but the metadata implies "
                f"{list(shape)}. {RECONVERT}"
            )
        if (len(shape) == 1 or name.endswith(".bias")) and tensor.kind not in FLOAT_FORMATS:
            raise InfcError(
                f"In {tensor.file.label}, {name} is {tensor.kind}, and only matrices may be quantised. Quantise the "
                "model with llama-quantize."
            )
        self.unused.pop(name, None)
        if not (blocks := BLOCK_TYPES.get(tensor.kind)):
            return WeightSource(tensor=_tensor_ref(tensor, shape))
        parts = self._global_scale(name, shape[:-2]) if tensor.kind == "NVFP4" else {}
        encoding = Encoding(name=f"gguf.{tensor.kind}", format=blocks.format, columns=shape[-1], parts=parts)
        return WeightSource(tensor=_tensor_ref(tensor, shape), encoding=encoding)

    def _part(self, name: str, fused: str, parts: list[str]) -> WeightSource:
        shape, axis = list(self._wanted[name]), -1 if name.endswith(".bias") else -2
        counts = [self._wanted[part][axis] if part in self._wanted else 0 for part in parts]
        # A layer that shares keys wants only its queries.
        held = 0 if all(counts) else (1, *self._stored[fused].shape)[axis]
        shape[axis] = max(sum(counts), held)
        # The biases of experts have a row for each expert.
        part = Slice(start=sum(counts[: parts.index(name)]), axis=1 if (axis, len(shape)) == (-1, 2) else 0)
        return self._take(fused, tuple(shape)).then(part)

    def _global_scale(self, name: str, experts: Shape) -> dict[str, TensorRef]:
        """NVFP4's scale of a whole matrix. Gemma 4's router applies that of its down projections by itself."""
        stem = name.removesuffix("weight")
        self.unused.pop(f"{stem}input_scale", None)
        scale = self._stored.get(f"{stem}scale")
        if not scale or scale.name in self._wanted:
            return {}
        self._take(scale.name, experts or (1,))
        return {"global": _tensor_ref(scale, (*experts, 1))}


def _tensor_ref(tensor: GgufTensor, shape: Shape) -> TensorRef:
    """Where a tensor lies. Quantised blocks are described as rows of bytes."""
    dtype, row_bytes = tensor.kind, tensor.bytes // math.prod(shape[:-1])
    if dtype not in FLOAT_FORMATS:
        dtype, shape = "U8", (*shape[:-1], row_bytes)
    extent = TensorExtent(offset=tensor.offset, dtype=dtype, shape=shape)
    return TensorRef(file=tensor.file.name, name=tensor.name, extent=extent)


def _with_grouped_heads(source: WeightSource, word: str, heads: DeltaNetHeads) -> WeightSource:
    if heads.key_heads in (1, heads.value_heads):
        return source
    match word:
        case "attn_qkv" | "ssm_conv1d":
            return source.then(permute(heads.interleaved(heads.value_width, before=2 * heads.keys)))
        case "attn_gate" | "ssm_out":
            return source.then(permute(heads.interleaved(heads.value_width), axis=word == "ssm_out"))
        case "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt":
            return source.then(permute(heads.interleaved(1)))
    return source
