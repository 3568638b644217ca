"""What each PyTorch tensor stands for while a model is traced. A write through one view changes all the others."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from infc.compiler.frontend.builder import IRBuilder, Operand, UnsupportedOp, UntracedValue
from infc.compiler.frontend.rearranged import Rearranged, with_common_sources

Symbolic = Operand | UntracedValue


@dataclass
class _Storage:
    """The memory that some views share."""

    whole: Any
    """The latest tensor that was made or written as a whole."""
    contents: Symbolic
    """What that tensor stands for now."""
    writes: int = 0


class TensorTable:
    def __init__(self, build: IRBuilder) -> None:
        self._build = build
        # Tensors hash by identity, and holding them stops an identity from being reused.
        self._bound: dict[Any, tuple[Symbolic, int]] = {}
        self._storages: dict[int, _Storage] = {}

    def bind(self, tensor: Any, symbolic: Symbolic) -> None:
        storage = self._storages.setdefault(_storage_id(tensor), _Storage(tensor, symbolic))
        self._bound[tensor] = symbolic, storage.writes

    def read(self, tensor: Any) -> Symbolic:
        if tensor not in self._bound:
            raise UnsupportedOp("has no known source")
        (symbolic, writes), storage = self._bound[tensor], self._storages[_storage_id(tensor)]
        if writes == storage.writes:
            return symbolic
        if tensor is storage.whole or isinstance(storage.contents, UntracedValue):
            return storage.contents
        whole, places = self._build.rearranged(storage.contents), self._places_in(storage.whole, tensor)
        return whole.moved(tuple(tensor.shape), lambda every: every.ravel()[places])

    def write(self, tensor: Any, symbolic: Symbolic) -> None:
        """Record that an op has put this in the place of a tensor's numbers."""
        storage = self._storages.setdefault(_storage_id(tensor), _Storage(tensor, symbolic))
        storage.writes += 1
        if tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes():
            storage.whole, storage.contents = tensor, symbolic
        elif isinstance(symbolic, UntracedValue):
            storage.contents = symbolic
        elif not isinstance(storage.contents, UntracedValue):
            try:
                parts = [self._build.rearranged(each) for each in (storage.contents, symbolic)]
                sources, (every, new) = with_common_sources(parts)
                every.flat[self._places_in(storage.whole, tensor).ravel()] = new.ravel()
                storage.contents = Rearranged(sources, every, parts[0].shape)
            except UnsupportedOp as problem:
                storage.contents = UntracedValue(f"a tensor {problem}")

    def forget(self, tensor: Any) -> None:
        """Record a write to only some tokens of a tensor with data."""
        if _storage_id(tensor) in self._storages:
            self.write(tensor, UntracedValue("a tensor is written for only some of its tokens"))

    def _places_in(self, whole: Any, view: Any) -> np.ndarray:
        """Where each number of a token's row of a view lies in that token's row of the whole."""
        (every, stride), (wanted, view_stride) = self._offsets(whole), self._offsets(view)
        order = np.argsort(every, axis=None)
        places = order[np.searchsorted(every.ravel(), wanted, sorter=order) % every.size]
        if stride != view_stride or whole.dtype != view.dtype or (every.ravel()[places] != wanted).any():
            raise UnsupportedOp("is written through a view that does not keep its tokens")
        return places

    def _offsets(self, tensor: Any) -> tuple[np.ndarray, list[int]]:
        """Where in its storage a tensor has the first token's numbers, and how far apart its tokens are."""
        shape = tuple(tensor.shape)
        if self._build.unflattened(shape) != shape:
            raise UnsupportedOp("is written through a view that merges its tokens with another dimension")
        indices = np.indices(self._build.one_token(shape))
        offsets = np.tensordot(np.array(tensor.stride(), int), indices, 1) + tensor.storage_offset()
        return offsets, [
            step for size, step in zip(shape, tensor.stride(), strict=True) if size == self._build.tokens
        ]


def _storage_id(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)
