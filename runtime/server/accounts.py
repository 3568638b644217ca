"""API keys. Each is a tenant, with its own usage, caps and share of the server."""

import asyncio
import hashlib
import hmac
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt

from infc.errors import InfcError, QueueFull, RequestError
from infc.runtime.core.statistics import Histogram
from infc.runtime.generation.request_state import RequestState
from infc.runtime.requests.outputs import Usage
from infc.runtime.requests.request import Request


@dataclass
class KeyUsage:
    """One key's totals, under the names that the engine's `Statistics` has for the whole server."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_prompt_tokens: int = 0
    answered_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    first_token: Histogram = field(default_factory=Histogram)
    token_gaps: Histogram = field(default_factory=Histogram)
    responses: Counter[tuple[str, ...]] = field(default_factory=Counter)
    open: dict[RequestState, "_Counted"] = field(default_factory=dict)

    @property
    def running(self) -> int:
        return sum(state.num_unfinished for state in self.open if state.first_step_time)

    @property
    def waiting(self) -> int:
        return sum(state.num_unfinished for state in self.open if not state.first_step_time)

    def track(self, states: Sequence[RequestState]) -> None:
        self.open.update({state: _Counted() for state in states})

    def settle(self, states: Sequence[RequestState]) -> None:
        for state in states:
            self._count(state, self.open.pop(state))

    def update(self) -> None:
        for state, counted in self.open.items():
            self._count(state, counted)

    def _count(self, state: RequestState, counted: "_Counted") -> None:
        """Adds what the request has done since it was last counted."""
        usage, before, choices = state.usage(), counted.usage, state.request.n
        prefilled = usage.prompt_tokens if state.first_token_time else state.choices[0].max_computed
        computed = max(counted.computed, min(prefilled, usage.prompt_tokens) - usage.cached_tokens)
        self.computed_prompt_tokens += computed - counted.computed
        counted.computed = computed
        if not state.first_token_time:
            return
        if not counted.time:
            counted.time = state.first_token_time
            self.first_token.add(state.first_token_time - state.arrival_time)
            self.prompt_tokens += usage.prompt_tokens
            self.cached_tokens += usage.cached_tokens
        last = max(counted.time, *(each.last_token_time for each in state.choices))
        # A choice's first token follows no other.
        gaps = usage.completion_tokens - max(before.completion_tokens, choices)
        if gaps > 0 and last > counted.time:
            self.token_gaps.add((last - counted.time) * choices / gaps, gaps)
        self.answered_tokens += usage.completion_tokens - before.completion_tokens
        self.drafted_tokens += usage.drafted_tokens - before.drafted_tokens
        self.accepted_tokens += usage.accepted_tokens - before.accepted_tokens
        counted.time, counted.usage = last, usage


class _Counted:
    """How much of one open request is in the totals."""

    usage, computed, time = Usage(0, 0, 0, 0, 0), 0, 0.0


def _check_secret(secret: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", secret) or set(secret) & set("\"',"):
        raise ValueError("a key is 1 to 1,024 ASCII characters, with no spaces, quotes or commas")
    return secret


Name = Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$")]


class ApiKey(BaseModel):
    """A key as a key file describes it."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    key: Annotated[str, AfterValidator(_check_secret)] = Field(repr=False)
    name: Name | None = None
    group: Name | None = None
    max_requests: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    priority: int = 0
    """The priority of its requests, unless they ask for a less urgent one."""
    operator: bool = False
    """Whether it may read the whole server's metrics."""

    @property
    def digest(self) -> bytes:
        return _digest(self.key)

    @property
    def tenant(self) -> str:
        """The tenant of its requests. A name outlasts a change of the secret, and so does what is cached under it."""
        return f"name:{self.name}" if self.name else f"key:{self.digest.hex()}"


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).digest()


