"""What passes between the dispatcher and its workers. All of it can be pickled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from infc.artifact.schema.caches import CacheKind
from infc.runtime.chat.prompt import TokenizedPrompt
from infc.runtime.config import EngineConfig
from infc.runtime.core.statistics import Statistics
from infc.runtime.fleet.placement import DeviceAssignment
from infc.runtime.generation.request_state import DeltaOrError, ResumeState
from infc.runtime.requests.outputs import Usage
from infc.runtime.requests.request import Request
from infc.runtime.speculation.ngram_index import NgramIndex


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker is started with."""

    options: EngineConfig
    assignments: tuple[DeviceAssignment, ...]
    corpus: NgramIndex | None
    prefill: str | None
    """The checksum of the artifact whose pages it is to take."""
    step_timeout: float


class WorkerInfo(NamedTuple):
    max_context: int
    cached_pages: int
    """On its devices and in RAM."""
    uses_cards: bool
    processes: tuple[tuple[str, int], ...] = ()


class PrefillResult(NamedTuple):
    """A prompt that a prefill worker has read."""

    keys: list[bytes]
    cached_tokens: int


class PrefillClient(NamedTuple):
    worker: "WorkerHandle"
    max_context: int
    least_tokens: int
    """Fewer are not worth the journey."""


@dataclass(frozen=True)
class WorkerRequest:
    number: int
    request: Request
    """With a seed and a length, so that every worker gives it the same answer."""
    prompt: TokenizedPrompt
    answered: Sequence[ResumeState]
    """By choice, for a request that another worker had begun."""
    age: float
    is_counted: bool
    """Whether its first token is in the statistics already, or must stay out of them."""
    reader: PrefillClient | None


WorkerMessage = WorkerRequest | int
"""A ticket's number cancels it."""


class WorkerOutput(NamedTuple):
    number: int
    items: list[DeltaOrError]
    usages: list[Usage]
    """So far, by choice."""
    steps_age: float
    """The seconds since its first step."""


class WorkerHandle(Protocol):
    """Any thread may call it. A worker that has stopped, or cannot be reached, raises an InfcError."""

    def capacity(self) -> WorkerInfo: ...

    def post(self, letters: Sequence[WorkerMessage]) -> None: ...

    def collect(self) -> list[WorkerOutput]:
        """For one thread only. It waits for news, but not for more than a second."""

    def statistics(self) -> Statistics: ...

    def read(self, number: int, request: Request, prompt: TokenizedPrompt) -> PrefillResult | None:
        """None if the ticket with that number is cancelled."""

    def export(self, kind: CacheKind, keys: Sequence[bytes]) -> np.ndarray:
        """The files of those pages, up to the first that it no longer has."""

    def close(self) -> None:
        """It never raises, and never waits for a step that is stuck."""
