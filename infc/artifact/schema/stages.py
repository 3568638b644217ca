"""Which device runs each run of layers, and how that was chosen."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, Literal, TypeVar

from pydantic import Field

from infc.files.records import FrozenModel

OptimizationGoal = Literal["speed", "context"]
_Ranked = TypeVar("_Ranked")


class StagePlan(FrozenModel):
    """One device's part in a stage."""

    target: str
    """A key of the manifest's `kernels`."""
    memory: int | None
    """The size after the target's colon, if there was one."""
    layers: tuple[int, int]
    kv_tokens: int | None
    """An estimate of the tokens that fit beside the weights; None where the memory is unknown."""
    experts_in_ram: tuple[int, ...] = ()
    """The layers whose experts the card does not all hold."""
    rank: int = 0
    """Its number within a tensor-parallel stage."""
    shard: str | None = None
    """The key in the manifest's `shards` of what it runs, if that is not the program itself."""
    host_shard: str | None = None
    """The same for the CPU beside it, which computes the experts that it lacks."""
    expert_cache: int = 0
    """The bytes of its memory that hold experts, if it has a `host_shard`."""

    def for_whole(self, layers: int) -> "StagePlan":
        """The plan of another program, which runs whole on this device."""
        return StagePlan(target=self.target, memory=self.memory, layers=(0, layers), kv_tokens=self.kv_tokens)


def by_stage(
    devices: Iterable[_Ranked], rank: Callable[[_Ranked], int] = attrgetter("rank")
) -> list[list[_Ranked]]:
    """Groups a list of devices into stages."""
    stages: list[list[_Ranked]] = []
    for device in devices:
        if not (stages and rank(device)):
            stages.append([])
        stages[-1].append(device)
    return stages


class HostMachine(FrozenModel):
    """What the planner takes the machine around the cards to be. The defaults are those of a recent desktop."""

    cores: int = Field(default=8, ge=1)
    ram_gb_per_second: float = Field(default=60, gt=0)
    bus_gb_per_second: float = Field(default=25, gt=0)
    """Between the RAM and a card, in one direction."""
    origins: dict[str, Literal["stated", "measured"]] = {}
    """By field. The others are assumed."""


class PlannerSettings(FrozenModel):
    """How the stages were chosen, for choosing again at load."""

    goal: OptimizationGoal = "speed"
    by_hand: bool = False
    tokens: int
    """What the split had to hold, if it could."""
    cards: tuple[dict[str, Any] | None, ...]
    """For each device, the contents of its target's file."""
    hosts_experts: bool = False
    """Whether a CPU among the targets takes the experts that do not fit, in place of layers."""
    host_memory: int | None = None
    """The size after that CPU's colon."""
    machine: HostMachine = HostMachine()
    reason: str = ""
    """Why `--target auto` joined the cards into one stage, or did not."""
