"""How a server differs from the default one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from infc.runtime.server.accounts.keys import Keyring


@dataclass(frozen=True)
class ServerConfig:
    keyring: Keyring = field(default_factory=Keyring)
    alias: str | None = None
    cors_origins: Sequence[str] = ()
    reasoning_budget: int | None = None
    """For requests that give none."""
    drain_seconds: float = 30
    step_timeout: float = 120
    host: str = "localhost"
    """The name or address that it was told to listen on."""
    allowed_hosts: Sequence[str] = ()
    ping_seconds: float = 10
    idle_seconds: float = 100
    """For a connection to send a request's headers. It outlasts the 90 seconds for which Go's clients keep one."""
    upload_seconds: float = 120
    unread_seconds: float = 120
    """A client that takes no data for this long has left."""
    max_connections: int | None = None
    request_memory: int | None = None
    """The bytes of open requests' bodies and answers. These two follow the machine by default."""
