"""How llama.cpp cuts text into words before BPE, for each value of `tokenizer.ggml.pre`."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each one cuts the pieces that the one before left, around its matches."""
    whole_words: bool = False
    """Whether a word that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool | Literal["always"] = False
    """For a file that does not say, or whatever the file says."""
    spelling: Literal["bytes", "sentencepiece", "characters"] = "bytes"
    """Tokens are in GPT-2's letters for bytes, or are plain text with or without SentencePiece's sign for a space."""
    prepend_scheme: Literal["never", "always"] = "never"
    nfc: bool = False
    lowercase: bool = False
    replacements: tuple[tuple[str, str], ...] = ()
    """Patterns, and the texts that take their place before the cutting."""
    endings: tuple[str, ...] = ()
    """Tokens that end an answer only with this pre-tokenizer."""
    strips_before: tuple[str, ...] = ()
    """Tokens that swallow the spaces before them."""


_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_OTHER, _SIGN = r"[^\s\p{L}\p{N}]", r"[\p{P}\p{S}]"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+| ?{_OTHER}+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^\s(|.,!?)\x{2026}\x{3001}\x{3002}\x{FF0C}\x{964}\x{6D4}\x{60C}]+"
_ASIAN = r"[[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]&&\S]+"
_KANA_OR_HAN = r"[\x{3040}-\x{30FF}\x{4E00}-\x{9FA5}]"
_KIMI_HAN = (
    r"[\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}"
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2EBEF}\x{2F800}-\x{2FA1F}]"
)
_AFMOE_SCRIPTS = (
    r"[\x{E40}-\x{EFF}\x{1000}-\x{109F}\x{1100}-\x{11FF}\x{1780}-\x{17FF}\x{2F00}-\x{2FDF}\x{3040}-\x{30FF}"
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{FAFF}\x{FF65}-\x{FF9F}]+"
)
_YOUTU_SCRIPTS = (
    r"[\x{3131}-\x{318E}\x{AC00}-\x{D7A3}]+|[\x{3105}-\x{312F}]+|"
    r"[\x{2014}\x{2018}\x{2019}\x{201C}\x{201D}\x{2026}\x{3001}-\x{303F}\x{FE30}-\x{FE4F}\x{FF01}\x{FF0C}\x{FF1A}"
    rf"\x{{FF1B}}]+|{_KANA_OR_HAN}+"
)
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2D}\x{A790}-\x{AB6F}"
    r"\x{10500}-\x{105FF}\x{10D00}-\x{10DFF}\x{16E00}-\x{1DFFF}]]"
)
# The published patterns for thousands look ahead from every group, which takes quadratic time on a long number.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{1,3}"
_UP_TO_THOUSANDS = rf"\P{{N}}*+(?:{_THOUSANDS}|\z)"


def _words(word: str, numbers: str, others: str = rf"{_OTHER}+[\r\n]*", spaces: str = _SPACES) -> str:
    return f"{word}|{numbers}| ?{others}|{spaces}"


def _after_sign(ending: str) -> str:
    """The pattern of DeepSeek 3's words, which may begin with a punctuation mark."""
    words = r"[!-/:-@\[-`{-~][A-Za-z]+|" + rf"[^\r\n\p{{L}}{_SIGN}]?[\p{{L}}\p{{M}}]+"
    return f"{words}| ?{_SIGN}+{ending}"


_WORD = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
# llama.cpp tells the cases apart only in ASCII, and for some pre-tokenizers not at all.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_UNCASED = rf"{_LEAD}[\p{{L}}\p{{M}}]+(?:{_SUFFIX})?"
_PATH = rf"{_OTHER}+[\r\n/]*"
_RAON_LETTERS = rf"(?:[\p{{L}}&&[^{_KANA_OR_HAN}]]\p{{M}}*)+"
_JAIS_SPACES = "|".join([r"\s*[\r\n]+", *(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, -1, -1)), r"\s"])

_LLAMA3, _QWEN2 = PreTokenizer((_words(_WORD, _THREE),)), PreTokenizer((_words(_WORD, _ONE),))
_TEKKEN = PreTokenizer((_words(_CASED, _ONE, _PATH),), whole_words=True, adds_bos=True)
_GPT4O = PreTokenizer((_words(f"{_CASED}(?:{_SUFFIX})?", _THREE, _PATH),))
_LINES = PreTokenizer((r"\n+",), spelling="sentencepiece")

