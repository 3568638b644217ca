"""Says which tokens may come next in one answer, as masks for the sampling kernel."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from infc.artifact.step import mask_words
from infc.errors import RequestError
from infc.runtime.chat.grammar.compiler import matcher_error

if TYPE_CHECKING:
    from llguidance import LLMatcher


class GrammarState:
    """Forced tokens come first, then any offer. After them the answer follows the matcher, may not end, or is free."""

    def __init__(self, matcher: "LLMatcher | None", vocabulary: int, stop_tokens: frozenset[int]) -> None:
        self._matcher, self._words, self._stop_tokens = matcher, mask_words(vocabulary), stop_tokens
        self.turns = 0
        """How often the rule has changed. A token that was sampled under an earlier rule does not count."""
        self.forced: list[int] = []
        self._following = False
        self._steady: np.ndarray | None = None
        self._offered: dict[int, Sequence[int]] = {}
        self._ahead: list[int] = []
        """Drafts that the matcher has taken, and must give back."""

    @property
    def has_fixed_mask(self) -> bool:
        """Whether the next mask is the same whatever token comes."""
        return not (self.forced or self._offered or self._following)

    @property
    def is_complete(self) -> bool:
        return self._following and not self.forced and bool(self._matcher and self._matcher.is_stopped())

    @property
    def may_end(self) -> bool:
        assert self._matcher
        self._look_ahead(())
        return self._matcher.is_accepting()

    def force(self, tokens: Sequence[int]) -> None:
        self.forced, self.turns = list(tokens), self.turns + 1

    def offer(self, *runs: Sequence[int]) -> None:
        """One of these comes next. Their first tokens tell them apart."""
        self._offered, self.turns = {run[0]: run[1:] for run in runs}, self.turns + 1

    def forbid_ending(self) -> None:
        self._following, self._steady, self.turns = False, ~self._only(self._stop_tokens), self.turns + 1

    def follow(self, begun: Sequence[int] = ()) -> bool:
        """Follow the matcher from its start, if these first tokens fit it."""
        assert self._matcher
        self._matcher.reset()
        self._ahead.clear()
        if self._matcher.validate_tokens(list(begun)) < len(begun):
            return False
        if begun:
            self._matcher.consume_tokens(list(begun))
        self._following, self.turns = True, self.turns + 1
        return True

    def note(self, token: int) -> None:
        if self.forced:
            del self.forced[0]
            self.turns += not self.forced
            return
        offered, self._offered = self._offered, {}
        if token in offered:
            self.force(offered[token])
        elif self._following:
            assert self._matcher
            self._look_ahead(())
            self._matcher.consume_token(token)

    def check(self) -> None:
        """A matcher that has failed allows only a stop token, which would pass for a proper end."""
        if self._matcher and self._matcher.is_error():
            raise RequestError(
                f"The schema or pattern is too complex to follow: {matcher_error(self._matcher)}"
            )

    def mask(self, drafts: Sequence[int] = ()) -> np.ndarray | None:
        """For the token after these drafts. It does not matter what follows a draft that cannot be accepted."""
        if self.forced:
            return self._only(self.forced[len(drafts) :][:1] or [0])
        if not self._following:
            return self._only(self._offered) if self._offered else self._steady
        assert self._matcher
        if not self._look_ahead(drafts):
            return None
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32, self._words)

    def _look_ahead(self, drafts: Sequence[int]) -> bool:
        assert self._matcher
        matcher, ahead = self._matcher, self._ahead
        if ahead != list(drafts[: len(ahead)]):
            matcher.rollback(len(ahead))
            ahead.clear()
        for token in drafts[len(ahead) :]:
            # An answer ends at its stop token, which a matcher does not give back.
            if token in self._stop_tokens or matcher.is_stopped() or not matcher.validate_tokens([token]):
                return False
            matcher.consume_token(token)
            ahead.append(token)
        return True

    def _only(self, tokens: Iterable[int]) -> np.ndarray:
        mask = np.zeros(self._words, np.uint32)
        for token in tokens:
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask.view(np.int32)
