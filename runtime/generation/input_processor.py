"""Checks a request against the model, and turns its prompt or messages into tokens."""

from collections.abc import Collection
from functools import partial

from infc.artifact.schema.manifest import Manifest
from infc.errors import PromptTooLong, RequestError
from infc.runtime.chat.grammar.compiler import GrammarCompiler
from infc.runtime.chat.prompt import TokenizedPrompt, cut_tokens, drop_oldest
from infc.runtime.chat.rendering.builder import PromptBuilder
from infc.runtime.requests.request import Request
from infc.tokenizer.codec import TextCodec


class InputProcessor:
    """Holds what all requests of an engine need for that: the tokenizer, prompt builder and grammar compiler."""

    def __init__(self, codec: TextCodec, manifest: Manifest, max_context: int, identity: bytes) -> None:
        self.codec, self.model, self.max_context, self.identity = codec, manifest.model, max_context, identity
        needs_checkpoints = bool(manifest.program.window) or manifest.program.has_states
        self.prompt_builder = PromptBuilder(codec, needs_checkpoints)
        self.grammars = GrammarCompiler(codec, manifest.model)

    @property
    def max_counted_tokens(self) -> int:
        """Clients count tokens in order to learn that a prompt is too long, so this is well past the context."""
        return max(2 * self.max_context, 1 << 17)

    def tokenize(self, request: Request, limit: int) -> TokenizedPrompt:
        """A text that is far over `limit` tokens is refused without reading it all."""
        if request.truncate_prompt_tokens:
            limit = self.max_counted_tokens
        make = partial(self.prompt_builder.prompt, max_tokens=limit)
        if request.truncation == "auto":
            request = drop_oldest(request, self.max_context, make)
        try:
            return cut_tokens(make(request), request, self.max_context)
        except PromptTooLong as error:
            raise self._too_long(str(error).removesuffix("."), error.tokens) from None

    def prompt(self, request: Request, tokenized: TokenizedPrompt | None = None) -> TokenizedPrompt:
        prompt = tokenized or self.tokenize(request, self.max_context)
        if not prompt.tokens:
            raise RequestError("The prompt is empty. Give at least one token.")
        if (count := len(prompt.tokens)) >= self.max_context:
            raise self._too_long(f"The prompt has {count:,} tokens", count)
        self.check_tokens(prompt.tokens)
        for name in "logit_bias", "stop_token_ids", "allowed_token_ids":
            self.check_tokens(getattr(request, name) or (), name)
        return prompt

    def _too_long(self, found: str, tokens: int) -> PromptTooLong:
        options = []
        if tokens >= self.model.max_context:
            options.append("compile with a larger --max-context, and --rope-scaling past the model's own")
        if self.max_context < self.model.max_context:
            options.append("allow more KV memory with --kv-memory")
        return PromptTooLong(
            f"{found}, and the context holds {self.max_context:,} with the answer. "
            f"Shorten it, or {', and '.join(options)}.",
            tokens,
            self.max_context - 1,
        )

    def adapter(self, name: str | None) -> int:
        """The number that stands for an adapter in a step. The base model has 0."""
        if name is None or name == self.model.name:
            return 0
        if name not in self.model.adapters:
            raise RequestError(
                f"This artifact has no model or adapter named {name[:128]!r}. Choose from "
                f"{', '.join((self.model.name, *self.model.adapters))}, or compile it with --lora NAME=PATH."
            )
        return 1 + self.model.adapters.index(name)

    def check_tokens(self, tokens: Collection[int], field: str = "the prompt") -> None:
        for token in min(tokens, default=0), max(tokens, default=0):
            if not 0 <= token < self.model.vocabulary:
                raise RequestError(
                    f"There is no token {token}, which is in {field}. Ids go from 0 to {self.model.vocabulary - 1}."
                )
