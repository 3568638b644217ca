"""Where a stage's experts lie in RAM and in the card's slots, and the tables that tell each device's kernels so."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from infc.artifact.schema.program import KernelCall, Program, argument_names
from infc.formats.weights import PLACE_BYTES, round_up


@dataclass(frozen=True)
class ExpertStack:
    name: str
    expert_bytes: int
    offset: int
    """Of an expert's matrix within its slot."""


@dataclass(frozen=True)
class ExpertLayer:
    """The experts that one routing chooses among."""

    experts: int
    stacks: tuple[ExpertStack, ...]
    choices: str
    """The card's buffer for them."""
    choices_per_token: int


class ExpertLayout:
    """Expert `e` of the stage's layer `l` has the number `l * width + e`."""

    def __init__(self, card: Program, host: Program, layers: tuple[int, int]) -> None:
        by_routing: dict[str, list[str]] = {}
        for name in argument_names(card.stage_blocks(*layers), "places"):
            by_routing.setdefault(str(card.places[name].choices), []).append(name)
        self.layers = []
        for choices, names in by_routing.items():
            experts = card.places[names[0]].experts
            sizes = [host.weights[name].bytes // experts for name in names]
            stacks = tuple(map(ExpertStack, names, sizes, accumulate(sizes, initial=0)))
            self.layers.append(ExpertLayer(experts, stacks, choices, card.buffers[choices].row_bytes // 4))
        self.most_experts = max((layer.experts for layer in self.layers), default=1)
        # Kernels take pointers that 16 divides.
        self.width = round_up(self.most_experts, 4)
        self.exists = np.arange(self.width) < np.array([layer.experts for layer in self.layers], int)[:, None]
        self.slot_bytes = max(
            (sum(each.expert_bytes for each in layer.stacks) for layer in self.layers), default=1
        )
        self.stacks = [(index, stack) for index, layer in enumerate(self.layers) for stack in layer.stacks]
        """Each stack, with its layer's index."""
        units = np.array([stack.expert_bytes // PLACE_BYTES for _, stack in self.stacks], np.int32)
        self._in_ram = units[:, None] * np.arange(self.width, dtype=np.int32)
        self._layer_of_stack = np.array([index for index, _ in self.stacks], int)

    def places(self, slots: np.ndarray) -> np.ndarray:
        return slots * np.int32(self.slot_bytes // PLACE_BYTES)

    def card_table(self, slot_of: np.ndarray) -> np.ndarray:
        """A row for each layer, which all its stacks share."""
        return np.where(slot_of < 0, np.int32(-1), self.places(slot_of)).reshape(-1, self.width)

    def host_table(self, slot_of: np.ndarray) -> np.ndarray:
        """A row for each stack, with the experts that the card lacks."""
        return np.where(slot_of.reshape(-1, self.width)[self._layer_of_stack] < 0, self._in_ram, np.int32(-1))

    def cut_before_experts(self, calls: Sequence[KernelCall]) -> list[Sequence[KernelCall]]:
        """The calls before the first layer's experts, and then those from each layer's experts to the next one's."""
        firsts: dict[str, int] = {}
        for index, call in enumerate(calls):
            for argument in call.arguments:
                firsts.setdefault(argument, index)
        cuts = [min(firsts["places:" + stack.name] for stack in layer.stacks) for layer in self.layers]
        return [calls[start:end] for start, end in zip([0, *cuts], [*cuts, len(calls)], strict=True)]
