"""How the memory for caches is shared between pages, window pages and recurrent states."""

import math
from dataclasses import dataclass

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.program import Program
from infc.artifact.step import MAX_SEQUENCES, MAX_STEP_TOKENS
from infc.formats.kv_cache import pages_for

_MIN_STATES = 4
_WINDOW_SHARE = 1 / 4
"""Of the pages, in a model that has only windows, whose pages so take no memory."""


def lookback_pages(window: int) -> int:
    """The pages that a token at the start of a page looks back over."""
    return pages_for(window - 1) if window else 0


@dataclass(frozen=True)
class _PoolRule:
    """A pool has `ratio` entries for each page, within limits."""

    ratio: float
    min_size: int
    max_size: int


class PoolSizer:
    """Sizes the pools of window pages and states. They grow with the pages, until a full batch has enough.

    With no scheduler to free them, window pages are as many as pages, and each sequence has a state.
    """

    def __init__(
        self,
        model: Program,
        draft: Program | None = None,
        max_batch: int = MAX_SEQUENCES,
        scheduled: bool = True,
    ) -> None:
        kinds: tuple[CacheKind, ...] = "pages", "window", "state"
        sizes = {
            kind: sum(each.page_bytes(0, len(each.layers), kind) for each in (model, draft) if each)
            for kind in kinds
        }
        self.unit_bytes = {kind: size for kind, size in sizes.items() if size or kind == "pages"}
        self._rules: dict[CacheKind, _PoolRule] = {}
        self._scheduled, others, held = scheduled, len(self.unit_bytes) - 1, lookback_pages(model.window) + 2

        def ratio(kind: CacheKind) -> float:
            return model.pool_share * (sizes["pages"] / sizes[kind] / others or _WINDOW_SHARE)

        # Beside each sequence's own, there is room for its resume points, and for a step's prompt or drafts.
        if sizes["window"]:
            max_size = (2 * max_batch + 8) * held + pages_for(MAX_STEP_TOKENS)
            self._rules["window"] = (
                _PoolRule(ratio("window"), 2 * held, max_size) if scheduled else _PoolRule(1, 0, 1 << 62)
            )
        if sizes["state"]:
            max_size = 4 * max_batch + 16
            self._rules["state"] = _PoolRule(
                ratio("state"), *((_MIN_STATES, max_size) if scheduled else (max_batch,) * 2)
            )

    def counts(self, pages: int) -> dict[CacheKind, int]:
        counts: dict[CacheKind, int] = {"pages": pages}
        for kind, rule in self._rules.items():
            count = min(max(int(pages * rule.ratio), rule.min_size), rule.max_size)
            counts[kind] = min(count, pages) if kind == "window" else count * bool(pages)
        return counts

    def bytes(self, pages: int) -> int:
        return sum(count * self.unit_bytes[kind] for kind, count in self.counts(pages).items())

    def pages_for_full_pools(self, pages: int) -> int:
        """Those pages, or as many as bring the other pools to their full size."""
        needed = [math.ceil(rule.max_size / rule.ratio) for rule in self._rules.values() if self._scheduled]
        return max([pages, *needed])
