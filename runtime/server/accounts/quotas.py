"""Divides what a server has among its keys. One key may use all that is free, and each is sure of an equal share."""

from collections import Counter
from typing import Self

from infc.errors import QueueFull, RequestError
from infc.runtime.server.accounts.keys import Account, Keyring


class Quota:
    """A key that is within its share is served even when the pool is full, so up to twice `size` can be in use."""

    def __init__(self, what: str, size: int, keyring: Keyring, least_share: int = 1) -> None:
        self._what, self.size, self._keyring, self._least_share = what, size, keyring, least_share
        self._held: Counter[Account | None] = Counter()
        self._total = 0

    def take(self, account: Account | None, amount: int) -> None:
        share = max(self._least_share, self._keyring.share_of(self.size))
        if self._total + amount > self.size and self._held[account] + amount > share:
            raise QueueFull(f"The server is at its limit of {self._what}. Try again soon.")
        self._held[account] += amount
        self._total += amount

    def give_back(self, account: Account | None, amount: int) -> None:
        self._held[account] -= amount
        self._total -= amount
        if not self._held[account]:
            del self._held[account]


class Reservation:
    """What one request holds of a pool, until its `with` block ends."""

    def __init__(self, pool: Quota, account: Account | None) -> None:
        self._pool, self._account, self.amount = pool, account, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.give_back(self._account, self.amount)

    def add(self, amount: int) -> None:
        if self.amount + amount > self._pool.size:
            raise RequestError(
                f"The request and its answer need over {self._pool.size >> 20} MB of the server's memory. "
                "Stream the answer, or ask for fewer choices or logprobs."
            )
        self._pool.take(self._account, amount)
        self.amount += amount
