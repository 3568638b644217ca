"""Computes a choice's sampling settings and token mask for each position, from the request and its tokens alone."""

import secrets
import struct
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import blake2b

import numpy as np

from infc.artifact.step import SamplingMetadata, mask_words
from infc.errors import RequestError
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.requests.request import Request

_GREEDY_BELOW = 1e-5
_KEY = struct.Struct("<II")


class Sampler:
    """Keeps the seed, penalties and biases of one choice. The sampling itself is a kernel."""

    def __init__(self, request: Request, prompt: Sequence[int], vocabulary: int, choice: int) -> None:
        self._request = request
        seed = secrets.randbits(64) if request.seed is None else request.seed
        self._noise = blake2b(f"{seed},{choice},".encode(), digest_size=8)
        self._window = window = request.repeat_last_n
        self.has_penalties = window != 0 and bool(
            request.repetition_penalty != 1 or request.presence_penalty or request.frequency_penalty
        )
        counted = prompt[-(window or 0) :] if self.has_penalties and request.repetition_penalty != 1 else ()
        self._in_prompt, self._in_answer = Counter(counted), Counter[int]()
        self._history, self._prompt_length = (list(counted), len(counted)) if window else ([], 0)
        """With a window, the tokens that have been in it, and how many of them are the prompt's."""
        in_prompt = self._in_prompt.keys()
        tokens = list(in_prompt | request.logit_bias.keys())
        self._indexes = {token: index for index, token in enumerate(tokens)}
        penalties = [request.repetition_penalty if token in in_prompt else 1 for token in tokens]
        biases = [request.logit_bias.get(token, 0) for token in tokens]
        self._columns = [
            np.array(tokens, np.int32),
            np.array(penalties, np.float32),
            np.array(biases, np.float32),
        ]
        self._settings = (
            request.temperature if request.temperature >= _GREEDY_BELOW else 0.0,
            request.top_k if 0 < request.top_k < vocabulary else 0,
            request.top_p,
            request.min_p,
        )
        is_fixed = not (self._settings[0] or self.has_penalties)
        self._greedy = SamplingMetadata(*self._settings, (0, 0), *self._columns) if is_fixed else None

    @property
    def num_adjusted(self) -> int:
        return len(self._indexes)

    def count(self, token: int) -> None:
        """Count a token of the answer. Only a request with penalties needs it."""
        self._in_answer[token] += 1
        index = self._indexes.setdefault(token, len(self._indexes))
        if index == len(self._columns[0]):
            self._columns = [np.resize(column, 2 * index + 16) for column in self._columns]
        self._set_entry(self._columns, index, token)
        if self._window:
            for old, is_prompt in self._leaving_window([token]):
                (self._in_prompt if is_prompt else self._in_answer)[old] -= 1
                self._set_entry(self._columns, self._indexes[old], old)
            self._history.append(token)

    def at(self, position: int, drafts: Sequence[int] = ()) -> SamplingMetadata:
        """The settings for a position, with these drafts between it and the tokens that were counted."""
        if self._greedy:
            return self._greedy
        noise = self._noise.copy()
        noise.update(b"%d" % position)
        key = _KEY.unpack(noise.digest())
        if not self.has_penalties:
            return SamplingMetadata._make((*self._settings, key, *self._columns, None))
        fresh = [token for token in dict.fromkeys(drafts) if token not in self._indexes]
        size = len(self._indexes) + len(fresh)
        columns = [np.resize(column, size) if drafts else column[:size] for column in self._columns]
        if drafts:
            in_answer, in_prompt = Counter(drafts), Counter[int]()
            for old, is_prompt in self._leaving_window(drafts):
                (in_prompt if is_prompt else in_answer)[old] -= 1
            for token in in_answer.keys() | in_prompt.keys():
                index = len(self._indexes) + fresh.index(token) if token in fresh else self._indexes[token]
                self._set_entry(columns, index, token, in_answer[token], in_prompt[token])
        return SamplingMetadata(*self._settings, key, *columns)

    def _leaving_window(self, added: Sequence[int]) -> Iterator[tuple[int, bool]]:
        """The tokens that these would push out of the window, and whether each is the prompt's."""
        if not self._window:
            return
        known = len(self._history)
        for index in range(max(0, known - self._window), known + len(added) - self._window):
            yield self._history[index] if index < known else added[index - known], index < self._prompt_length

    def _set_entry(
        self, columns: list[np.ndarray], index: int, token: int, answer: int = 0, prompt: int = 0
    ) -> None:
        """Write a token's penalty and bias, as if its counts in the answer and the prompt were that much higher."""
        request, (tokens, penalties, biases) = self._request, columns
        count = self._in_answer[token] + answer
        is_seen = count or self._in_prompt[token] + prompt
        tokens[index], penalties[index] = token, request.repetition_penalty if is_seen else 1
        bias = np.float32(request.logit_bias.get(token, 0)) - np.float32(count) * request.frequency_penalty
        biases[index] = bias - request.presence_penalty if count else bias


class TokenFilter:
    """Masks the tokens that `allowed_token_ids`, `bad_words` and `min_tokens` rule out. All choices share one."""

    def __init__(
        self, request: Request, processor: InputProcessor, stops: Collection[int], banned: Collection[int]
    ) -> None:
        self._min_tokens, codec, vocabulary = request.min_tokens, processor.codec, processor.model.vocabulary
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
        self._early = _without(self._usual, stops if request.min_tokens else ())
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
