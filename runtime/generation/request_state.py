"""A request inside an engine: for each of its choices, the tokens so far, their text and why they end."""

import time
from array import array
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Listed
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
from infc.runtime.generation.sampler import Sampler, TokenFilter
from infc.runtime.requests.outputs import Delta, FinishReason, TokenLogprob, Usage
from infc.runtime.requests.request import Request
from infc.runtime.scheduling.sequence import Sequence

DeltaOrError = Delta | InfcError


class ResumeState(NamedTuple):
    """How far a choice has come on another engine."""

    tokens: Listed[int]
    usage: Usage
    is_finished: bool


class RequestState:
    """A request that has been checked and tokenised, on its caller's thread. Once submitted, it is the engine's."""

    on_outputs: Callable[[list[DeltaOrError]], object]
    """Hands outputs to the request's consumer. An error is always the last."""
    call_soon: Callable[..., object] | None = None
    """Schedules that call on the consumer's event loop, if it has one."""

    def __init__(
        self,
        request: Request,
        processor: InputProcessor,
        streamed: bool,
        prompt: TokenizedPrompt | None = None,
    ) -> None:
        self.request, self.streamed = request, streamed
        self.adapter = processor.adapter(request.model)
        scope = request.tenant, request.cache_group, self.adapter, request.cache_salt
        self.cache_seed = tenant_seed(processor.identity, *scope)
        self.prompt = processor.prompt(request, prompt)
        grammar = processor.grammars.for_request(request, self.prompt) if request.has_grammar else None
        ends = (*processor.model.stop_tokens, *self.prompt.stop_tokens)
        # A grammar has no way on past an end, so under one `ignore_eos` keeps the ends from being chosen.
        banned = ends if request.ignore_eos and grammar else ()
        self.stop_tokens = frozenset((*request.stop_token_ids, *(banned if request.ignore_eos else ends)))
        self.filter = None
        if banned or request.min_tokens or request.allowed_token_ids or request.bad_words:
            self.filter = TokenFilter(request, processor, self.stop_tokens, banned)
        self.choices: list[ChoiceState] = []
        for index in range(request.n):
            self.choices.append(ChoiceState(self, index, processor, grammar))
        self.num_unfinished = request.n
        self.pending_outputs: list[DeltaOrError] = []
        self.arrival_time = time.monotonic()
        self.first_step_time = self.first_token_time = 0.0

    def usage(self) -> Usage:
        """The counts so far. Any thread may ask."""
        return Usage.of_choices([choice.usage() for choice in self.choices])

    def replay(self, progress: Listed[ResumeState]) -> None:
        """Go through the tokens that another engine has generated, and that the consumer has had already."""
        for choice, (tokens, usage, is_finished) in zip(self.choices, progress, strict=False):
            for token in tokens:
                choice.append(token, None)
                choice.wants_prompt_logits, choice.max_cached = False, usage.cached_tokens
            extend_keys(choice.keys, choice.cache_seed, choice.tokens)
            choice.set_usage(usage)
            choice.is_finished = is_finished
            self.num_unfinished -= is_finished

    def share_prompt_logprobs(self, source: "ChoiceState") -> "list[ChoiceState]":
        """Once one choice has all the prompt's logprobs, give them to those that wait for them, and return those."""
        if source.wants_prompt_logits:
            return []
        waiting = [each for each in self.choices if each.wants_prompt_logits and not each.is_finished]
        for choice in waiting:
            choice.prompt_logprobs, choice.wants_prompt_logits = source.prompt_logprobs, False
        return waiting


