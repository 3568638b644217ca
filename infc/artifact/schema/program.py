"""Split from manifest.py: say what this holds."""

import math
from typing import Literal

from infc.artifact.schema.caches import CacheKind, CacheSpec
from infc.artifact.schema.stages import StagePlan
from infc.files.records import FrozenModel, RelativePath
from infc.formats.weights import FORMATS, packed_bytes

RowAxis = Literal["tokens", "samples"]


class WeightSpec(FrozenModel):
    format: str
    """A weight format, or "table" for plain fp32 in row order."""
    shape: tuple[int, ...]
    file: RelativePath | None
    """None for a weight that is filled with random numbers at load. A linked weight's file is made at load."""
    share: float = 1.0
    """What one token reads of it: less than all for a stack of experts."""

    @property
    def bytes(self) -> int:
        if self.format == "table":
            return 4 * math.prod(self.shape)
        return packed_bytes(FORMATS[self.format], *self.shape)


class BufferSpec(FrozenModel):
    axis: RowAxis
    row_bytes: int


class KernelCall(FrozenModel):
    """One fused op, on any device. Each argument is `weight:NAME`, `buffer:NAME` or `cache:NAME`."""

    kernel: str
    arguments: tuple[str, ...]


class BoundaryValue(FrozenModel):
    """A value that leaves a block, in rows of `row_bytes` at the start of a buffer."""

    buffer: str
    row_bytes: int


class ExpertCalls(FrozenModel):
    """The calls of a layer that may run on the CPU while the rest run on a card, and what then crosses the bus."""

    calls: tuple[int, int]
    inputs: tuple[BoundaryValue, ...]
    outputs: tuple[BoundaryValue, ...]


class Block(FrozenModel):
    """The embedding, one layer or the head: the unit that is placed on a device."""

    calls: tuple[KernelCall, ...]
    outputs: tuple[BoundaryValue, ...]
    experts: tuple[ExpertCalls, ...] = ()

    def parted(self) -> tuple["Block", "Block"]:
        """Its calls but those of the experts, and those."""
        theirs = {index for run in self.experts for index in range(*run.calls)}
        rest, experts = (
            Block(
                calls=tuple(call for index, call in enumerate(self.calls) if (index in theirs) == wanted),
                outputs=(),
            )
            for wanted in (False, True)
        )
        return rest, experts


def argument_names(blocks: tuple[Block, ...], kind: str) -> list[str]:
    """The distinct weights, buffers or caches that some blocks use, in order of first use."""
    arguments = (argument for block in blocks for call in block.calls for argument in call.arguments)
    prefix = kind + ":"
    return list(dict.fromkeys(name.removeprefix(prefix) for name in arguments if name.startswith(prefix)))


class Program(FrozenModel):
    embedding: Block
    layers: tuple[Block, ...]
    head: Block
    """Its outputs are the sampled tokens and the logits."""
    weights: dict[str, WeightSpec]
    buffers: dict[str, BufferSpec]
    caches: dict[str, CacheSpec]
    stages: tuple[StagePlan, ...]
    borrowed: tuple[str, ...] = ()
    """The arguments that a built-in draft shares with the model's last stage, beside which it runs."""
    pool_share: float = 1
    """The memory of the window pages and states, over that of the pages."""

    def blocks(self, first: int, end: int) -> tuple[Block, ...]:
        """What a stage with these layers runs."""
        embedding = (self.embedding,) if first == 0 else ()
        return embedding + self.layers[first:end] + ((self.head,) if end == len(self.layers) else ())

    def weight_bytes(self, first: int, end: int) -> int:
        return sum(self.weights[name].bytes for name in argument_names(self.blocks(first, end), "weight"))

    def cache_groups(self, first: int, end: int) -> dict[tuple[CacheKind, int], list[str]]:
        """Caches with pages of one size share an allocation, so that one strided copy moves a page of each."""
        groups: dict[tuple[CacheKind, int], list[str]] = {}
        for name in argument_names(self.blocks(first, end), "cache"):
            if "cache:" + name not in self.borrowed:
                cache = self.caches[name]
                groups.setdefault((cache.kind, cache.page_bytes), []).append(name)
        return groups

    def page_bytes(self, first: int, end: int, kind: CacheKind = "pages") -> int:
        groups = self.cache_groups(first, end).items()
        return sum(size * len(names) for (own, size), names in groups if own == kind)

    @property
    def window(self) -> int:
        """The longest of the windows whose old pages are freed."""
        return max((cache.window for cache in self.caches.values()), default=0)

    @property
    def has_states(self) -> bool:
        return any(cache.kind == "state" for cache in self.caches.values())


class ModelInfo(FrozenModel):
    name: str
    architecture: str
    vocabulary: int
    max_context: int
    stop_tokens: tuple[int, ...]
    special_tokens: dict[str, str]
    """Variables for the chat template, such as `bos_token`."""
    sampling: dict[str, float] = {}
    """What the model's makers advise, by the names of a request's fields."""
    adapters: tuple[str, ...] = ()
    """Their names. In a step, the first has the number 1."""
