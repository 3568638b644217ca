"""Divides a resource of the server among its keys. One key may use all that is free, and each is sure of a share."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from infc.errors import QueueFull, RequestError
from infc.runtime.server.accounts.keys import Account, Keyring


@dataclass(frozen=True)
class Quota:
    """A limited resource. A key within its share is served even when it is full, so twice `size` can be in use."""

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
