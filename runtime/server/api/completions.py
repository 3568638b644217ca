"""OpenAI's Completions API."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from infc.errors import RequestError
from infc.runtime.generation.request_state import RequestState
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.outputs import Delta, TokenLogprob
from infc.runtime.requests.request import MAX_CHOICES, Request, TokenIds
from infc.runtime.server.api.handler import ChoicesHandler
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.fields.parser import Api, BodyModel

_DEFAULT_LENGTH = 16
_Texts = Annotated[list[str], Field(fail_fast=True)]
_TokenLists = Annotated[list[TokenIds], Field(fail_fast=True)]
_COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"
_LogprobRow = tuple[str, float | None, dict[str, float] | None, int]


class _CompletionRequest(BodyModel):
    prompt: str | TokenIds | _Texts | _TokenLists = Field(None, validate_default=True)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _explain_as_one_error(cls, prompt: Any, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(prompt)
        except ValidationError:
            raise ValueError("the prompt must be text, token ids, or a list of either") from None


class CompletionsHandler(ChoicesHandler):
    api, id_prefix, chunk_type = Api.COMPLETIONS, "cmpl-", "text_completion"

    def __init__(self, body: Json, builder: RequestBuilder) -> None:
        super().__init__(body, builder)
        self._echoes = list(map(self._echo, self.states)) if self.options.echo else []
        self._characters: dict[int, int] = {}

    def parse(self, body: Json) -> Sequence[Request]:
        parsed = _CompletionRequest.parse(body)
        prompt: Any = parsed.prompt
        is_batch = prompt and isinstance(prompt, list) and not isinstance(prompt[0], int)
        prompts = prompt if is_batch else [prompt]
        first = self.builder.build(prompt=prompts[0], max_tokens=_DEFAULT_LENGTH)
        self._with_logprobs = first.alternatives is not None
        if self.options.echo and first.suffix:
            raise RequestError("Give either echo or suffix.")
        if (choices := len(prompts) * first.n) > MAX_CHOICES:
            raise RequestError(
                f"The request has {choices:,} choices, and the limit is {MAX_CHOICES}. Split it."
            )
        scored = self.options.echo and self._with_logprobs
        return [first.model_copy(update={"prompt": each, "prompt_logprobs": scored}) for each in prompts]

    def delta_events(self, prompt: int, delta: Delta) -> Iterable[Json]:
        return [self.chunk(self._choice(prompt, [delta]))]

    def full_response(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        choices = [
            self._choice(prompt, [delta for delta in own if delta.choice == choice])
            for prompt, own in enumerate(deltas)
            for choice in range(self.states[prompt].request.n)
        ]
        return self.envelope("text_completion", choices) | self.totals()

    def _choice(self, prompt: int, deltas: Sequence[Delta]) -> Json:
        """A choice of the response, from the next deltas of that choice."""
        state, text = self.states[prompt], ""
        index = prompt * state.request.n + deltas[0].choice
        rows: list[_LogprobRow] = []
        if self.options.echo and index not in self._characters:
            text, offsets = self._echoes[prompt]
            if self._with_logprobs:
                token = state.prompt.tokens[0]
                rows.append((self.token_label(token, self.codec.token_text(token)), None, None, 0))
                rows += map(self._row, deltas[0].prompt_logprobs or (), offsets[1:])
        ids = {} if index in self._characters else self.token_ids("prompt_token_ids", state.prompt.tokens)
        ids |= self.token_ids("token_ids", (token for delta in deltas for token in delta.token_ids))
        before = self._characters.get(index, 0)
        for delta in deltas:
            rows += [self._row(entry, before + len(text)) for entry in delta.logprobs or ()]
            text += delta.text
        self._characters[index] = before + len(text)
        logprobs = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True)) if rows else None
        reason = deltas[-1].finish_reason
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason} | ids

    def _echo(self, state: RequestState) -> tuple[str, list[int]]:
        """A prompt's text, and where each token starts in it."""
        codec, tokens = self.codec, state.prompt.tokens
        sent = None if state.request.truncate_prompt_tokens else state.request.prompt
        text = sent if isinstance(sent, str) else codec.decode(tokens)
        decode, offsets = codec.decoder([]), [0]
        for token in tokens[:-1] if self._with_logprobs else ():
            # A control token decodes to nothing, and is in the text only if the user wrote it.
            if not (piece := decode(token)) and text.startswith(own := codec.token_text(token), offsets[-1]):
                piece = own
            offsets.append(offsets[-1] + len(piece))
        return text, offsets

    def _row(self, entry: TokenLogprob, offset: int) -> _LogprobRow:
        # The likeliest of tokens that are spelled alike stands for them.
        top = {
            self.token_label(each.token_id, each.token): each.logprob
            for each in (entry, *reversed(entry.top_logprobs))
        }
        return self.token_label(entry.token_id, entry.token), entry.logprob, top, offset
