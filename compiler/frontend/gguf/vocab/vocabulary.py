"""The `tokenizer.ggml` metadata, with llama.cpp's defaults for what a file leaves out."""

from functools import cached_property
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from infc.compiler.frontend.gguf.files.model import GgufModel
from infc.compiler.frontend.gguf.vocab.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from infc.compiler.frontend.gguf.vocab.special_tokens import CONTROL_ENDINGS, ENDINGS, FRAMES
from infc.errors import InfcError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
_BY_SCORES = PreTokenizer((), adds_bos=True, spelling="sentencepiece")


class GgufVocabulary(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    model: str
    """"gpt2" for BPE, "llama" for SentencePiece, and "gemma4" for BPE with Gemma 4's pre-tokenizer."""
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
    fim_pre_token_id: int | None = None
    fim_suf_token_id: int | None = None
    fim_mid_token_id: int | None = None
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    eos_token_ids: list[int] = []
    """Ollama's files list them all."""
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    prepend_scheme: Literal["never", "first", "always"] | None = Field(None, alias="metaspace.prepend_scheme")
    nfc: bool = Field(False, alias="normalizer.nfc")
    lowercase: bool = Field(False, alias="normalizer.lowercase")
    strip_accents: bool = Field(False, alias="normalizer.strip_accents")
    strips_after_markers: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> "GgufVocabulary":
        for name, values in ("token_type", self.token_type), ("scores", self.scores):
            if values and len(values) < len(self.tokens):
                raise ValueError(f"{name} has {len(values):,} entries for {len(self.tokens):,} tokens")
        if not self.tokens or (self.model != "llama" and self.merges is None):
            raise ValueError("the tokens or the merges are missing")
        return self

    @property
    def split(self) -> PreTokenizer:
        if self.model == "llama":
            return _BY_SCORES
        return PRE_TOKENIZERS["gemma4" if self.model == "gemma4" else self.pre or "default"]

    def among_tokens(self, *ids: int | None) -> set[int]:
        """An id beyond the vocabulary is how some converters say that there is no such token."""
        return {token for token in ids if token is not None and 0 <= token < len(self.tokens)}

    @cached_property
    def roles(self) -> dict[str, int]:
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
            if token is not None and self.among_tokens(token)
        }

    @property
    def special_tokens(self) -> dict[str, str]:
        return {f"{role}_token": self.tokens[token] for role, token in self.roles.items()}

    @property
    def adds_bos(self) -> bool:
        usual = self.split.adds_bos
        is_told = self.add_bos_token is not None and usual != "always"
        return "bos" in self.roles and bool(self.add_bos_token if is_told else usual)

    @cached_property
    def stops(self) -> set[int]:
        declared = self.among_tokens(
            *map(self.roles.get, ("eos", "eot", "eom")),
            *(self.fim_pad_token_id, self.fim_rep_token_id, self.fim_sep_token_id),
            *self.eos_token_ids,
        )
        endings = ENDINGS.union(self.split.endings)
        return declared | {
            token
            for token, text in enumerate(self.tokens)
            if text in endings
            or (text in CONTROL_ENDINGS and self.token_type[token : token + 1] == [CONTROL])
        }

    @cached_property
    def kinds(self) -> list[int]:
        """Some converters mark the tokens that begin and end a turn, or a gap to fill, as ordinary text."""
        kinds = self.token_type[: len(self.tokens)] or [NORMAL] * len(self.tokens)
        openers = self.roles.get("bos"), self.fim_pre_token_id, self.fim_suf_token_id, self.fim_mid_token_id
        for token in self.stops | self.among_tokens(*openers):
            if self.tokens[token].startswith(("<", "[")) and len(self.tokens[token]) > 2:
                kinds[token] = CONTROL
        return [
            CONTROL if kind == USER_DEFINED and text in FRAMES else kind
            for text, kind in zip(self.tokens, kinds, strict=True)
        ]


def read_vocabulary(contents: GgufModel) -> GgufVocabulary | None:
    model = str(contents.metadata.get("tokenizer.ggml.model", "none"))
    if model in ("none", "no_vocab"):
        return None
    otherwise = "Compile the model's safetensors checkpoint, which has its own tokenizer."
    if model not in ("gpt2", "llama", "gemma4"):
        raise InfcError(
            f"{contents.label} has a {model[:80]!r} tokenizer, and infc reads BPE (gpt2), SentencePiece "
            f"(llama) and Gemma 4's (gemma4). {otherwise}"
        )
    vocabulary = contents.section("tokenizer.ggml", GgufVocabulary)
    if model == "gpt2" and vocabulary.pre and vocabulary.pre not in PRE_TOKENIZERS:
        raise InfcError(
            f"{contents.label} has the unknown pre-tokenizer {vocabulary.pre[:80]!r} (tokenizer.ggml.pre), and a guess "
            f"would give wrong tokens. {otherwise}"
        )
    if vocabulary.prepend_scheme in ("first", "always") and vocabulary.split.spelling != "sentencepiece":
        raise InfcError(
            f"{contents.label} has tokenizer.ggml.metaspace.prepend_scheme, which does not go with its pre-tokenizer "
            f"{vocabulary.pre!r}. {otherwise}"
        )
    # No key says that Phi-3's markers swallow the spaces after them. llama.cpp goes by the name too.
    name = str(contents.metadata.get("general.name", "")).lower()
    return vocabulary.model_copy(update={"strips_after_markers": "phi-3" in name or "phi3" in name})
