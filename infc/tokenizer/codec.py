"""Encodes text as token ids, and decodes them whole or as a stream."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel, DecodeStream

from infc.artifact.layout import CHAT_TEMPLATES, RESPONSE_TEMPLATE, TOKENIZER
from infc.artifact.reader import Artifact
from infc.errors import RequestError

if TYPE_CHECKING:
    from infc.tokenizer.chat_template import ChatTemplate

_BYTE_OF_CHARACTER = dict(enumerate([*range(33), *range(127, 161), 173], 256))
"""Byte-level BPE spells the unprintable bytes as the characters from 256 on, and the others as themselves."""


class TextCodec:
    """An artifact's tokenizer and chat template. With no tokenizer, every answer's text is empty."""

    def __init__(self, artifact: Artifact) -> None:
        self.tokenizer_source = source = artifact.text(TOKENIZER)
        self._tokenizer = Tokenizer.from_str(source) if source else None
        is_byte_level = self._tokenizer and isinstance(self._tokenizer.decoder, ByteLevel)
        self._byte_level_texts: dict[int, str] | None = {} if is_byte_level else None
        """Each token's text. Between characters a byte-level token reads the same everywhere."""
        self.template_source = artifact.text(CHAT_TEMPLATES["default"])
        self.tool_template_source = artifact.text(CHAT_TEMPLATES["tool_use"])
        """What renders the requests that have tools, if the model has a separate template for them."""
        self.response_template: dict[str, Any] | None = json.loads(artifact.text(RESPONSE_TEMPLATE) or "null")
        self.stop_tokens = artifact.manifest.model.stop_tokens
        self._special_tokens = artifact.manifest.model.special_tokens

    @property
    def has_chat_template(self) -> bool:
        return self.template_source is not None

    @property
    def fingerprint(self) -> str | None:
        """A hash of the tokenizer, or None if there is none."""
        return hashlib.sha256(self._tokenizer.to_str().encode()).hexdigest() if self._tokenizer else None

    @cached_property
    def template(self) -> "ChatTemplate":
        from infc.tokenizer.chat_template import ChatTemplate

        if self.template_source is None:
            raise RequestError(
                "This model has no chat template. Send a raw prompt, or compile with --chat-template FILE."
            )
        return ChatTemplate(self.template_source, self._special_tokens, self.tool_template_source)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                "This artifact has no tokenizer, so prompts must be token ids: "
                'use --batch with lines like {"id": 1, "prompt": [5, 6, 7]}.'
            )
        return self._tokenizer

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are found in a text before it is split: control tokens, and markers such as `<think>`."""
        return {token.content: id for id, token in self.tokenizer.get_added_tokens_decoder().items()}

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """The added tokens that are no part of any text."""
        added = self.tokenizer.get_added_tokens_decoder()
        return {token.content: id for id, token in added.items() if token.special}

    def encode(
        self, text: str, add_special_tokens: bool = True, tokenizer: Tokenizer | None = None
    ) -> list[int]:
        tokenizer = tokenizer or self.tokenizer
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The prompt is not valid Unicode. Send it as UTF-8.") from None
        # Unlike `encode`, this releases the GIL, which a long prompt would keep from the engine's thread.
        return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: Sequence[int]) -> str:
        if not self._tokenizer:
            return ""
        return self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes. Unlike its text, these are exact for a part of a character."""
        spelling = (self._tokenizer and self._tokenizer.id_to_token(token)) or ""
        is_byte_level = self._byte_level_texts is not None
        # Gemma's runs of spaces are added tokens, in SentencePiece's spelling.
        if not spelling or spelling in (self.added_tokens if is_byte_level else self.control_tokens):
            return spelling.encode()
        if is_byte_level:
            return spelling.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace")
        is_byte = re.fullmatch("<0x[0-9A-F]{2}>", spelling)
        return bytes.fromhex(spelling[3:5]) if is_byte else spelling.replace("\u2581", " ").encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def decoder(self, context: Sequence[int]) -> Callable[[int], str]:
        """A function from each next token to the text it completes, never part of a character.

        The context is the text before, which decides whether the first token starts with a space.
        """
        tokenizer = self._tokenizer
        if tokenizer is None:
            return lambda token: ""
        before = list(context[-8:])
        # A stream that starts inside a character would give its context back as new text.
        stream: DecodeStream | None = DecodeStream(
            [] if tokenizer.decode(before).endswith("\ufffd") else before, skip_special_tokens=True
        )
        known = self._byte_level_texts

        def decode(token: int) -> str:
            nonlocal stream
            if stream is None and known is not None:
                if (text := known.get(token)) is None:
                    text = known[token] = tokenizer.decode([token])
                if "\ufffd" not in text:
                    return text
            stream = stream or DecodeStream(skip_special_tokens=True)
            try:
                text = stream.step(tokenizer, token) or ""
            except Exception:
                # With byte fallback, a stray byte changes how the bytes before it read. What is out is out.
                stream = DecodeStream(skip_special_tokens=True)
                text = stream.step(tokenizer, token) or ""
            if text and known is not None:
                stream = None
            return text

        return decode


def same_tokens(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether each id means the same to both. Their special tokens and padding may differ."""
    added = first.get_added_tokens_decoder().keys() | second.get_added_tokens_decoder().keys()
    shared = set(first.get_vocab().values()).intersection(second.get_vocab().values()) - added
    return bool(shared) and all(first.id_to_token(token) == second.id_to_token(token) for token in shared)
