"""A program as the runtime sees it: blocks of kernel calls, the memory that they name, and its inputs and outputs."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic import field_validator

from infc.artifact.schema.caches import CacheKind, CacheSpec, Cut
from infc.artifact.schema.stages import StagePlan
from infc.artifact.step import MAX_SEQUENCES
from infc.files.records import FrozenModel, RelativePath
from infc.formats.weights import FORMATS, packed_bytes

Task = Literal["generate", "draft", "encode"]
"""What a program is for: it samples the next token, proposes tokens for one that does, or turns rows into rows."""
BlockKind = Literal["embedding", "layer", "head"]
RowAxis = Literal["tokens", "samples"]
SAMPLER_OUTPUTS = "tokens", "logits"
"""The outputs of every program that samples."""


class WeightSpec(FrozenModel):
    """The format, shape and file of one weight."""

    format: str
    """A weight format, or "table" for plain fp32 in row order."""
    shape: tuple[int, ...]
    file: RelativePath | None
    """None for a weight that is filled with random numbers at load. A linked weight's file is made at load."""
    share: float = 1.0
    """The fraction that one token reads, which is below 1 for a stack of experts."""
    is_mapped: bool = False
    """Whether so little of it is read that a host leaves it in its file, and keeps no RAM for it."""
    is_routed: bool = False
    """Whether it is a stack of experts."""
    whole: str | None = None
    cut: Cut | None = None
    """In a shard, the main program's weight from which a load cuts this one, and how."""

    @property
    def may_stay_in_ram(self) -> bool:
        """Whether the CPU can serve it beside a card."""
        return self.is_routed or self.is_mapped

    @property
    def bytes(self) -> int:
        if self.format == "table":
            return 4 * math.prod(self.shape)
        return packed_bytes(FORMATS[self.format], *self.shape)

    @property
    def host_bytes(self) -> int:
        return 0 if self.is_mapped else self.bytes


class BufferSpec(FrozenModel):
    """Device memory for activations, with a row for each of a step's tokens or samples."""

    axis: RowAxis
    row_bytes: int

    def size(self, step_tokens: int) -> int:
        return self.row_bytes * (step_tokens if self.axis == "tokens" else MAX_SEQUENCES)


class KernelCall(FrozenModel):
    """One fused op, on any device. Each argument is `weight:NAME`, `buffer:NAME` or `cache:NAME`.

    A shard also has `mailbox:NAME`, `control:`, and for a stack of experts `places:NAME` and a card's `slots:NAME`.
    """

    kernel: str
    arguments: tuple[str, ...]


class BoundaryValue(FrozenModel):
    """A value that enters or leaves a block, in rows of `row_bytes` at the start of a buffer."""

    buffer: str
    row_bytes: int


class MailboxSpec(BufferSpec):
    """Memory that one device of a stage writes, and another waits on. With one rank at both ends, it holds counts."""

    source: int
    target: int
    for_experts: bool = False
    """Whether it serves only the steps in which the CPU computes experts."""


class PlacesSpec(FrozenModel):
    """The table of where each expert of a stack lies."""

    experts: int
    held: tuple[int, int]
    """The experts that the stack has. An expert cache changes the table as it goes."""
    choices: str | None = None
    """In a shard with an expert cache, the buffer in which the card keeps the routing's choices."""


class Block(FrozenModel):
    """The unit that is placed on a device. Stages share out the layers, the first stage also takes the embedding,
    and the last the head. Only a head runs on the sampled rows."""

    kind: BlockKind = "layer"
    calls: tuple[KernelCall, ...]
    outputs: tuple[BoundaryValue, ...]


def argument_names(blocks: Iterable[Block], kind: str) -> list[str]:
    """The distinct weights, buffers or caches that some blocks use, in order of first use."""
    arguments = (argument for block in blocks for call in block.calls for argument in call.arguments)
    prefix = kind + ":"
    return list(dict.fromkeys(name.removeprefix(prefix) for name in arguments if name.startswith(prefix)))


class ModelInfo(FrozenModel):
    """What is known of the model that a program was compiled from."""

    name: str
    architecture: str
    vocabulary: int = 0
    """The width of the logits, or 0 for a program that does not sample."""
    max_context: int
    stop_tokens: tuple[int, ...]
    special_tokens: dict[str, str]
    """Variables for the chat template, such as `bos_token`."""
    sampling: dict[str, float] = {}
    """What the model's makers advise, by the names of a request's fields."""
    adapters: tuple[str, ...] = ()
    """The names of the LoRA adapters. In a step, the first has the number 1."""
    block_size: int = 0
    """For a draft that predicts a block in one step: the most rows of one, which are a known token and then masks."""
    mask_token: int = 0


class Program(FrozenModel):
    """An entry point of an artifact: a list of blocks, each of which takes the outputs of the one before."""

    task: Task
    model: ModelInfo
    inputs: dict[str, BoundaryValue] = {}
    """What the caller writes before a step, beside the step table."""
    blocks: tuple[Block, ...]
    outputs: dict[str, BoundaryValue]
    weights: dict[str, WeightSpec]
    buffers: dict[str, BufferSpec]
    caches: dict[str, CacheSpec]
    mailboxes: dict[str, MailboxSpec] = {}
    places: dict[str, PlacesSpec] = {}
    stages: tuple[StagePlan, ...]
    """One for each device. Those of a tensor-parallel stage follow each other."""
    borrowed: tuple[str, ...] = ()
    """The arguments that a built-in draft shares with the model's last stage, beside which it runs."""
    pool_share: float = 1
    """The memory of the window pages and states, over that of the pages."""

    @field_validator("outputs")
    @classmethod
    def _tokens_first(cls, outputs: dict[str, BoundaryValue]) -> dict[str, BoundaryValue]:
        """Stages take a sampler's outputs by position, whatever the order of the manifest's keys."""
        return dict(sorted(outputs.items(), key=lambda item: item[0] != "tokens"))

    @property
    def layers(self) -> tuple[Block, ...]:
        return tuple(block for block in self.blocks if block.kind == "layer")

    @property
    def head(self) -> Block | None:
        return self.blocks[-1] if self.blocks[-1].kind == "head" else None

    def block_range(self, first: int, end: int) -> range:
        """The indices of the blocks that a stage with these layers runs."""
        layers = [index for index, block in enumerate(self.blocks) if block.kind == "layer"]
        return range(layers[first] if first else 0, layers[end] if end < len(layers) else len(self.blocks))

    def stage_blocks(self, first: int, end: int) -> tuple[Block, ...]:
        return tuple(self.blocks[index] for index in self.block_range(first, end))

    def stage_inputs(self, first: int) -> tuple[BoundaryValue, ...]:
        """What is written to a stage that starts at this layer, before each step."""
        return self.layers[first - 1].outputs if first else tuple(self.inputs.values())

    def weight_bytes(self, first: int, end: int) -> int:
        return sum(
            self.weights[name].bytes for name in argument_names(self.stage_blocks(first, end), "weight")
        )

    def cache_groups(self, first: int, end: int) -> dict[tuple[CacheKind, int], list[str]]:
        """Caches with pages of one size share an allocation, so that one strided copy moves a page of each."""
        groups: dict[tuple[CacheKind, int], list[str]] = {}
        for name in argument_names(self.stage_blocks(first, end), "cache"):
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


def find_draft(programs: Mapping[str, Program]) -> str | None:
    """The name of the program whose task is to draft."""
    return next((name for name, program in programs.items() if program.task == "draft"), None)