class ChoiceState(Sequence):
    """One of a request's `n` answers: the scheduler's sequence, with its sampler, grammar and output parser.

    It keeps no reference to its request, since in a cycle long prompts would pile up between full collections.
    """

    def __init__(
        self, state: RequestState, index: int, processor: InputProcessor, grammar: Grammar | None
    ) -> None:
        request, prompt, vocabulary = state.request, state.prompt, processor.model.vocabulary
        max_tokens = processor.max_context if request.max_tokens is None else max(1, request.max_tokens)
        super().__init__(
            array("i", prompt.tokens),
            min(processor.max_context, len(prompt.tokens) + max_tokens),
            state.cache_seed,
            request.tenant,
            request.priority,
            wants_prompt_logits=request.prompt_logprobs and len(prompt.tokens) > 1,
            keys=state.choices[0].keys.copy() if index else [],
            adapter=state.adapter,
            checkpoints=prompt.checkpoints,
        )
        self._request, self._index, self._codec = request, index, processor.codec
        self._sampler = Sampler(request, self.tokens, vocabulary, index)
        self.stop_tokens, self._filter = state.stop_tokens, state.filter
        has_budget = reasoning_budget(request) is not None and (prompt.in_reasoning or prompt.may_reason)
        self.grammar_state = None
        if grammar or has_budget:
            self.grammar_state = GrammarState(grammar, self._codec, vocabulary, self.stop_tokens)
        if self.grammar_state or self._filter:
            self.mask_words = mask_words(vocabulary)
        self.parser = OutputParser(request, prompt, self._codec, self.stop_tokens, self.grammar_state)
        self.wants_logits = request.alternatives is not None
        self.prompt_logprobs: list[TokenLogprob] | None = [] if request.prompt_logprobs else None
        self.num_drafted = self.num_accepted = 0
        self.last_token_time, self.is_finished = 0.0, False
        self.mask_changed = False
        """Whether the last token changed what may follow it, so that the rows sampled after it are void."""
        self._update_sampling_needs()

    def _update_sampling_needs(self) -> None:
        self.num_adjusted = self._sampler.num_adjusted
        self.needs_last_token = bool(
            self._sampler.has_penalties
            or (self.grammar_state and not self.grammar_state.has_fixed_mask)
            or (self._filter and self._filter.needs_last_token)
        )

    def sampling_at(self, position: int, drafts: Listed[int] = ()) -> SamplingMetadata:
        """How to sample at a position, with these drafts between it and the accepted tokens."""
        sampling = self._sampler.at(position, drafts)
        mask = self.grammar_state.mask(drafts) if self.grammar_state else None
        if self._filter:
            mask = self._filter.mask(position - self.prompt_length, self.tokens, drafts, mask)
        return sampling if mask is None else sampling._replace(mask=mask)

    def unmasked_sampling_at(self, position: int) -> SamplingMetadata:
        """How to draft for a position, while the tokens between it and the accepted ones are not known."""
        return self._sampler.at(position)

    def add_prompt_logprobs(self, start: int, rows: Iterable[np.ndarray]) -> None:
        """Take the logits of the prompt's positions from `start` on."""
        assert self.prompt_logprobs is not None
        for position, logits in enumerate(rows, start):
            if position == len(self.prompt_logprobs) < self.prompt_length - 1:
                self.prompt_logprobs.append(self._logprob(self.tokens[position + 1], logits))
        self.wants_prompt_logits = len(self.prompt_logprobs) < self.prompt_length - 1

    def append(self, token: int, logits: np.ndarray | None) -> Delta:
        """Add the next token, and return what the consumer gets for it."""
        request, parser, grammar = self._request, self.parser, self.grammar_state
        prompt_logprobs = None if self.prompt_logprobs is None else tuple(self.prompt_logprobs)
        self.prompt_logprobs = None
        if request.max_tokens == 0:
            self.is_finished, logprobs = True, () if self.wants_logits else None
            return Delta(
                "", (), logprobs, "length", self.usage(), self._index, prompt_logprobs=prompt_logprobs
            )
        self.tokens.append(token)
        is_full, version = len(self.tokens) >= self.max_length, grammar and grammar.version
        reason: FinishReason | None = "length" if is_full else None
        if parser.feed(token, is_full):
            reason = "tool_calls" if parser.has_called else "stop"
            if request.include_stop_str_in_output:
                ending = self._codec.token_text(token) if token in request.stop_token_ids else ""
                parser.text += parser.stop_string or ending
        if self._filter and request.stop and len(self.tokens) - self.prompt_length == request.min_tokens:
            parser.stops = StringScanner(request.stop)
        if self._sampler.has_penalties:
            self._sampler.count(token)
        if grammar or self._sampler.has_penalties:
            self.mask_changed = version != (grammar and grammar.version)
            self._update_sampling_needs()
        self.is_finished = reason is not None
        return Delta(
            parser.text,
            (token,),
            None if logits is None else (self._logprob(token, logits),),
            reason,
            self.usage() if reason else None,
            self._index,
            parser.reasoning if request.include_reasoning else "",
            parser.calls,
            parser.stop_string,
            prompt_logprobs,
        )

    def usage(self) -> Usage:
        generated, reasoned = len(self.tokens) - self.prompt_length, self.parser.reasoning_tokens
        return Usage(
            self.prompt_length, self.num_cached, generated, self.num_drafted, self.num_accepted, reasoned
        )

    def set_usage(self, usage: Usage) -> None:
        """Take the counts that this choice has on another engine."""
        self.num_cached, self.parser.reasoning_tokens = usage.cached_tokens, usage.reasoning_tokens
        self.num_drafted, self.num_accepted = usage.drafted_tokens, usage.accepted_tokens

    def _logprob(self, token: int, logits: np.ndarray) -> TokenLogprob:
        """The logprobs of a token and of its top alternatives, from a row of raw logits."""
        peak, text_of = float(logits.max()), self._codec.token_text
        offset = peak + float(np.log(np.exp(logits.astype(np.float64) - peak).sum()))
        best: list[int] = []
        if (count := min(self._request.alternatives or 0, len(logits))) == 1:
            best = [int(logits.argmax())]
        elif count:
            best = np.argpartition(logits, -count)[-count:].tolist()
            best.sort(key=lambda each: (-logits[each], each))
        top = tuple(TokenLogprob(each, text_of(each), float(logits[each]) - offset) for each in best)
        return TokenLogprob(token, text_of(token), float(logits[token]) - offset, top)
