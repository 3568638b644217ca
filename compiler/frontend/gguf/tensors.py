"""Finds a traced model's weights among a GGUF file's tensors, in whichever layout the file has."""

import math
import re
from collections.abc import Mapping, Sequence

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
from infc.compiler.frontend.builder import HeadStack, Shape
from infc.compiler.frontend.gguf.config import GgufConfig
from infc.compiler.frontend.gguf.families.family import Tensors, layer_word
from infc.compiler.frontend.gguf.model import RECONVERT, GgufModel, GgufTensor
from infc.compiler.frontend.interface import FLOAT_FORMATS
from infc.compiler.frontend.torch.recorder import ExpertStack
from infc.compiler.frontend.torch.trace import TracedModel
from infc.errors import InfcError
from infc.weights.gguf_blocks import BLOCK_TYPES

_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""The tensors that hold the rows of others, one after another."""


class TensorFinder(Tensors):
    """Gives a file's tensors as weight sources, checks their shapes, and knows which have not been asked for."""

    def __init__(self, model: GgufModel, config: GgufConfig) -> None:
        self.model, self.settings, self._family, self._stored = (
            model,
            config.settings,
            config.family,
            model.tensors,
        )
        self.unused = dict(self._stored)
        self._wanted: dict[str, Shape] = {}
        """The shapes of the model's weights, by their names in a file that fuses none."""

    def find_all(self, traced: TracedModel, names: Mapping[str, list[str]]) -> dict[str, WeightSource]:
        """The source of each parameter and each stack, given GGUF's names for them."""
        stored_as = {name: own[-1] for name, own in names.items()}
        divided = {stack.parameter for stack in traced.head_stacks}
        shapes = {name: shape for (name, *_), shape in traced.parameters if name not in divided}
        self._wanted |= {stored_as[name]: shape for name, shape in shapes.items()}
        for stack in traced.stacks:
            columns = (stack.columns,) if stack.columns else ()
            self._wanted[stored_as[stack.name]] = stack.experts, len(stack.rows), *columns
        sources = {name: self._parameter(stored_as[name]) for name in shapes}
        sources |= {stack.name: self._experts(stored_as[stack.name], stack) for stack in traced.stacks}
        return sources | {
            stack.name: self._heads(stored_as[stack.name], stack) for stack in traced.head_stacks
        }

    def _parameter(self, name: str) -> WeightSource:
        """Every architecture's `ssm_a` is -exp(A_log). The converter's other changes are each family's own."""
        if half := re.fullmatch(r"(.*\.eh_proj)\.([01])\.weight", name):
            return self._half_of_columns(f"{half[1]}.weight", self._wanted[name], int(half[2]))
        source = self._family.restore(self, name)
        return source.then(MapValues(scale=-1, log=True)) if layer_word(name) == "ssm_a" else source

    def _half_of_columns(self, name: str, shape: Shape, half: int) -> WeightSource:
        """A file joins a draft head's two projections by their inputs. Blocks cannot be divided so, but floats can."""
        rows, columns = shape
        own = Permute(ranges=((half * columns, (half + 1) * columns, 1),))
        return self.take(name, (rows, 2 * columns)).then(Transpose()).then(own).then(Transpose())

    def _experts(self, name: str, stack: ExpertStack) -> WeightSource:
        """The source of a layer's experts. The first Mixtral files have a tensor for each."""
        if not stack.columns:
            return self.find(name)
        separate = [name.replace("_exps.", f".{expert}.") for expert in range(stack.experts)]
        if separate[0] not in self._stored:
            return self.find(name).then(Stack(rows=len(stack.rows)))
        first, *others = (self.take(each, (len(stack.rows), stack.columns)) for each in separate)
        if len(kinds := {self._stored[each].kind for each in separate}) > 1:
            raise InfcError(
                f"In {self.model.label}, {separate[0]} and the other experts of its layer are of the types "
                f"{' and '.join(sorted(kinds))}, and infc needs one. Download a file made by a current llama.cpp."
            )
        return first.then(Stack(rows=len(stack.rows), others=tuple(others)))

    def _heads(self, name: str, stack: HeadStack) -> WeightSource:
        """The source of MLA's matrices for keys or values, which older files hold together in `attn_kv_b`."""
        shape = (stack.columns, len(stack.rows)) if stack.transposed else (len(stack.rows), stack.columns)
        if stack.is_whole:
            stored = stack.heads * shape[0], shape[1]
            return self.take(name, (stack.heads, *shape), stored).then(Stack(rows=shape[0]))
        whole = name.replace(layer_word(name), "attn_kv_b")
        if whole not in self._stored or (name in self._stored and len(self._stored[name].shape) == 3):
            return self.take(name, (stack.heads, *shape)).then(Stack(rows=shape[0]))
        source = self.take(whole, (rows := stack.heads * stack.rows_per_head, stack.columns))
        parts = [
            source.then(Slice(start=start)) for start in range(stack.rows.start, rows, stack.rows_per_head)
        ]
        first, *others = [part.then(Transpose()) for part in parts] if stack.transposed else parts
        return first.then(Stack(rows=shape[0], others=tuple(others)))

    def shape(self, name: str) -> Shape:
        return self._wanted[name]

    def join(self, names: Sequence[str], shape: Shape, counts: Sequence[int] = ()) -> WeightSource:
        counts = counts or [shape[0] // len(names)] * len(names)
        source, *others = (
            self.take(name, (rows, *shape[1:])) for name, rows in zip(names, counts, strict=True)
        )
        if len(kinds := {self._stored[name].kind for name in names}) > 1 or "NVFP4" in kinds:
            raise InfcError(
                f"In {self.model.label}, {' and '.join(names)} are {' and '.join(sorted(kinds))}. infc joins them, so "
                "they need one type other than NVFP4. Choose a file in one of llama.cpp's usual types, such as Q4_K_M."
            )
        for index, other in enumerate(others, 1):
            source = source.then(Concatenate(rows=sum(counts[:index]), other=other))
        return source

    def find(self, name: str) -> WeightSource:
        if name not in self._stored and name.count(".") == 3:
            block, word, suffix = name.rsplit(".", 2)
            for whole, words in _FUSED.items():
                if word in words and (fused := f"{block}.{whole}.{suffix}") in self._stored:
                    return self._part(name, fused, [f"{block}.{each}.{suffix}" for each in words])
        return self.take(name, self._wanted[name])

    def take(self, name: str, shape: Shape, stored: Shape | None = None) -> WeightSource:
        if (tensor := self._stored.get(name)) is None:
            self.model.mismatch(f"lacks the tensor {name}")
        # Some writers keep a dimension of one, and others drop it.
        if [size for size in tensor.shape if size != 1] != [size for size in stored or shape if size != 1]:
            raise InfcError(
                f"In {tensor.file.label}, {name} has shape {list(tensor.shape)}, but the metadata implies "
                f"{list(stored or shape)}. {RECONVERT}"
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
        return self.take(fused, tuple(shape)).then(part)

    def _global_scale(self, name: str, experts: Shape) -> dict[str, TensorRef]:
        """NVFP4's scale of a whole matrix. Gemma 4's router applies that of its down projections by itself."""
        stem = name.removesuffix("weight")
        self.unused.pop(f"{stem}input_scale", None)
        scale = self._stored.get(f"{stem}scale")
        if not scale or scale.name in self._wanted:
            return {}
        self.take(scale.name, experts or (1,))
        return {"global": _tensor_ref(scale, (*experts, 1))}


def _tensor_ref(tensor: GgufTensor, shape: Shape) -> TensorRef:
    """Where a tensor lies. Quantised blocks are described as rows of bytes."""
    dtype, row_bytes = tensor.kind, tensor.bytes // math.prod(shape[:-1])
    if dtype not in FLOAT_FORMATS:
        dtype, shape = "U8", (*shape[:-1], row_bytes)
    extent = TensorExtent(offset=tensor.offset, dtype=dtype, shape=shape)
    return TensorRef(file=tensor.file.name, name=tensor.name, extent=extent)
