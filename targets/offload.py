"""Chooses the layers whose experts stay in RAM, when compiling and again at load."""

from collections.abc import Sequence

from infc.artifact.schema.program import Program, argument_names
from infc.targets.memory import MemoryModel


def layers_with_experts(program: Program) -> tuple[int, ...]:
    return tuple(index for index, layer in enumerate(program.layers) if layer.experts)


def experts_in_ram(
    program: Program, memory: MemoryModel, layers: tuple[int, int], budget: float, tokens: int
) -> tuple[int, ...]:
    """The fewest layers, from the first on, whose experts must leave a card to hold these tokens, or else all."""
    movable = [index for index in layers_with_experts(program) if index in range(*layers)]
    counts = range(len(movable))
    fitting = (
        count for count in counts if memory.of(*layers, tuple(movable[:count])).total(tokens) <= budget
    )
    return tuple(movable[: next(fitting, len(movable))])


def ram_bytes(program: Program, layers: Sequence[int]) -> int:
    """The weights of these layers' experts."""
    blocks = tuple(program.layers[index].split_experts()[1] for index in layers)
    return sum(program.weights[name].bytes for name in argument_names(blocks, "weight"))
