"""Says which tokens may come next in one answer, as masks for the sampling kernel."""

from collections.abc import Iterable, Sequence

import numpy as np

from infc.artifact.step import mask_words
from infc.errors import RequestError
from infc.runtime.chat.grammar.compiler import Grammar, matcher_error
from infc.tokenizer.codec import TextCodec


class GrammarState:
    """One choice's place in its grammar, which the output parser steers. A reasoning budget needs one too.

    Forced tokens come first, then any offer. After them the answer follows the grammar, may not end, or is free.
    """

    def __init__(
        self, grammar: Grammar | None, codec: TextCodec, vocabulary: int, stop_tokens: frozenset[int]
    ) -> None:
        self._grammar, self._matcher = grammar, grammar.matcher.deep_copy() if grammar else None
        self.allows_reasoning = bool(grammar and grammar.allows_reasoning)
        self._codec, self._words, self._stop_tokens = codec, mask_words(vocabulary), stop_tokens
        self.is_eager = bool(grammar and not grammar.is_lazy)
        """Whether a grammar binds the answer from its start."""
        self.version = 0
        """How often the rule for the mask has changed. A token that was sampled under an earlier one is void."""
        self.forced: list[int] = []
        self._following = False
        self._fixed_mask: np.ndarray | None = None
        self._offered: dict[int, list[int]] = {}
        self._drafts_taken: list[int] = []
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

    def force(self, text: str) -> None:
        """Makes this text come next."""
        self.forced, self.version = self._codec.encode(text, False), self.version + 1

    def offer(self, *texts: str) -> None:
        """Makes one of these texts come next. Their first tokens must tell them apart."""
        runs = (self._codec.encode(text, False) for text in texts)
        self._offered, self.version = {run[0]: run[1:] for run in runs}, self.version + 1

    def forbid_ending(self) -> None:
        self._following, self._fixed_mask = False, ~self._mask_of(self._stop_tokens)
        self.version += 1

    def follow(self, begun: str = "", has_reasoned: bool = False) -> bool:
        """Follows the grammar from its start, if the text that has been written of it fits."""
        assert self._grammar and self._matcher
        tokens = self._grammar.tokens_for(begun, has_reasoned)
        self._matcher.reset()
        self._drafts_taken.clear()
        if self._matcher.validate_tokens(tokens) < len(tokens):
            return False
        if tokens:
            self._matcher.consume_tokens(tokens)
        self._following, self.version = True, self.version + 1
        return True

    def accept_token(self, token: int) -> None:
        if self.forced:
            del self.forced[0]
            self.version += not self.forced
            return
        offered, self._offered = self._offered, {}
        if token in offered:
            self.forced, self.version = offered[token], self.version + 1
        elif self._following:
            assert self._matcher
            self._look_ahead(())
            self._matcher.consume_token(token)

    def check(self) -> None:
        """Raises if the matcher has failed. It then allows only a stop token, which would pass for a proper end."""
        if self._matcher and self._matcher.is_error():
            raise RequestError(
                f"The schema or pattern is too complex to follow: {matcher_error(self._matcher)}"
            )

    def mask(self, drafts: Sequence[int] = ()) -> np.ndarray | None:
        """The mask for the token after these drafts. It does not matter what follows one that cannot be accepted."""
        if self.forced:
            return self._mask_of(self.forced[len(drafts) :][:1] or [0])
        if not self._following:
            return self._mask_of(self._offered) if self._offered else self._fixed_mask
        assert self._matcher
        if not self._look_ahead(drafts):
            return None
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32, self._words)

    def _look_ahead(self, drafts: Sequence[int]) -> bool:
        assert self._matcher
        matcher, taken = self._matcher, self._drafts_taken
        if taken != list(drafts[: len(taken)]):
            matcher.rollback(len(taken))
            taken.clear()
        for token in drafts[len(taken) :]:
            # An answer ends at its stop token, which a matcher does not give back.
            if token in self._stop_tokens or matcher.is_stopped() or not matcher.validate_tokens([token]):
                return False
            matcher.consume_token(token)
            taken.append(token)
        return True

    def _mask_of(self, tokens: Iterable[int]) -> np.ndarray:
        mask = np.zeros(self._words, np.uint32)
        for token in tokens:
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask.view(np.int32)