@dataclass(eq=False)
class Account:
    """What one key is using. It belongs to the event loop."""

    key: ApiKey
    usage: KeyUsage = field(default_factory=KeyUsage)
    workers: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    """Its share of the threads that tokenise."""
    _owed: float = 0.0
    _charged_at: float = field(default_factory=time.monotonic)

    @property
    def label(self) -> str:
        return self.key.name or self.key.digest.hex()[:8]

    def overrides(self, request: Request) -> dict[str, Any]:
        """The fields of a valid request that the key decides."""
        key, limits = self.key, (request.max_tokens, self.key.max_tokens)
        return {
            "tenant": key.tenant,
            "cache_group": key.group,
            "priority": max(key.priority, request.priority) if request.priority else key.priority,
            "max_tokens": min((limit for limit in limits if limit is not None), default=None),
        }

    @property
    def num_open(self) -> int:
        """How many choices it has open."""
        return sum(state.request.n for state in self.usage.open)

    @contextmanager
    def admit(self, states: Sequence[RequestState]) -> Iterator[None]:
        """Admits requests within the caps. They count as the most that they can use, until they end and are charged."""
        self._check_caps(sum(state.request.n for state in states))
        self.usage.track(states)
        try:
            yield
        finally:
            self.usage.settle(states)
            if self.key.tokens_per_minute:
                started = (state for state in states if state.first_step_time)
                used = sum(_uncached(state) + state.usage().completion_tokens for state in started)
                self._owed, self._charged_at = self._debt() + used, time.monotonic()

    def _check_caps(self, choices: int) -> None:
        if limit := self.key.max_requests:
            if choices > limit:
                raise RequestError(
                    f"The request has {choices:d} choices, and this key may have {limit:d} open. Split it."
                )
            if self.num_open + choices > limit:
                raise QueueFull(
                    f"This key has {self.num_open:d} requests open, and may have {limit:d}. Try again soon."
                )
        if not (rate := self.key.tokens_per_minute):
            return
        if (excess := self._debt() - rate) > 0:
            seconds = math.ceil(60 * excess / rate)
            raise QueueFull(
                f"This key has used its {rate:,} tokens a minute. Try again in {seconds:d} s.", seconds
            )
        if excess + sum(map(_max_tokens, self.usage.open)) >= 0:
            raise QueueFull(
                f"This key's open requests may use the rest of its {rate:,} tokens a minute. "
                "Try again when one has ended, or send a lower max_tokens with each."
            )

    def _debt(self) -> float:
        minutes = (time.monotonic() - self._charged_at) / 60
        return max(0.0, self._owed - minutes * (self.key.tokens_per_minute or 0))


def _uncached(state: RequestState) -> int:
    return len(state.prompt.tokens) - min(each.num_cached for each in state.choices)


def _max_tokens(state: RequestState) -> int:
    return _uncached(state) + state.request.n * (state.choices[0].max_length - len(state.prompt.tokens))


class Keyring:
    """The accounts of the current keys, which `read` gives anew at each reload."""

    def __init__(self, read: Callable[[], Sequence[ApiKey]] = tuple) -> None:
        self.read = read
        self._accounts: dict[bytes, Account] = {}
        self._tenants: set[str] = set()
        """Every tenant that there has ever been."""
        self.is_stale = False
        """Set by a signal's handler. The server then reloads before it lets another request in."""
        self.reload()

    def __len__(self) -> int:
        return len(self._accounts)

    @property
    def is_required(self) -> bool:
        """Whether requests need a key. Once there has been one, taking all of them away lets nobody in."""
        return bool(self._tenants)

    def share_of(self, size: int) -> int:
        return size // max(1, len(self))

    def may_see_all(self, account: Account) -> bool:
        return account.key.operator or len(self._tenants) == 1

    def reload(self) -> None:
        """Reads the keys again. If that raises, they stay as they were."""
        self.is_stale = False
        keys: dict[bytes, ApiKey] = {}
        for key in self.read():
            other = keys.setdefault(key.digest, key)
            if key.name and other.name and other.name != key.name:
                raise InfcError(
                    f"The keys {other.name} and {key.name} have the same secret. Give each its own."
                )
            keys[key.digest] = key if key.name else other
        earlier = {account.key.tenant: account for account in self._accounts.values()}
        self._accounts = {digest: earlier.get(key.tenant) or Account(key) for digest, key in keys.items()}
        for digest, key in keys.items():
            self._accounts[digest].key = key
        self._tenants.update(key.tenant for key in keys.values())

    def find(self, secret: str) -> Account | None:
        """The account with this secret. The search takes the same time whichever key matches, and however nearly."""
        offered = _digest(secret)
        found = [own for digest, own in self._accounts.items() if hmac.compare_digest(digest, offered)]
        return found[0] if found else None


@dataclass(frozen=True)
class Quota:
    """A resource that keys share. One may use all that is free, and each is sure of its share.

    A key within its share is served even when the quota is full, so twice `size` can be in use.
    """

    description: str
    size: int
    keyring: Keyring
    min_share: int = 1
    used: Counter[Account | None] = field(default_factory=Counter)


@dataclass
class Reservation:
    """What one request holds of a quota, until its `with` block ends."""

    quota: Quota
    account: Account | None
    amount: int = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.quota.used[self.account] -= self.amount
        if not self.quota.used[self.account]:
            del self.quota.used[self.account]

    def add(self, amount: int) -> None:
        quota = self.quota
        if self.amount + amount > quota.size:
            raise RequestError(
                f"The request and its answer need over {quota.size >> 20:d} MB of the server's memory. "
                "Stream the answer, or ask for fewer choices or logprobs."
            )
        share = max(quota.min_share, quota.keyring.share_of(quota.size))
        if quota.used[self.account] + amount > share and quota.used.total() + amount > quota.size:
            raise QueueFull(f"The server is at its limit of {quota.description}. Try again soon.")
        quota.used[self.account] += amount
        self.amount += amount
