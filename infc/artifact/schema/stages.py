"""Which device runs each run of layers, and how that was chosen."""

from typing import Any, Literal

from infc.files.records import FrozenModel

OptimizationGoal = Literal["speed", "context"]


class StagePlan(FrozenModel):
    target: str
    """A key of the manifest's `kernels`."""
    memory: int | None
    """The size after the target's colon, if there was one."""
    layers: tuple[int, int]
    kv_tokens: int | None
    """An estimate of the tokens that fit beside the weights; None where the memory is unknown."""
    experts_in_ram: tuple[int, ...] = ()
    """The layers whose experts the CPU computes."""


class PlannerSettings(FrozenModel):
    """How the stages were chosen, for choosing again at load."""

    goal: OptimizationGoal = "speed"
    by_hand: bool = False
    tokens: int
    """What the split had to hold, if it could."""
    cards: tuple[dict[str, Any] | None, ...]
    """For each stage, the contents of its target's file."""
    hosts_experts: bool = False
    """Whether a CPU among the targets takes the experts that do not fit, in place of layers."""
    host_memory: int | None = None
    """The size after that CPU's colon."""
