"""The `tokenizer.ggml` metadata, with llama.cpp's defaults for what a file leaves out."""

from functools import cached_property

from pydantic import BaseModel, ConfigDict, model_validator

from infc.compiler.frontend.gguf.contents import Contents
from infc.compiler.frontend.gguf.splits import SPLITS
from infc.errors import InfcError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
_ENDINGS = frozenset(
    {
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<end_of_turn>",
        "<EOT>",
        "<eos>",
        "<turn|>",
        "<|tool_response>",
        "<|return|>",
        "<|call|>",
    }
    | {"<\uff5cend\u2581of\u2581sentence\uff5c>"}
)
"""A file has room for few of a model's EOS tokens, so these are known by their text."""
_FRAMES = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}
    | {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"}
)
"""Gemma 4's and gpt-oss's. Files mark them as text for llama.cpp's parsers, which would let a user write them."""


class Vocabulary(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    model: str
    """"gpt2" for byte-level BPE, "llama" for SentencePiece, and "gemma4" for BPE over characters."""
    pre: str = ""
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    strips_after_markers: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> "Vocabulary":
        for name, values in ("token_type", self.token_type), ("scores", self.scores):
            if values and len(values) < len(self.tokens):
                raise ValueError(f"{name} has {len(values):,} entries for {len(self.tokens):,} tokens")
        if not self.tokens or (self.model != "llama" and self.merges is None):
            raise ValueError("the tokens or the merges are missing")
        return self

    @property
    def is_byte_level(self) -> bool:
        return self.model == "gpt2"

    @cached_property
    def roles(self) -> dict[str, int]:
        """An id beyond the vocabulary is how some converters say that there is no such token."""
        usual = {"unk": 0, "bos": 1, "eos": 2} if self.model == "llama" else {}
        declared = {
            "bos": self.bos_token_id,
            "eos": self.eos_token_id,
            "eot": self.eot_token_id,
            "eom": self.eom_token_id,
            "unk": self.unknown_token_id,
            "pad": self.padding_token_id,
        }
        return {
            role: token
            for role, token in (*usual.items(), *declared.items())
            if token is not None and 0 <= token < len(self.tokens)
        }

    @property
    def special_tokens(self) -> dict[str, str]:
        return {f"{role}_token": self.tokens[token] for role, token in self.roles.items()}

    @property
    def adds_bos(self) -> bool:
        usual = not self.is_byte_level or SPLITS[self.pre].adds_bos
        # Early Gemma 4 files wrongly ask for none.
        is_told = self.add_bos_token is not None and self.model != "gemma4"
        return "bos" in self.roles and bool(self.add_bos_token if is_told else usual)

    @cached_property
    def stops(self) -> set[int]:
        declared = {self.roles[role] for role in ("eos", "eot", "eom") if role in self.roles}
        return declared | {token for token, text in enumerate(self.tokens) if text in _ENDINGS}

    @cached_property
    def kinds(self) -> list[int]:
        """Some converters mark the tokens that begin and end a turn as ordinary text."""
        kinds = self.token_type[: len(self.tokens)] or [NORMAL] * len(self.tokens)
        for token in self.stops | {self.roles.get("bos", -1)} - {-1}:
            if self.tokens[token].startswith("<") and len(self.tokens[token]) > 2:
                kinds[token] = CONTROL
        return [
            CONTROL if kind == USER_DEFINED and text in _FRAMES else kind
            for text, kind in zip(self.tokens, kinds, strict=True)
        ]


def read_vocabulary(contents: Contents) -> Vocabulary | None:
    model = str(contents.metadata.get("tokenizer.ggml.model", "none"))
    if model in ("none", "no_vocab"):
        return None
    otherwise = "Compile the model's safetensors checkpoint, which has its own tokenizer."
    if model not in ("gpt2", "llama", "gemma4"):
        raise InfcError(
            f"{contents.label} has a {model[:80]!r} tokenizer, and infc reads byte-level BPE (gpt2), SentencePiece "
            f"(llama) and Gemma 4's (gemma4). {otherwise}"
        )
    vocabulary = contents.section("tokenizer.ggml", Vocabulary)
    if vocabulary.is_byte_level and vocabulary.pre not in SPLITS:
        raise InfcError(
            f"{contents.label} has the unknown pre-tokenizer {vocabulary.pre[:80]!r} (tokenizer.ggml.pre), and a guess "
            f"would give wrong tokens. infc knows {', '.join(sorted(filter(None, SPLITS)))}. {otherwise}"
        )
    # No key says that Phi-3's markers swallow the spaces after them. llama.cpp goes by the name too.
    name = str(contents.metadata.get("general.name", "")).lower()
    return vocabulary.model_copy(update={"strips_after_markers": "phi-3" in name or "phi3" in name})
