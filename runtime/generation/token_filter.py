"""Masks the tokens that a request rules out with `allowed_token_ids`, `bad_words` and `min_tokens`."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from infc.artifact.step import mask_words
from infc.errors import RequestError
from infc.runtime.requests.request import Request
from infc.tokenizer.codec import TextCodec


class TokenFilter:
    """A request's mask for each position. It keeps no state, so all the choices share one."""

    def __init__(
        self,
        request: Request,
        codec: TextCodec,
        vocabulary: int,
        stop_tokens: Collection[int],
        banned: Collection[int],
    ) -> None:
        self._min_tokens = request.min_tokens
        self._endings: dict[tuple[int, ...], list[int]] = {}
        """For all but the last token of a bad word, the tokens that would complete one."""
        for word in map(str.lstrip, request.bad_words):
            for tokens in filter(None, (codec.encode(word, False), codec.encode(" " + word, False))):
                self._endings.setdefault(tuple(tokens[:-1]), []).append(tokens[-1])
        never = [*banned, *self._endings.pop((), ())]
        self._lengths = sorted({len(begun) for begun in self._endings})

        bits = np.zeros(32 * mask_words(vocabulary), bool)
        bits[request.allowed_token_ids or slice(vocabulary)] = True
        self._usual = _without(np.packbits(bits, bitorder="little").view(np.int32), never)
        self._early = _without(self._usual, stop_tokens if request.min_tokens else ())
        if not _without(self._early, (token for last in self._endings.values() for token in last)).any():
            raise RequestError(
                "bad_words or min_tokens can rule out all of allowed_token_ids. Allow more tokens."
            )

    @property
    def needs_last_token(self) -> bool:
        """Whether a mask depends on the tokens before it, and not only on their count."""
        return bool(self._endings)

    def mask(
        self, generated: int, tokens: Sequence[int], drafts: Sequence[int], grammar_mask: np.ndarray | None
    ) -> np.ndarray:
        """The mask after `generated` tokens of the answer, which end with `tokens` and then `drafts`.

        Where `grammar_mask` leaves only tokens that are ruled out, the grammar decides.
        """
        mask = self._early if generated < self._min_tokens else self._usual
        if self._endings:
            last = (*tokens[-self._lengths[-1] :], *drafts)
            begun = (last[-length:] for length in self._lengths if length <= generated)
            mask = _without(mask, (token for each in begun for token in self._endings.get(each, ())))
        if grammar_mask is None:
            return mask
        return both if (both := mask & grammar_mask).any() else grammar_mask


def _without(mask: np.ndarray, tokens: Iterable[int]) -> np.ndarray:
    words = mask.view(np.uint32).copy()
    for token in tokens:
        words[token // 32] &= ~np.uint32(1 << token % 32)
    return words.view(np.int32)
