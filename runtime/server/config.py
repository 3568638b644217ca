"""The options of a server, apart from those of its engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from infc.runtime.server.accounts import Keyring


@dataclass(frozen=True)
class ServerConfig:
    keyring: Keyring = field(default_factory=Keyring)
    alias: str | None = None
    cors_origins: Sequence[str] = ()
    reasoning_budget: int | None = None
    """The budget of requests that give none."""
    drain_seconds: float = 30
    step_timeout: float = 120
    host: str = "localhost"
    """The name or address that it was told to listen on."""
    allowed_hosts: Sequence[str] = ()
    ping_seconds: float = 10
    idle_seconds: float = 100
    """The time to send a request's headers. It outlasts the 90 seconds for which Go's clients keep a connection."""
    upload_seconds: float = 120
    unread_seconds: float = 120
    """A client that takes no data for this long has left."""
    max_connections: int | None = None
    request_memory: int | None = None
    """The bytes that open requests' bodies and answers may take. This and `max_connections` default to what fits."""
