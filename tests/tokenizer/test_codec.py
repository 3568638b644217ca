from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models

from infc.tokenizer.codec import TextCodec

WORDS = ["▁the", "▁cat", "<0xC3>", "<0xA9>", "<0xFF>"]


@pytest.fixture
def codec():
    """A tokenizer in SentencePiece's style, with byte fallback."""
    tokenizer = Tokenizer(
        models.BPE({word: index for index, word in enumerate(WORDS)}, [], byte_fallback=True)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    manifest = SimpleNamespace(model=SimpleNamespace(special_tokens={}, stop_tokens=()))
    return TextCodec(SimpleNamespace(text={"tokenizer.json": tokenizer.to_str()}.get, manifest=manifest))


def test_an_added_run_of_spaces_has_the_bytes_that_it_decodes_to(codec):
    codec.tokenizer.add_tokens(["▁▁"])
    assert codec.token_bytes(len(WORDS)) == b"  " and codec.decode([0, len(WORDS)]) == "the  "


@pytest.mark.parametrize(
    ("context", "tokens", "pieces"),
    [
        ([], [0, 1], ["the", " cat"]),
        ([0], [1, 2, 3], [" cat", "", "é"]),
        ([0, 2], [1], ["cat"]),
        ([], [2, 3, 4, 0, 1], ["", "é", "", "the", " cat"]),
    ],
)
def test_text_continues_its_context_and_survives_stray_bytes(codec, context, tokens, pieces):
    assert list(map(codec.decoder(context), tokens)) == pieces
