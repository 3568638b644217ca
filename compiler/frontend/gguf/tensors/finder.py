"""Gives a GGUF file's tensors as weight sources, checks their shapes, and knows which have not been asked for."""

import math
from collections.abc import Mapping

from infc.artifact.schema.sources import Encoding, Slice, TensorExtent, TensorRef, WeightSource
from infc.compiler.frontend.common.builder import Shape
from infc.compiler.frontend.common.imported_model import FLOAT_FORMATS
from infc.compiler.frontend.gguf.files.header import RECONVERT, GgufTensor
from infc.compiler.frontend.gguf.files.model import GgufModel
from infc.errors import InfcError
from infc.weights.encodings.gguf_blocks import BLOCK_TYPES

_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""The tensors that hold the rows of others, one after another."""


class TensorFinder:
    def __init__(self, model: GgufModel, wanted: Mapping[str, Shape]) -> None:
        """`wanted` has the model's parameters, by their names in a file that fuses none."""
        self.model, self.stored, self._wanted = model, model.tensors, wanted
        self.unused = dict(self.stored)

    def find(self, name: str) -> WeightSource:
        """The source of a wanted tensor, which the file may hold alone or inside a fused one."""
        shape = self._wanted[name]
        if name not in self.stored and name.count(".") == 3:
            block, word, suffix = name.rsplit(".", 2)
            for whole, words in _FUSED.items():
                if word in words and (fused := f"{block}.{whole}.{suffix}") in self.stored:
                    return self._part(name, fused, [f"{block}.{each}.{suffix}" for each in words])
        return self.take(name, shape)

    def take(self, name: str, shape: Shape) -> WeightSource:
        """The source of one of the file's tensors, which must have this shape."""
        if (tensor := self.stored.get(name)) is None:
            self.model.mismatch(f"lacks the tensor {name}")
        # Some writers keep a dimension of one, and others drop it.
        if _squeezed(tensor.shape) != _squeezed(shape):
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
        held = 0 if all(counts) else (1, *self.stored[fused].shape)[axis]
        shape[axis] = max(sum(counts), held)
        # The biases of experts have a row for each expert.
        part = Slice(start=sum(counts[: parts.index(name)]), axis=1 if (axis, len(shape)) == (-1, 2) else 0)
        return self.take(fused, tuple(shape)).then(part)

    def _global_scale(self, name: str, experts: Shape) -> dict[str, TensorRef]:
        """NVFP4's scale of a whole matrix. Gemma 4's router applies that of its down projections by itself."""
        stem = name.removesuffix("weight")
        self.unused.pop(f"{stem}input_scale", None)
        scale = self.stored.get(f"{stem}scale")
        if not scale or scale.name in self._wanted:
            return {}
        self.take(scale.name, experts or (1,))
        return {"global": _tensor_ref(scale, (*experts, 1))}


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _tensor_ref(tensor: GgufTensor, shape: Shape) -> TensorRef:
    """Where a tensor lies. Quantised blocks are described as rows of bytes."""
    dtype, row_bytes = tensor.kind, tensor.bytes // math.prod(shape[:-1])
    if dtype not in FLOAT_FORMATS:
        dtype, shape = "U8", (*shape[:-1], row_bytes)
    extent = TensorExtent(offset=tensor.offset, dtype=dtype, shape=shape)
    return TensorRef(file=tensor.file.name, name=tensor.name, extent=extent)
