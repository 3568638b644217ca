"""Descriptions of the kernels with which the devices of one stage send each other rows."""

from dataclasses import dataclass

from infc.formats.messages import MessageLayout
from infc.templates.kernels import Kernel


@dataclass(frozen=True)
class MessagePart:
    """A run of words in each group of a row: one of a device's own values, or a message in a mailbox."""

    pointer: str
    start: int
    layout: MessageLayout
    is_mailbox: bool = False


@dataclass(frozen=True)
class HeldExperts:
    """The pointers that tell whether a device holds the expert of each of a token's choices."""

    choices: str
    places: str


@dataclass(frozen=True)
class Exchange(Kernel):
    """A kernel that works through the cells of a message. Its last pointer is its result."""

    layout: MessageLayout
    """That of the longest message."""
    parts: tuple[MessagePart, ...]
    counts: str
    held: HeldExperts | None

    @property
    def output(self) -> str:
        return self.pointers[-1].name


@dataclass(frozen=True)
class Send(Exchange):
    """Writes its parts, joined, to each mailbox."""

    mailboxes: tuple[str, ...]


@dataclass(frozen=True)
class Receive(Exchange):
    """Waits for the parts that are in mailboxes, and stores the mean of all parts, or each at its `start`."""

    control: str
    is_mean: bool
    width: int
    """The words in each group of the result."""

    @property
    def tiles(self) -> int:
        """The tiles of a group that cover every part, since its own may be longer than any message."""
        return -(-max(part.layout.width for part in self.parts) // self.tile)

    @property
    def tile(self) -> int:
        return self.layout.tile
