"""A request on its way: for each of its choices, the tokens, what they say and why they end."""

import time
from array import array
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Listed
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from infc.artifact.step import SamplingMetadata, mask_words
from infc.errors import InfcError
from infc.runtime.cache.keys import extend_keys, tenant_seed
from infc.runtime.chat.grammar.compiler import Grammar
from infc.runtime.chat.grammar.state import GrammarState
from infc.runtime.chat.parsing.output_parser import OutputParser
from infc.runtime.chat.parsing.scanner import StringScanner
from infc.runtime.chat.prompt import TokenizedPrompt, reasoning_budget
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.generation.logprobs import logprob_of
from infc.runtime.generation.sampler import Sampler
from infc.runtime.requests.outputs import Delta, FinishReason, TokenLogprob, Usage
from infc.runtime.requests.request import Request
from infc.runtime.scheduling.sequence import Sequence

DeltaOrError = Delta | InfcError
"""What a request's reader gets."""


class ResumeState(NamedTuple):
    """How far a choice has come on another engine."""

    tokens: Listed[int]
    usage: Usage
    is_finished: bool


class RequestState:
    """A request, checked and tokenised on its caller's thread. After that it belongs to the engine's."""

    put: Callable[[list[DeltaOrError]], object]
    """Hands items to the reader."""
    call_soon: Callable[..., object] | None = None
    """How to reach the reader's event loop, if it has one."""

    def __init__(
        self, request: Request, setting: InputProcessor, streamed: bool, prompt: TokenizedPrompt | None = None
    ) -> None:
        self.request, self.streamed = request, streamed
        adapter = setting.adapter(request.model)
        self.prompt = prompt = setting.prompt(request, prompt)
        grammar, tokens = setting.grammar(request, prompt), array("i", prompt.tokens)
        seed = tenant_seed(setting.identity, request.tenant, request.cache_group, adapter, request.cache_salt)
        self.stop_tokens, self.filter = setting.limits(request, prompt, grammar)
        room = setting.max_context if request.max_tokens is None else max(1, request.max_tokens)
        end = min(setting.max_context, len(tokens) + room)
        first = Sequence(
            tokens, end, seed, request.tenant, request.priority, adapter=adapter, landmarks=prompt.landmarks
        )
        others = [
            replace(first, tokens=tokens[:], keys=first.keys.copy(), pages=array("i"))
            for _ in range(request.n - 1)
        ]
        self.choices = [
            ChoiceState(self, choice, sequence, setting, grammar)
            for choice, sequence in enumerate([first, *others])
        ]
        self.open = request.n
        self.unsent: list[DeltaOrError] = []
        self.made = time.monotonic()
        self.first_step = self.first_token = 0.0
        """By the same clock."""

    @property
    def has_answered(self) -> bool:
        return any(generation.last_token_time for generation in self.choices)

    def usage(self) -> Usage:
        """So far. Any thread may look."""
        return Usage.of_choices([generation.usage() for generation in self.choices])

    def resume(self, answered: Listed[ResumeState]) -> None:
        """Go through what another engine has answered, which its reader has had already."""
        self.bind()
        for generation, (tokens, usage, is_finished) in zip(self.choices, answered, strict=False):
            sequence = generation.sequence
            for token in tokens:
                generation.accept(token, None)
                sequence.scoring, sequence.most_cached = False, usage.cached_tokens
            extend_keys(sequence.keys, sequence.seed, sequence.tokens)
            generation.mirror(usage)
            generation.is_finished = is_finished
            self.open -= is_finished
        self.unsent = []
        self.release()

    def bind(self) -> None:
        for generation in self.choices:
            generation.job = self

    def release(self) -> None:
        for generation in self.choices:
            vars(generation).pop("job", None)


