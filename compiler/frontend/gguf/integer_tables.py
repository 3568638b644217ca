"""Finds a model's buffers of integers in a GGUF file, which keeps one kind as tensors and the other as metadata."""

import numpy as np

from infc.compiler.frontend.gguf.model import EXPERT_TABLE, GgufModel

_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    "ngram_heads_offsets": "ple.head_offsets",
}


def read_integer_table(model: GgufModel, name: str) -> np.ndarray:
    """`name` is transformers', and so has the layer as its third word."""
    if key := _HASH_KEYS.get(name.rpartition(".")[2]):
        numbers = model.metadata.get(f"{model.architecture}.{key}")
        if not isinstance(numbers, list) or not all(
            type(each) is int and 0 <= each < 1 << 63 for each in numbers
        ):
            model.mismatch(f"lacks a list of whole numbers in {model.architecture}.{key}")
        return np.array(numbers, np.int64)
    stored = f"blk.{name.split('.')[2]}.{EXPERT_TABLE}"
    if not (tensor := model.tensors.get(stored)) or tensor.kind != "I32":
        model.mismatch(f"lacks the tensor {stored}, of I32")
    return np.frombuffer(tensor.file.read(tensor.offset, tensor.bytes), "<i4").reshape(tensor.shape)
