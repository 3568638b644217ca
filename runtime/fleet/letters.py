"""What passes between the dispatcher and its workers. All of it can be pickled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from infc.artifact.manifest import CacheKind
from infc.runtime.chat.prompts import Prompt
from infc.runtime.fleet.placement import Seat
from infc.runtime.generation import Answered, Item
from infc.runtime.options import Options
from infc.runtime.requests import Request, Usage
from infc.runtime.speculation.ngrams import NgramIndex
from infc.runtime.statistics import Statistics


@dataclass(frozen=True)
class Charter:
    """What a worker is started with."""

    options: Options
    seats: tuple[Seat, ...]
    corpus: NgramIndex | None
    prefill: str | None
    """The checksum of the artifact whose pages it is to take."""
    step_timeout: float


class Capacity(NamedTuple):
    max_context: int
    cached_pages: int
    """On its devices and in RAM."""
    uses_cards: bool
    processes: tuple[tuple[str, int], ...] = ()


class Reading(NamedTuple):
    """A prompt that a prefill worker has read."""

    keys: list[bytes]
    cached_tokens: int


class Reader(NamedTuple):
    worker: "AnyWorker"
    max_context: int
    least_tokens: int
    """Fewer are not worth the journey."""


@dataclass(frozen=True)
class Ticket:
    number: int
    request: Request
    """With a seed and a length, so that every worker gives it the same answer."""
    prompt: Prompt
    answered: Sequence[Answered]
    """By choice, for a request that another worker had begun."""
    age: float
    is_counted: bool
    """Whether its first token is in the statistics already, or must stay out of them."""
    reader: Reader | None


Letter = Ticket | int
"""A ticket's number cancels it."""


class Parcel(NamedTuple):
    number: int
    items: list[Item]
    usages: list[Usage]
    """So far, by choice."""
    steps_age: float
    """The seconds since its first step."""


class AnyWorker(Protocol):
    """Any thread may call it. A worker that has stopped, or cannot be reached, raises an InfcError."""

    def capacity(self) -> Capacity: ...

    def post(self, letters: Sequence[Letter]) -> None: ...

    def collect(self) -> list[Parcel]:
        """For one thread only. It waits for news, but not for more than a second."""

    def statistics(self) -> Statistics: ...

    def read(self, number: int, request: Request, prompt: Prompt) -> Reading | None:
        """None if the ticket with that number is cancelled."""

    def export(self, kind: CacheKind, keys: Sequence[bytes]) -> np.ndarray:
        """The files of those pages, up to the first that it no longer has."""

    def close(self) -> None:
        """It never raises, and never waits for a step that is stuck."""
