"""One request's state from token to token: its sampling settings, its text and why it ends."""

import hashlib
import secrets
from collections import Counter, deque

import numpy as np

from infc.artifact.manifest import Model
from infc.artifact.step import Sampling
from infc.artifact.text import TextCodec
from infc.errors import RequestError
from infc.runtime.requests import Delta, FinishReason, Request, TokenLogprob, Usage
from infc.runtime.scheduler import Sequence

_GREEDY_BELOW = 1e-5
_MOST_CHARACTERS_A_TOKEN = 64
"""Lets a far too long prompt be refused without tokenising it."""


def _prompt_tokens(request: Request, codec: TextCodec, model: Model, limit: int) -> list[int]:
    messages = [message.plain() for message in request.messages or ()]
    characters = (
        len(request.prompt)
        if isinstance(request.prompt, str)
        else sum(len(message["content"]) for message in messages)
    )
    if characters > max(limit * _MOST_CHARACTERS_A_TOKEN, 1 << 20):
        raise RequestError(
            f"The prompt has {characters:,} characters, and the context holds {limit:,} tokens. Shorten it."
        )
    if isinstance(request.prompt, list):
        tokens = list(request.prompt)
    else:
        tokens = codec.encode_chat(messages) if request.prompt is None else codec.encode(request.prompt)
    if not tokens:
        raise RequestError("The prompt is empty. Give at least one token.")
    if len(tokens) >= limit:
        remedy = (
            "compile with a larger --max-context" if limit == model.max_context else "allow more KV memory"
        )
        raise RequestError(
            f"The prompt has {len(tokens):,} tokens, and the context holds {limit:,} with the answer. "
            f"Shorten it, or {remedy}."
        )
    for token in (*tokens, *request.logit_bias):
        if not 0 <= token < model.vocabulary:
            raise RequestError(f"There is no token {token}. Ids go from 0 to {model.vocabulary - 1}.")
    return tokens


class Generation:
    def __init__(self, request: Request, codec: TextCodec, model: Model, limit: int) -> None:
        self.request, self._codec, self._model = request, codec, model
        self.sequence = Sequence(_prompt_tokens(request, codec, model, limit), request.priority)
        self.deltas: deque[Delta] = deque()
        self.error: RequestError | None = None
        self.finished = False
        self._prompt_length = len(self.sequence.tokens)
        self._end = min(limit, self._prompt_length + (request.max_tokens or limit))
        self._seed = secrets.randbits(64) if request.seed is None else request.seed
        self._decode = codec.decoder([] if request.messages else self.sequence.tokens)
        self._held_text = ""
        self._generated: Counter[int] = Counter()
        self._in_prompt = set(self.sequence.tokens) if request.repetition_penalty != 1 else set()

    def sampling(self) -> Sampling:
        """For the next token. The noise follows from the seed and the position, and not from the batch."""
        request = self.request
        digest = hashlib.blake2b(
            f"{self._seed},0,{len(self.sequence.tokens)}".encode(), digest_size=8
        ).digest()
        penalised = request.repetition_penalty != 1 or request.presence_penalty or request.frequency_penalty
        seen = self._in_prompt | self._generated.keys() if penalised else set()
        adjusted = list(seen | request.logit_bias.keys())
        counts = np.array([self._generated[token] for token in adjusted], np.float32)
        biases = np.array([request.logit_bias.get(token, 0) for token in adjusted], np.float32)
        return Sampling(
            temperature=request.temperature if request.temperature >= _GREEDY_BELOW else 0.0,
            top_k=request.top_k if 0 < request.top_k < self._model.vocabulary else 0,
            top_p=request.top_p,
            min_p=request.min_p,
            key=(int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")),
            adjusted=np.array(adjusted, np.int32),
            penalties=np.array(
                [request.repetition_penalty if token in seen else 1 for token in adjusted], np.float32
            ),
            biases=biases - counts * request.frequency_penalty - np.sign(counts) * request.presence_penalty,
        )

    def accept(self, token: int, logits: np.ndarray | None) -> None:
        if token < 0:
            self.fail(
                RequestError(
                    "The model's logits are not finite. Try a wider --quant or --kv, or check the checkpoint."
                )
            )
            return
        tokens = self.sequence.tokens
        tokens.append(token)
        self._generated[token] += 1
        ends_turn = token in self._model.stop_tokens and not self.request.ignore_eos
        reason: FinishReason | None = "stop" if ends_turn else "length" if len(tokens) >= self._end else None
        text, stopped = self._release("" if ends_turn else self._decode(token), everything=reason is not None)
        reason = "stop" if stopped else reason
        usage = Usage(self._prompt_length, 0, len(tokens) - self._prompt_length, 0, 0) if reason else None
        logprobs = None if logits is None else (self._logprob(token, logits),)
        self.deltas.append(Delta(text, (token,), logprobs, reason, usage))
        self.finished = reason is not None

    def fail(self, error: RequestError) -> None:
        self.error, self.finished = error, True

    def _release(self, new_text: str, everything: bool) -> tuple[str, bool]:
        """The text that can no longer be part of a stop string, and whether one was found."""
        text, stops = self._held_text + new_text, self.request.stop
        if found := [place for stop in stops if (place := text.find(stop)) >= 0]:
            return text[: min(found)], True
        opening = (
            place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in stops)
        )
        safe = len(text) if everything else next(opening, len(text))
        self._held_text = text[safe:]
        return text[:safe], False

    def _logprob(self, token: int, logits: np.ndarray) -> TokenLogprob:
        shifted = logits.astype(np.float64) - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        count = min(self.request.alternatives or 0, len(logits))
        best = sorted(
            np.argpartition(-logprobs, count - 1)[:count].tolist(),
            key=lambda other: (-logprobs[other], other),
        )
        top = tuple(
            TokenLogprob(other, self._codec.token_text(other), float(logprobs[other])) for other in best
        )
        return TokenLogprob(token, self._codec.token_text(token), float(logprobs[token]), top)
