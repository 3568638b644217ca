"""Keeps a user's text from being read as control tokens, which only the template may write.

A control token's spelling in that text is swapped for a stand-in before the template runs. Afterwards the template's
own control tokens get secret spellings, the stand-ins are put back, and a tokenizer that knows only the secret
spellings reads the whole. So all else is split exactly as usual.
"""

import re
import secrets
from collections.abc import Collection
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from infc.runtime.chat.markup import any_of
from infc.runtime.requests.client_text import whole_characters
from infc.tokenizer.codec import TextCodec


class ControlTokenEscaper:
    """Escapes users' texts before a template runs, and tokenises what the template then writes."""

    def __init__(self, codec: TextCodec, markers: Collection[str] = ()) -> None:
        """`markers` are added tokens that count as control tokens, though the tokenizer does not call them special."""
        self._codec, self._secret = codec, f"{secrets.randbits(64):020}"
        added = codec.tokenizer.get_added_tokens_decoder()
        self._controls = {
            id: token for id, token in added.items() if token.special or token.content in markers
        }
        self._ids = {token.content: id for id, token in self._controls.items()}
        self._control = re.compile(any_of(self._ids))
        self._either = re.compile(f"x{self._secret}([0-9]+)x|{self._control.pattern}")

    def escape(self, value: Any) -> Any:
        """Swaps the spellings of control tokens for stand-ins, in every string of a JSON value."""
        if isinstance(value, str):
            text = whole_characters(value)
            return self._control.sub(lambda found: f"x{self._secret}{self._ids[found[0]]}x", text)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def escape_tag(self, text: str, tag: str) -> str:
        """Keeps the template from finding a tag in a text that `escape` has seen. The model still reads the tag."""
        return text.replace(tag, f"{tag[0]}x{self._secret}x{tag[1:]}")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        text = text.replace(f"x{self._secret}x", "")
        if self._secret not in text:
            return self._codec.encode(text, add_special_tokens)
        tokenizer, real = self._renamed

        def restore(found: re.Match[str]) -> str:
            return self._controls[int(found[1])].content if found[1] else self._name(self._ids[found[0]])

        text = self._either.sub(restore, text)
        return [real.get(id, id) for id in self._codec.encode(text, add_special_tokens, tokenizer)]

    def _name(self, id: int) -> str:
        return f"<{self._secret}{id}>"

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int, int]]:
        tokenizer = Tokenizer.from_str(self._codec.tokenizer_source or "")
        tokenizer.encode_special_tokens = True
        tokenizer.add_special_tokens([each.content for each in self._controls.values() if not each.special])
        renamed = [
            AddedToken(self._name(id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
            for id, token in self._controls.items()
        ]
        tokenizer.add_tokens(renamed)
        vocabulary = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {vocabulary[self._name(id)]: id for id in self._controls}
