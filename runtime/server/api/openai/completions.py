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
from infc.runtime.server.fields.body import BodyModel
from infc.runtime.server.fields.parser import Api

_DEFAULT_LENGTH = 16
_COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"
_Row = tuple[str, float | None, dict[str, float] | None, int]


class _Asked(BodyModel):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    ) = Field(None, validate_default=True)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_finding(cls, prompt: Any, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(prompt)
        except ValidationError:
            raise ValueError("the prompt must be text, token ids, or a list of either") from None


class CompletionsHandler(ChoicesHandler):
    api, id_prefix, chunk_kind = Api.COMPLETIONS, "cmpl-", "text_completion"

    def __init__(self, body: Json, desk: RequestBuilder) -> None:
        super().__init__(body, desk)
        self._echoes = list(map(self._echo, self.jobs)) if self._echoing else []
        self._characters: dict[int, int] = {}

    def requests(self, body: Json) -> Sequence[Request]:
        asked = _Asked.parse(body)
        prompt: Any = asked.prompt
        prompts = (
            prompt if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
        )
        first = self.desk.request(prompt=prompts[0], max_tokens=_DEFAULT_LENGTH)
        self._echoing, self._with_logprobs = self.desk.presentation.echo, first.alternatives is not None
        if self._echoing and first.suffix:
            raise RequestError("Give either echo or suffix.")
        if (choices := len(prompts) * first.n) > MAX_CHOICES:
            raise RequestError(
                f"The request has {choices:,} choices, and the limit is {MAX_CHOICES}. Split it."
            )
        scored = self._echoing and self._with_logprobs
        return [first.model_copy(update={"prompt": each, "prompt_logprobs": scored}) for each in prompts]

    def events(self, prompt: int, delta: Delta) -> Iterable[Json]:
        return [self.chunk(self._choice(prompt, [delta]))]

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        choices = [
            self._choice(prompt, [delta for delta in own if delta.choice == choice])
            for prompt, own in enumerate(deltas)
            for choice in range(self.jobs[prompt].request.n)
        ]
        return self.envelope("text_completion", choices) | self.totals()

    def _choice(self, prompt: int, deltas: Sequence[Delta]) -> Json:
        """The next deltas of one choice."""
        job, text = self.jobs[prompt], ""
        index = prompt * job.request.n + deltas[0].choice
        rows: list[_Row] = []
        if self._echoing and index not in self._characters:
            text, offsets = self._echoes[prompt]
            if self._with_logprobs:
                token = job.prompt.tokens[0]
                rows.append((self.spelling(token, self.desk.setting.codec.token_text(token)), None, None, 0))
                rows += map(self._row, deltas[0].prompt_logprobs or (), offsets[1:])
        ids = {} if index in self._characters else self.token_ids("prompt_token_ids", job.prompt.tokens)
        ids |= self.token_ids("token_ids", (token for delta in deltas for token in delta.token_ids))
        before = self._characters.get(index, 0)
        for delta in deltas:
            rows += [self._row(entry, before + len(text)) for entry in delta.logprobs or ()]
            text += delta.text
        self._characters[index] = before + len(text)
        columns = (
            {name: [row[place] for row in rows] for place, name in enumerate(_COLUMNS)} if rows else None
        )
        return {
            "index": index,
            "text": text,
            "logprobs": columns,
            "finish_reason": deltas[-1].finish_reason,
        } | ids

    def _echo(self, job: RequestState) -> tuple[str, list[int]]:
        """A prompt's text, and where each token starts in it."""
        codec, tokens = self.desk.setting.codec, job.prompt.tokens
        sent = None if job.request.truncate_prompt_tokens else job.request.prompt
        text = sent if isinstance(sent, str) else codec.decode(tokens)
        decode, offsets = codec.decoder([]), [0]
        for token in tokens[:-1] if self._with_logprobs else ():
            # A control token decodes to nothing, and is in the text only if the user wrote it.
            if not (piece := decode(token)) and text.startswith(
                spelling := codec.token_text(token), offsets[-1]
            ):
                piece = spelling
            offsets.append(offsets[-1] + len(piece))
        return text, offsets

    def _row(self, entry: TokenLogprob, offset: int) -> _Row:
        # The likeliest of tokens that are spelled alike stands for them.
        top = {
            self.spelling(each.token_id, each.token): each.logprob
            for each in (entry, *reversed(entry.top_logprobs))
        }
        return self.spelling(entry.token_id, entry.token), entry.logprob, top, offset