class ChoiceState:
    """One choice."""

    job: RequestState
    """Only while the engine has it. In a lasting cycle, long prompts would pile up between full collections."""

    def __init__(
        self,
        job: RequestState,
        choice: int,
        sequence: Sequence,
        setting: InputProcessor,
        grammar: Grammar | None,
    ) -> None:
        request, prompt, vocabulary = job.request, job.prompt, setting.model.vocabulary
        self.request, self.sequence = request, sequence
        self._choice, self._codec = choice, setting.codec
        self._sampler = Sampler(request, sequence.tokens, vocabulary, choice)
        self.stop_tokens, self._filter = job.stop_tokens, job.filter
        has_budget = reasoning_budget(request) is not None and (prompt.in_reasoning or prompt.may_reason)
        self.guide = None
        if grammar or has_budget:
            self.guide = GrammarState(
                grammar.matcher.deep_copy() if grammar else None, vocabulary, self.stop_tokens
            )
        if self.guide or self._filter:
            sequence.mask_words = mask_words(vocabulary)
        self.reader = OutputParser(
            request, prompt, setting.codec, self.stop_tokens, self.guide, grammar, setting.grammars
        )
        self.wants_logits = request.alternatives is not None
        self._scores: list[TokenLogprob] | None = [] if request.prompt_logprobs else None
        sequence.scoring = request.prompt_logprobs and sequence.prompt_length > 1
        self.drafted = self.accepted = 0
        self.last_token_time = 0.0
        self.is_finished = False
        """Before this engine had it."""
        self.turned = False
        """Whether the last token changed what may follow it, so that rows sampled after it are void."""
        self._describe_sampling()

    def _describe_sampling(self) -> None:
        self.sequence.adjusted = self._sampler.adjusted
        self.sequence.penalised = bool(
            self._sampler.penalised
            or (self.guide and not self.guide.has_fixed_mask)
            or (self._filter and self._filter.reads_answer)
        )

    def at(self, position: int, drafts: Listed[int] = ()) -> SamplingMetadata:
        """How to sample at a position, with these drafts between it and the accepted tokens."""
        how = self._sampler.at(position, drafts)
        mask = self.guide.mask(drafts) if self.guide else None
        if self._filter:
            mask = self._filter.mask(
                position - self.sequence.prompt_length, self.sequence.tokens, drafts, mask
            )
        return how if mask is None else how._replace(mask=mask)

    def score(self, first: int, rows: Iterable[np.ndarray]) -> None:
        """Take the logits of the prompt's positions from `first` on."""
        assert self._scores is not None
        sequence = self.sequence
        for position, logits in enumerate(rows, first):
            if position == len(self._scores) < sequence.prompt_length - 1:
                self._scores.append(self._logprob(sequence.tokens[position + 1], logits))
        sequence.scoring = len(self._scores) < sequence.prompt_length - 1

    def share_scores(self) -> list[Sequence]:
        """Once the prompt is scored, give that to the choices that have waited for it, which can now start."""
        if self.sequence.scoring:
            return []
        waiting = [each for each in self.job.choices if each.sequence.scoring and not each.is_finished]
        for other in waiting:
            other._scores, other.sequence.scoring = self._scores, False
        return [other.sequence for other in waiting]

    def accept(self, token: int, logits: np.ndarray | None) -> bool:
        """Add the next token, and say whether it is the last."""
        request, sequence, reader, guide = self.request, self.sequence, self.reader, self.guide
        scores, self._scores = None if self._scores is None else tuple(self._scores), None
        if request.max_tokens == 0:
            logprobs = () if self.wants_logits else None
            self.job.unsent.append(
                Delta("", (), logprobs, "length", self.usage(), self._choice, prompt_logprobs=scores)
            )
            return True
        sequence.tokens.append(token)
        is_full, turns = len(sequence.tokens) >= sequence.end, guide and guide.turns
        reason: FinishReason | None = "length" if is_full else None
        if reader.take(token, is_full):
            reason = "tool_calls" if reader.has_called else "stop"
            if request.include_stop_str_in_output:
                ending = self._codec.token_text(token) if token in request.stop_token_ids else ""
                reader.text += reader.stop_string or ending
        if (
            self._filter
            and request.stop
            and len(sequence.tokens) - sequence.prompt_length == request.min_tokens
        ):
            reader.stops = StringScanner(request.stop)
        if self._sampler.penalised:
            self._sampler.note(token)
        if guide or self._sampler.penalised:
            self.turned = turns != (guide and guide.turns)
            self._describe_sampling()
        self.job.unsent.append(
            Delta(
                reader.text,
                (token,),
                None if logits is None else (self._logprob(token, logits),),
                reason,
                self.usage() if reason else None,
                self._choice,
                reader.reasoning if request.include_reasoning else "",
                reader.calls,
                reader.stop_string,
                scores,
            )
        )
        return reason is not None

    def usage(self) -> Usage:
        sequence = self.sequence
        answered, reasoned = len(sequence.tokens) - sequence.prompt_length, self.reader.reasoning_tokens
        return Usage(sequence.prompt_length, sequence.cached, answered, self.drafted, self.accepted, reasoned)

    def mirror(self, usage: Usage) -> None:
        """Take the counts of this choice on another engine."""
        self.sequence.cached, self.reader.reasoning_tokens = usage.cached_tokens, usage.reasoning_tokens
        self.drafted, self.accepted = usage.drafted_tokens, usage.accepted_tokens

    def _logprob(self, token: int, logits: np.ndarray) -> TokenLogprob:
        return logprob_of(token, logits, self.request.alternatives or 0, self._codec)