_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais gigachat trillion granite-docling exaone4 mellum a.x-4.0 modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en": PreTokenizer((_GPT2,)),
    "jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((_GPT2,), strips_before=("<mask>",)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_ONE, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "chameleon": PreTokenizer(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _ONE, r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        adds_bos=True,
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": replace(
        _LLAMA3, whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _LLAMA3,
    "glm4 glm5": replace(_LLAMA3, whole_words=True),
    "minicpm5": PreTokenizer((_THREE, _words(_WORD, r"\p{N}+")), whole_words=True),
    "jais-2": PreTokenizer((_words(_WORD, _THREE, spaces=_JAIS_SPACES),)),
    "k2-horizon": PreTokenizer((_words(rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}\x{{200C}}\x{{200D}}]+", _THREE),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2 bailingmoe "
    "bailingmoe2 llada-moe": _QWEN2,
    "qwen35": PreTokenizer(
        (_words(rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+", _ONE, r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)
    ),
    "seed-coder": PreTokenizer((_words(_WORD, _ONE, f"{_OTHER}+"),)),
    "laguna": PreTokenizer((r"\n+", *_QWEN2.patterns)),
    "ufakzeka": PreTokenizer((_words(rf"{_LEAD}\p{{L}}+", _ONE),)),
    "exaone-moe": PreTokenizer(
        (_words(rf"{_SUFFIX}|{_LEAD}\p{{L}}(?:[\p{{L}}\p{{M}}]| \p{{L}})*", _ONE, rf"{_OTHER}+[\r\n/]?"),)
    ),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+",
            r"\s+\z",
            _ASIAN,
            r"\p{N}+",
        )
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _ONE)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(
        (_THREE, f"{_KANA_OR_HAN}+", _after_sign(rf"[\r\n]*|{_SPACES}"))
    ),
    "spark2_5": PreTokenizer((_THREE, f"{_KANA_OR_HAN}+", _after_sign(r"|[\r\n]|\s+(?!\S)|\s+"), _ONE)),
    "afmoe": PreTokenizer((_UP_TO_THOUSANDS, _AFMOE_SCRIPTS, _after_sign(rf"[\r\n]*|{_SPACES}"))),
    "flint": PreTokenizer(
        (_THREE, f"{_KANA_OR_HAN}+", rf"{_UNCASED}| ?{_SIGN}+[\r\n]*|{_SPACES}"),
        endings=("<|user|>", "<|observation|>"),
    ),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": replace(_TEKKEN, patterns=(_words(_CASED, _THOUSANDS, _PATH),)),
    "nemotron-3.5-embed": replace(_TEKKEN, replacements=((r"(?<=[\[<])\x{200C}", ""),)),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _GPT4O,
    "inkling2 granite-embed-multi-97m": replace(_GPT4O, whole_words=True),
    "tiny_aya cohere2moe": PreTokenizer((_UP_TO_THOUSANDS, _words(_UNCASED, _THREE, _PATH))),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _words(_UNCASED, _ONE, _PATH)), whole_words=True),
    "kimi-k2": PreTokenizer(
        (_words(rf"{_KIMI_HAN}+|{_LEAD}[\p{{L}}&&[^{_KIMI_HAN}]]+(?:{_SUFFIX})?", _THREE),)
    ),
    "raon": PreTokenizer(
        (_words(rf" ?{_KANA_OR_HAN}+| ?{_RAON_LETTERS}(?: {_RAON_LETTERS})*", _THOUSANDS, _PATH),), nfc=True
    ),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _ONE)),
    "superbpe": PreTokenizer((r"\p{N}+", "(?:[0-9]{3})++(?![0-9])[^0-9]*", "[0-9]{3}(?=[0-9])")),
    "zonos3": PreTokenizer((rf"{_THREE}| ?{_OTHER}{{2,}}[\r\n/]*| +(?!\S)",)),
    # Early Gemma 4 files wrongly ask for no BOS.
    "gemma4 granite-embed-multi-311m": replace(_LINES, adds_bos="always"),
    "sarvam-moe domyn-small": _LINES,
    "mmbert": replace(_LINES, prepend_scheme="always", strips_before=("<mask>",)),
    "whitespace": PreTokenizer((r"\S+",), spelling="characters"),
    "soprano": PreTokenizer(
        (_ONE, r"\s+|[\p{L}\p{N}_]+"), spelling="characters", lowercase=True, replacements=((r"\s+", " "),)
    ),
}
PRE_TOKENIZERS = {name: split for names, split in _FAMILIES.items() for name in names.split()}
