"""Hands out a file's tensors as recipes, checks their shapes, and knows which have not been asked for."""

import math
from collections.abc import Mapping

from infc.artifact.schema.sources import TensorExtent, TensorRef, WeightSource
from infc.compiler.frontend.gguf.files.header import FLOAT_TYPES, RECONVERT, GgufTensor
from infc.compiler.frontend.gguf.files.model import GgufModel
from infc.errors import InfcError
from infc.weights.encodings.gguf_blocks import BLOCK_TYPES

Shape = tuple[int, ...]
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""The tensors that hold the rows of others, one after another."""


class TensorFinder:
    def __init__(self, contents: GgufModel, wanted: Mapping[str, Shape]) -> None:
        """`wanted` has the model's parameters, by their names in a file that fuses none."""
        self.label, self.stored, self._wanted = contents.label, contents.tensors, wanted
        self.unused = dict(self.stored)

    def find(self, name: str) -> WeightSource:
        """A wanted tensor, alone or in a fused one."""
        shape = self._wanted[name]
        if name not in self.stored and name.count(".") == 3:
            block, word, suffix = name.rsplit(".", 2)
            for whole, words in _FUSED.items():
                if word in words and (fused := f"{block}.{whole}.{suffix}") in self.stored:
                    return self._part(name, fused, [f"{block}.{each}.{suffix}" for each in words])
        return self.take(name, shape)

    def take(self, name: str, shape: Shape) -> WeightSource:
        if (tensor := self.stored.get(name)) is None:
            raise InfcError(f"{self.label} lacks the tensor {name}. {RECONVERT}")
        # Some writers keep a dimension of one, and others drop it.
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise InfcError(
                f"In {tensor.file.label}, {name} has shape {list(tensor.shape)}, but the metadata implies "
                f"{list(shape)}. {RECONVERT}"
            )
        if (len(shape) == 1 or name.endswith(".bias")) and tensor.kind not in FLOAT_TYPES:
            raise InfcError(
                f"In {tensor.file.label}, {name} is {tensor.kind}, and only matrices may be quantised. Quantise the "
                "model with llama-quantize."
            )
        self.unused.pop(name, None)
        blocks = BLOCK_TYPES.get(tensor.kind)
        return WeightSource(
            file=tensor.file.name,
            tensor=name,
            extent=_extent(tensor, shape),
            encoding=f"gguf.{tensor.kind}" if blocks else None,
            format=blocks.format if blocks else None,
            parts=self._global_scale(name, shape[:-2]) if tensor.kind == "NVFP4" else {},
        )

    def format(self, recipe: WeightSource) -> str:
        return recipe.format or FLOAT_TYPES[self.stored[recipe.tensor].kind]

    def _part(self, name: str, fused: str, parts: list[str]) -> WeightSource:
        shape, axis = list(self._wanted[name]), -1 if name.endswith(".bias") else -2
        counts = [self._wanted[part][axis] if part in self._wanted else 0 for part in parts]
        # A layer that shares keys wants only its queries.
        held = 0 if all(counts) else (1, *self.stored[fused].shape)[axis]
        shape[axis] = max(sum(counts), held)
        first_row = sum(counts[: parts.index(name)])
        return self.take(fused, tuple(shape)).model_copy(update={"first_row": first_row})

    def _global_scale(self, name: str, experts: Shape) -> dict[str, TensorRef]:
        """The scale for quantised inputs has no use here. Gemma 4's router applies that of its down projections."""
        stem = name.removesuffix("weight")
        self.unused.pop(f"{stem}input_scale", None)
        scale = self.stored.get(f"{stem}scale")
        if not scale or scale.name in self._wanted:
            return {}
        recipe = self.take(scale.name, experts or (1,))
        return {
            "global": TensorRef(file=recipe.file, tensor=scale.name, extent=_extent(scale, (*experts, 1)))
        }


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _extent(tensor: GgufTensor, shape: Shape) -> TensorExtent:
    if tensor.kind in FLOAT_TYPES:
        return TensorExtent(offset=tensor.offset, dtype=tensor.kind, shape=shape)
    row_bytes = tensor.bytes // math.prod(shape[:-1])
    return TensorExtent(offset=tensor.offset, dtype="U8", shape=(*shape[:-1], row_bytes))
