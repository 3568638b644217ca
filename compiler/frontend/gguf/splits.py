"""How llama.cpp cuts text into words before byte-level BPE, for each value of `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]
    """Each one cuts the pieces that the one before left, around its matches."""
    whole_words: bool = False
    """Whether a word that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    """For a file that does not say."""


_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ASIAN = r"[[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]&&\S]+"
_SIGN = r"[\p{P}\p{S}]"
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2D}\x{A790}-\x{AB6F}"
    r"\x{10500}-\x{105FF}\x{10D00}-\x{10DFF}\x{16E00}-\x{1DFFF}]]"
)


def _by_letters(numbers: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{numbers}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(numbers: str, suffix: str = "") -> str:
    """llama.cpp tells the cases apart only in ASCII."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_FAMILIES = {
    ("gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "trillion"): Split((_GPT2,)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "midm-2.0"): Split(
        (_by_letters(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe"): Split((_by_letters(r"\p{N}{1,3}"),)),
    ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"): Split((_by_letters(r"\p{N}"),)),
    ("qwen35",): Split((_by_letters(r"\p{N}", r"\p{L}\p{M}"),)),
    ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"): Split(
        (r"\p{N}", _GPT2)
    ),
    ("deepseek-llm",): Split(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+",
            r"\s+\z",
            _ASIAN,
            r"\p{N}+",
        )
    ),
    ("deepseek-coder",): Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    ("deepseek-v3",): Split(
        (
            r"\p{N}{1,3}",
            r"[\x{3040}-\x{30FF}\x{4E00}-\x{9FA5}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|"
            + rf"[^\r\n\p{{L}}{_SIGN}]?[\p{{L}}\p{{M}}]+| ?{_SIGN}+[\r\n]*|"
            + _SPACES,
        )
    ),
    ("falcon",): Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    ("tekken",): Split((_by_case(r"\p{N}"),), whole_words=True, adds_bos=True),
    ("gpt-4o", "llama4"): Split((_by_case(r"\p{N}{1,3}", f"(?:{_SUFFIX})?"),)),
    ("default", ""): Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
SPLITS = {name: split for names, split in _FAMILIES.items() for name in names}
