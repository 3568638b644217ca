"""The sizes of an expert cache, and estimates of what the experts that it lacks cost."""

import math
from bisect import bisect_left
from dataclasses import dataclass

from infc.artifact.schema.program import Block, Program, WeightSpec, argument_names
from infc.artifact.schema.stages import HostMachine
from infc.targets.traits import CPU_TRAITS, cpu_throughput

_MISS_EXPONENT = 2
"""A cache that lacks a share of the experts is taken to miss that share to this power. docs/big-models.md has why."""


def layers_with_experts(program: Program) -> tuple[int, ...]:
    """The layers that have weights which may stay in RAM."""
    return tuple(index for index, layer in enumerate(program.layers) if _movable(program, layer))


def _movable(program: Program, layer: Block) -> list[WeightSpec]:
    weights = (program.weights[name] for name in argument_names((layer,), "weight"))
    return [weight for weight in weights if weight.may_stay_in_ram]


@dataclass(frozen=True)
class ExpertSizes:
    """The experts of some layers. A slot of the cache has room for the largest, with all its matrices."""

    bytes: int = 0
    parameters: int = 0
    share: float = 0
    """The fraction of them that one token chooses."""
    layer_bytes: int = 0
    """The largest layer's. A cache that holds all of them takes this for each layer."""
    layers: int = 0

    @classmethod
    def of(cls, program: Program, layers: tuple[int, int]) -> "ExpertSizes":
        by_layer = [
            stacks
            for layer in program.layers[slice(*layers)]
            if (stacks := [weight for weight in _movable(program, layer) if weight.is_routed])
        ]
        if not (stacks := [stack for own in by_layer for stack in own]):
            return cls()
        size, largest = (
            sum(each.bytes for each in stacks),
            max(sum(each.bytes for each in own) for own in by_layer),
        )
        share = sum(each.bytes * each.share for each in stacks) / size
        return cls(size, sum(math.prod(each.shape) for each in stacks), share, largest, len(by_layer))

    @property
    def whole_cache(self) -> int:
        return self.layer_bytes * self.layers

    def lacking(self, cache: int) -> float:
        """The fraction of them that a cache of this size has no room for."""
        return max(0.0, 1 - cache / self.whole_cache) if self.layers else 0.0

    def miss_rate(self, cache: int) -> float:
        return self.lacking(cache) ** _MISS_EXPONENT

    def cpu_seconds(self, rows: int, cache: int, machine: HostMachine) -> float:
        """What the CPU takes for a step's misses. A large step reaches all that the cache lacks."""
        rates, chosen = cpu_throughput(machine), rows * self.share * self.miss_rate(cache)
        lacking = self.lacking(cache)
        read = lacking and lacking * (1 - (1 - self.share * self.miss_rate(cache) / lacking) ** rows)
        return max(
            read * self.bytes / rates.bytes_per_second,
            2 * chosen * self.parameters / rates.operations_per_second,
        )

    def miss_seconds(self, cache: int, machine: HostMachine) -> float:
        """What the CPU takes to read all that the cache lacks."""
        return self.lacking(cache) * self.bytes / cpu_throughput(machine).bytes_per_second

    def streaming_seconds(self, cache: int, machine: HostMachine) -> float:
        """The time in which all that the cache lacks crosses the bus. It is gathered in RAM on the way."""
        return (
            self.lacking(cache)
            * self.bytes
            / 1e9
            / min(machine.bus_gb_per_second, machine.ram_gb_per_second / 3)
        )

    def break_even(self, cache: int, machine: HostMachine) -> int:
        """The fewest rows for which streaming is quicker than the CPU, or that are too many for the CPU."""
        rows, streaming = range(1, CPU_TRAITS.max_step_tokens + 1), self.streaming_seconds(cache, machine)
        return 1 + bisect_left(rows, streaming, key=lambda count: self.cpu_seconds(count, cache, machine))
