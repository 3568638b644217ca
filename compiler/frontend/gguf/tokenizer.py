"""Makes a `tokenizers` tokenizer that gives llama.cpp's ids for a GGUF vocabulary."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from infc.compiler.frontend.gguf.vocabulary import CONTROL, UNKNOWN, UNUSED, USER_DEFINED, GgufVocabulary
from infc.errors import warn

_SPACE = "\u2581"
_MAX_PIECE_LENGTH = 512
"""SentencePiece trains none that is longer."""
_NEVER_STRIP = "<unk>", "<s>", "<|endoftext|>"


def build_tokenizer(vocabulary: GgufVocabulary) -> Tokenizer:
    texts = _spellings(vocabulary)
    ids = {text: token for token, text in enumerate(texts)}
    tokenizer = _base_tokenizer(vocabulary, ids)
    added = [
        AddedToken(
            text,
            special=kind != USER_DEFINED,
            normalized=False,
            lstrip=text in vocabulary.pre_tokenizer.strips_before,
            rstrip=vocabulary.strips_after_special and text not in _NEVER_STRIP,
        )
        for text, kind in zip(texts, vocabulary.token_types, strict=False)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    tokenizer.add_tokens(added)
    # The processor's own names for the two, since it reads spaces and colons in a name as its syntax.
    before = ["bos"] * vocabulary.adds_bos
    after = ["eos"] * (vocabulary.add_eos_token and "eos" in vocabulary.roles)
    if before or after:
        roles = [(role, vocabulary.roles[role]) for role in before + after]
        special = [{"id": role, "ids": [id], "tokens": [vocabulary.tokens[id]]} for role, id in roles]
        tokenizer.post_processor = processors.TemplateProcessing([*before, "$A", *after], None, special)
    return tokenizer


def _spellings(vocabulary: GgufVocabulary) -> list[str]:
    """A distinct text for each token. The last of equal ones keeps its own, and trailing padding is dropped."""
    count = len(vocabulary.tokens)
    while count > 1 and vocabulary.token_types[count - 1] == UNUSED:
        count -= 1
    texts = vocabulary.tokens[:count]
    last = {text: token for token, text in enumerate(texts) if text}
    return [text if last.get(text) == token else f"[EMPTY_{token}]" for token, text in enumerate(texts)]


def _base_tokenizer(vocabulary: GgufVocabulary, ids: dict[str, int]) -> Tokenizer:
    if vocabulary.model == "gpt2" and not vocabulary.pre:
        warn(
            "The GGUF file names no pre-tokenizer, so it gets llama.cpp's default, which may not be the one that the "
            "model was trained with. A newer conversion of the model would name it."
        )
    split, unknown = vocabulary.pre_tokenizer, vocabulary.special_tokens.get("unk_token")
    merges = (_merges_by_score if vocabulary.model == "llama" else _listed_merges)(vocabulary, ids)
    changes: list[Any] = [normalizers.NFD(), normalizers.StripAccents()] * vocabulary.strip_accents
    changes += [normalizers.NFC()] * (vocabulary.nfc or split.nfc)
    changes += [normalizers.Lowercase()] * (vocabulary.lowercase or split.lowercase)
    changes += [normalizers.Replace(Regex(pattern), text) for pattern, text in split.replacements]
    cuts: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    decoder: Any
    if split.spelling == "bytes":
        model, decoder = models.BPE(ids, merges, ignore_merges=split.whole_words), decoders.ByteLevel()
        cuts.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    else:
        model = models.BPE(ids, merges, unk_token=unknown if unknown in ids else None, byte_fallback=True)
        steps: list[Any] = [decoders.ByteFallback(), decoders.Fuse()]
        if split.spelling == "sentencepiece":
            prefixes, further_cuts = _leading_space(vocabulary)
            changes += [*prefixes, normalizers.Replace(" ", _SPACE)]
            cuts += further_cuts
            is_prefixed = bool(prefixes or further_cuts)
            steps = [decoders.Replace(_SPACE, " "), *steps, *[decoders.Strip(" ", 1)] * is_prefixed]
        decoder = decoders.Sequence(steps)
    tokenizer = Tokenizer(model)
    tokenizer.decoder = decoder
    if changes:
        tokenizer.normalizer = normalizers.Sequence(changes)
    if cuts:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    return tokenizer


def _leading_space(vocabulary: GgufVocabulary) -> tuple[list[Any], list[Any]]:
    """The normalisers and pre-tokenizers that put a space in front of a text, if it gets one."""
    scheme = vocabulary.prepend_scheme or vocabulary.pre_tokenizer.prepend_scheme
    if not (vocabulary.add_space_prefix if vocabulary.model == "llama" else scheme != "never"):
        return [], []
    if scheme == "first":
        return [], [pre_tokenizers.Metaspace(prepend_scheme="first", split=False)]
    if vocabulary.model == "llama":
        # Normalisers see each stretch between special tokens, and llama.cpp too puts a space before each.
        return [normalizers.Prepend(_SPACE)], []
    # Every line begins with a space, and every space begins a word.
    return [
        normalizers.Prepend("\n"),
        normalizers.Replace(Regex(rf"\n(?=[^\n {_SPACE}])"), "\n "),
        normalizers.Replace(Regex(r"\A\n"), ""),
    ], [pre_tokenizers.Split(_SPACE, "merged_with_next")]


def _listed_merges(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """The file's merges as pairs. The space that divides one is never its first character."""
    cuts = ((merge, merge.find(" ", 1)) for merge in dict.fromkeys(vocabulary.merges or ()))
    pairs = ((merge[:cut], merge[cut + 1 :]) for merge, cut in cuts if cut > 0)
    return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]


def _merges_by_score(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose union scores best, and of equal ones the leftmost.

    So every way to make a token from two is a merge. Runs of spaces share one score, and grow from the left
    if longer left parts come first.
    """
    scores = vocabulary.scores or [0.0] * len(vocabulary.tokens)
    ranked = sorted(
        (-scores[token], token if text.strip(_SPACE) else -1, -cut, text[:cut], text[cut:])
        for text, token in ids.items()
        for cut in range(1, min(len(text), _MAX_PIECE_LENGTH))
        if text[:cut] in ids and text[cut:] in ids
    )
    return [merge[3:] for merge in ranked]
