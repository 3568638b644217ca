"""A request on its way: for each of its choices, the tokens, the text and why it ends."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from infc.artifact.manifest import Model
from infc.artifact.text import TextCodec
from infc.errors import InfcError, RequestError
from infc.runtime.cache.keys import tenant_seed
from infc.runtime.requests import Delta, FinishReason, Request, TokenLogprob, Usage
from infc.runtime.sampler import Sampler
from infc.runtime.scheduling.sequence import Sequence

Item = Delta | InfcError
"""What a request's reader gets."""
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


@dataclass(frozen=True)
class Setting:
    """What every request of one engine shares."""

    codec: TextCodec
    model: Model
    max_context: int
    identity: bytes


class Job:
    """A request, checked and tokenised on its caller's thread. After that it belongs to the engine's."""

    put: Callable[[list[Item]], object]
    """Hands items to the reader."""
    call_soon: Callable[..., object] | None = None
    """How to reach the reader's event loop, if it has one."""

    def __init__(self, request: Request, setting: Setting, streamed: bool) -> None:
        self.request, self.streamed = request, streamed
        tokens = array("i", _prompt_tokens(request, setting.codec, setting.model, setting.max_context))
        seed = tenant_seed(setting.identity, request.tenant)
        end = min(setting.max_context, len(tokens) + (request.max_tokens or setting.max_context))
        first = Sequence(tokens, end, seed, request.tenant, request.priority)
        others = [
            Sequence(tokens[:], end, seed, request.tenant, request.priority, keys=first.keys.copy())
            for _ in range(request.n - 1)
        ]
        self.generations = [
            Generation(self, choice, sequence, setting) for choice, sequence in enumerate([first, *others])
        ]
        self.open = request.n
        self.unsent: list[Item] = []


class Generation:
    """One choice. It takes tokens one by one, so it cannot tell how they were grouped into steps."""

    def __init__(self, job: Job, choice: int, sequence: Sequence, setting: Setting) -> None:
        self.job, self.request, self.sequence = job, job.request, sequence
        self._choice, self._codec = choice, setting.codec
        self.sampler = Sampler(job.request, sequence.tokens, setting.model.vocabulary, choice)
        sequence.penalised, sequence.adjusted = self.sampler.penalised, self.sampler.adjusted
        self.stop_tokens = frozenset(() if job.request.ignore_eos else setting.model.stop_tokens)
        self.wants_logits = job.request.alternatives is not None
        self.drafted = self.accepted = 0
        self._decode = setting.codec.decoder([] if job.request.messages else sequence.tokens)
        self._held_text = ""

    def accept(self, token: int, logits: np.ndarray | None) -> bool:
        """Add the next token, and say whether it is the last."""
        sequence = self.sequence
        sequence.tokens.append(token)
        if sequence.penalised:
            self.sampler.note(token)
            sequence.adjusted = self.sampler.adjusted
        ends_turn, usage = token in self.stop_tokens, None
        reason: FinishReason | None = (
            "stop" if ends_turn else "length" if len(sequence.tokens) >= sequence.end else None
        )
        text = "" if ends_turn else self._decode(token)
        if self.request.stop:
            text, stopped = self._release(text, everything=reason is not None)
            reason = "stop" if stopped else reason
        if reason:
            answered = len(sequence.tokens) - sequence.prompt_length
            usage = Usage(sequence.prompt_length, sequence.cached, answered, self.drafted, self.accepted)
        logprobs = None if logits is None else (self._logprob(token, logits),)
        self.job.unsent.append(Delta(text, (token,), logprobs, reason, usage, self._choice))
        return reason is not None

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
