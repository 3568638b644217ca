"""Makes a `tokenizers` tokenizer that gives llama.cpp's ids for a GGUF vocabulary."""

import logging

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from infc.compiler.frontend.gguf.splits import SPLITS
from infc.compiler.frontend.gguf.vocabulary import CONTROL, UNKNOWN, UNUSED, USER_DEFINED, Vocabulary

_SPACE = "\u2581"
_LONGEST_PIECE = 512
"""SentencePiece trains none that is longer."""
_NEVER_STRIP = "<unk>", "<s>", "<|endoftext|>"


def build_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    texts = _spellings(vocabulary)
    ids = {text: token for token, text in enumerate(texts)}
    build = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _by_lines}[vocabulary.model]
    tokenizer = build(vocabulary, ids)
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                special=kind != USER_DEFINED,
                normalized=False,
                rstrip=vocabulary.strips_after_markers and text not in _NEVER_STRIP,
            )
            for text, kind in zip(texts, vocabulary.kinds, strict=False)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    # The processor's own names for the two, since it reads spaces and colons in a name as its syntax.
    before, after = (
        ["bos"] * vocabulary.adds_bos,
        ["eos"] * (vocabulary.add_eos_token and "eos" in vocabulary.roles),
    )
    if before or after:
        added = {role: vocabulary.roles[role] for role in before + after}
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            special_tokens=[
                {"id": role, "ids": [token], "tokens": [vocabulary.tokens[token]]}
                for role, token in added.items()
            ],
        )
    return tokenizer


def _spellings(vocabulary: Vocabulary) -> list[str]:
    """Distinct texts, of which the last of equal ones keeps its own. Padding at the end has none."""
    count = len(vocabulary.tokens)
    while count > 1 and vocabulary.kinds[count - 1] == UNUSED:
        count -= 1
    last = {text: token for token, text in enumerate(vocabulary.tokens[:count]) if text}
    return [
        text if last.get(text) == token else f"[EMPTY_{token}]"
        for token, text in enumerate(vocabulary.tokens[:count])
    ]


def _merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in dict.fromkeys(vocabulary.merges or ()))
    return [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    if not vocabulary.pre:
        logging.getLogger("infc").warning(
            "The GGUF file names no pre-tokenizer, so it gets llama.cpp's default, which may not be the one that the "
            "model was trained with. A newer conversion of the model would name it."
        )
    split = SPLITS[vocabulary.pre]
    tokenizer = Tokenizer(models.BPE(ids, _merges(vocabulary, ids), ignore_merges=split.whole_words))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    """SentencePiece joins the neighbours whose union scores best, and of equal ones the leftmost.

    So every way to make a token from two is a merge. Runs of spaces share one score, and grow from the left
    if longer left parts come first.
    """
    scores = vocabulary.scores or [0.0] * len(vocabulary.tokens)
    ranked = sorted(
        (-scores[token], token if text.strip(_SPACE) else -1, -cut, text[:cut], text[cut:])
        for text, token in ids.items()
        for cut in range(1, min(len(text), _LONGEST_PIECE))
        if text[:cut] in ids and text[cut:] in ids
    )
    return _by_characters(vocabulary, ids, [merge[3:] for merge in ranked], vocabulary.add_space_prefix)


def _by_lines(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    """Gemma 4 has SentencePiece's spellings and a list of merges, and its only words are lines."""
    tokenizer = _by_characters(vocabulary, ids, _merges(vocabulary, ids), prefixed=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return tokenizer


def _by_characters(
    vocabulary: Vocabulary, ids: dict[str, int], merges: list[tuple[str, str]], prefixed: bool
) -> Tokenizer:
    unknown = vocabulary.special_tokens.get("unk_token")
    model = models.BPE(ids, merges, unk_token=unknown if unknown in ids else None, byte_fallback=True)
    tokenizer = Tokenizer(model)
    # Normalisers see each stretch between special tokens, and llama.cpp too puts a space before each.
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * prefixed, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * prefixed])
    return tokenizer
