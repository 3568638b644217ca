"""What the driver and the planner know about a card of any back end."""

from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, StringConstraints

from infc.targets.traits import Throughput


class Accelerator(BaseModel):
    """One model of card. Each back end's subclass adds the figures that its kernels depend on."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    backend: ClassVar[str]

    name: Annotated[str, StringConstraints(pattern=r"^[a-z0-9]{1,64}$")]
    title: str

    @property
    def kind(self) -> str:
        """Cards of one kind differ in nothing but memory, and so share their kernels."""
        return self.model_dump_json(exclude={"memory_gb"})

    @property
    @abstractmethod
    def memory(self) -> int: ...

    @property
    @abstractmethod
    def throughput(self) -> Throughput: ...

    @abstractmethod
    def is_like(self, capability: int | None, units: int, bandwidth_gb_per_second: float) -> bool:
        """Whether a tuning record of a device with these figures holds for this card."""
