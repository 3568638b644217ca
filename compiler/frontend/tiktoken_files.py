"""Reads Kimi's tokenizer, whose checkpoints hold a tiktoken vocabulary and leave the rest to code of their own."""

import base64
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken
from transformers.convert_slow_tokenizer import TikTokenConverter

from infc.compiler.frontend.config_files import read_json

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'(?:[stmd]|[rv]e|ll))?"
_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED = 256
"""The ids after the vocabulary's, some of which tokenizer_config.json names."""


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """tiktoken's own reader keeps a copy of each file by its path, which outlasts a change to the file."""
        lines = map(bytes.split, filter(bytes.strip, Path(tiktoken_url).read_bytes().splitlines()))
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def load_kimi_tokenizer(folder: Path) -> Any | None:
    """transformers' tokenizer for such a folder. None for any other."""
    file = folder / "tokenizer_config.json"
    settings = read_json(file) if file.is_file() else {}
    if "tokenization_kimi.TikTokenTokenizer" not in str(settings.get("auto_map")):
        return None
    tokenizer = _Converter(str(folder / "tiktoken.model"), _WORDS).converted()
    first, named = tokenizer.get_vocab_size(), settings.get("added_tokens_decoder", {})
    for id in range(first, first + _RESERVED):
        token = named.get(str(id), {"content": f"<|reserved_token_{id}|>"})
        tokenizer.add_tokens(
            [AddedToken(token["content"], normalized=False, special=token.get("special", True))]
        )
    roles = {
        name: settings[name]
        for name in ("bos_token", "eos_token", "pad_token", "unk_token")
        if name in settings
    }
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)
