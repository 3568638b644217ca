"""The allocator of the devices' pages. A page number means that page in every layer of every stage.

A page is free, held, or idle: published under its key, held by nobody, and kept until its room is needed.
Only a page that has one holder and no key is ever written.
"""

from collections import OrderedDict


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.by_key: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}
        self.holders: dict[int, int] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()
        """The longest unused first."""
        self.with_draft: set[int] = set()
        """Full pages that the draft model has computed too."""
        # A stack before untouched pages, since the CPU's pool takes memory only where it is written.
        self._freed: list[int] = []
        self._touched = 0

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    @property
    def free(self) -> int:
        return self.available - len(self.idle)

    def take(self) -> tuple[int, bytes | None]:
        """Allocate an available page. Returns it, with the key that it was evicted from."""
        evicted = None
        if self._freed:
            page = self._freed.pop()
        elif self._touched < self.size:
            page, self._touched = self._touched, self._touched + 1
        else:
            page, _ = self.idle.popitem(last=False)
            del self.by_key[evicted := self.key_of.pop(page)]
        self.holders[page] = 1
        self.with_draft.discard(page)
        return page, evicted

    def share(self, key: bytes) -> int:
        page = self.by_key[key]
        self.idle.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Let other requests find a page by its key. Of two pages with one key, the later stays private."""
        if key not in self.by_key:
            self.by_key[key], self.key_of[page] = page, key

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            del self.holders[page]
            if page in self.key_of:
                self.idle[page] = None
            else:
                self._freed.append(page)

    def forget(self, key: bytes) -> None:
        if (page := self.by_key.pop(key, None)) is not None:
            del self.key_of[page]
            if page in self.idle:
                del self.idle[page]
                self._freed.append(page)
