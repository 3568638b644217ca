"""The interface between the replica client and a worker, and the messages that cross it. All can be pickled."""

from collections.abc import Collection, Sequence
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
from infc.targets.traits import DeviceTraits


@dataclass(frozen=True)
class WorkerConfig:
    engine: EngineConfig
    corpus: NgramIndex | None = None
    prefill_identity: str | None = None
    """Identifies the prefill artifact whose pages the worker is to take."""
    assignments: tuple[DeviceAssignment, ...] = ()


class WorkerInfo(NamedTuple):
    max_context: int
    cached_pages: int
    """How many pages its devices and its RAM tier can hold."""
    device_traits: Collection[DeviceTraits]
    processes: tuple[tuple[str, int], ...] = ()


class PrefillResult(NamedTuple):
    """The keys under which a prefill worker has a prompt's pages, and how much of it was cached there already."""

    keys: list[bytes]
    cached_tokens: int


class PrefillClient(NamedTuple):
    """A prefill worker that a replica may use for a request."""

    worker: "WorkerHandle"
    max_context: int
    min_tokens: int
    """Fewer uncached tokens are not worth the transfer."""


@dataclass(frozen=True)
class WorkerRequest:
    id: int
    request: Request
    """It has a seed and a length, so that every worker gives it the same answer."""
    prompt: TokenizedPrompt
    progress: Sequence[ResumeState]
    """By choice, for a request that another worker had begun."""
    age: float
    is_counted: bool
    """Whether its first token is in the statistics already, or must stay out of them."""
    prefill: PrefillClient | None


WorkerMessage = WorkerRequest | int
"""A request to start, or the id of one to abort."""


class WorkerOutput(NamedTuple):
    id: int
    outputs: Sequence[DeltaOrError]
    usages: list[Usage]
    """The counts so far, by choice."""
    seconds_running: float
    """The time since the request's first step."""


class WorkerHandle(Protocol):
    """A worker here or on another machine, for any thread. One that has stopped or is lost raises an InfcError."""

    def info(self) -> WorkerInfo: ...

    def send(self, messages: Sequence[WorkerMessage]) -> None: ...

    def receive(self) -> list[WorkerOutput]:
        """Wait for outputs, but not for more than a second. Only one thread may call it."""

    def statistics(self) -> Statistics: ...

    def prefill(self, id: int, request: Request, prompt: TokenizedPrompt) -> PrefillResult | None:
        """Compute a prompt's pages. Returns None if the request with that id is aborted."""

    def export(self, kind: CacheKind, keys: Sequence[bytes]) -> np.ndarray:
        """Return those pages packed for transfer, up to the first that it no longer has."""

    def close(self) -> None:
        """It never raises, and never waits for a step that is stuck."""
