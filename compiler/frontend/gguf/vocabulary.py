"""The `tokenizer.ggml` metadata, with llama.cpp's defaults for what a file leaves out."""

from functools import cached_property
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from infc.compiler.frontend.gguf.model import GgufModel
from infc.compiler.frontend.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from infc.errors import InfcError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
_BY_SCORES = PreTokenizer((), adds_bos=True, spelling="sentencepiece")
_STOP_TEXTS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|ifm|im_end|>"}
    | {"<|eot_id|>", "<|eom_id|>", "<|eot|>"}
    | {"<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>"}
    | {"<eos>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["}
    | {"<\uff5cend\u2581of\u2581sentence\uff5c>"}
)
"""llama.cpp knows these by their text. Each ends an answer, whatever type the file gives it."""
_CONTROL_STOP_TEXTS = frozenset(
    {"</s>", "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"}
    | {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"}
    | {"<|file_sep|>", "<|plamo:file_separator|>"}
)
"""Each ends an answer if it is a control token. Qwen and Gemma have `</s>` as a piece of HTML."""
_ALWAYS_CONTROL = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}
    | {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"}
)
"""Gemma 4's and gpt-oss's. Files mark them as text for llama.cpp's parsers, which would let a user write them."""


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
    strips_after_special: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> "GgufVocabulary":
        for name, values in ("token_type", self.token_type), ("scores", self.scores):
            if values and len(values) < len(self.tokens):
                raise ValueError(f"{name} has {len(values):,} entries for {len(self.tokens):,} tokens")
        if not self.tokens or (self.model != "llama" and self.merges is None):
            raise ValueError("the tokens or the merges are missing")
        return self

    @property
    def pre_tokenizer(self) -> PreTokenizer:
        if self.model == "llama":
            return _BY_SCORES
        return PRE_TOKENIZERS["gemma4" if self.model == "gemma4" else self.pre or "default"]

    def among_tokens(self, *ids: int | None) -> set[int]:
        """The ids that are in the vocabulary. Some converters give one beyond it to mean "none"."""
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
        roles = *usual.items(), *declared.items()
        return {role: token for role, token in roles if token is not None and 0 <= token < len(self.tokens)}

    @property
    def special_tokens(self) -> dict[str, str]:
        return {f"{role}_token": self.tokens[token] for role, token in self.roles.items()}

    @property
    def adds_bos(self) -> bool:
        usual = self.pre_tokenizer.adds_bos
        is_told = self.add_bos_token is not None and usual != "always"
        return "bos" in self.roles and bool(self.add_bos_token if is_told else usual)

    @cached_property
    def stop_tokens(self) -> set[int]:
        declared = self.among_tokens(*map(self.roles.get, ("eos", "eot", "eom")), *self.eos_token_ids)
        declared |= self.among_tokens(self.fim_pad_token_id, self.fim_rep_token_id, self.fim_sep_token_id)
        endings = _STOP_TEXTS.union(self.pre_tokenizer.endings)
        return declared | {
            token
            for token, text in enumerate(self.tokens)
            if text in endings
            or (text in _CONTROL_STOP_TEXTS and self.token_type[token : token + 1] == [CONTROL])
        }

    @cached_property
    def token_types(self) -> list[int]:
        """Each token's type, corrected. Some converters mark the tokens around a turn or a gap as ordinary text."""
        token_types = self.token_type[: len(self.tokens)] or [NORMAL] * len(self.tokens)
        openers = self.roles.get("bos"), self.fim_pre_token_id, self.fim_suf_token_id, self.fim_mid_token_id
        for token in self.stop_tokens | self.among_tokens(*openers):
            if self.tokens[token].startswith(("<", "[")) and len(self.tokens[token]) > 2:
                token_types[token] = CONTROL
        return [
            CONTROL if kind == USER_DEFINED and text in _ALWAYS_CONTROL else kind
            for text, kind in zip(self.tokens, token_types, strict=True)
        ]


def read_vocabulary(model: GgufModel) -> GgufVocabulary | None:
    kind = str(model.metadata.get("tokenizer.ggml.model", "none"))
    if kind in ("none", "no_vocab"):
        return None
    otherwise = "Compile the model's safetensors checkpoint, which has its own tokenizer."
    if kind not in ("gpt2", "llama", "gemma4"):
        raise InfcError(
            f"{model.label} has a {kind[:80]!r} tokenizer, and infc reads BPE (gpt2), SentencePiece "
            f"(llama) and Gemma 4's (gemma4). {otherwise}"
        )
    vocabulary = model.section("tokenizer.ggml", GgufVocabulary)
    if kind == "gpt2" and vocabulary.pre and vocabulary.pre not in PRE_TOKENIZERS:
        raise InfcError(
            f"{model.label} has the unknown pre-tokenizer {vocabulary.pre[:80]!r} (tokenizer.ggml.pre), and a guess "
            f"would give wrong tokens. {otherwise}"
        )
    prepends_space = vocabulary.prepend_scheme in ("first", "always")
    if prepends_space and vocabulary.pre_tokenizer.spelling != "sentencepiece":
        raise InfcError(
            f"{model.label} has tokenizer.ggml.metaspace.prepend_scheme, which does not go with its pre-tokenizer "
            f"{vocabulary.pre!r}. {otherwise}"
        )
    # No key says that Phi-3's special tokens swallow the spaces after them. llama.cpp goes by the name too.
    name = str(model.metadata.get("general.name", "")).lower()
    return vocabulary.model_copy(update={"strips_after_special": "phi-3" in name or "phi3" in name})
