"""Cuts a text file into chunks of tokens as llama.cpp's perplexity tool does, so that the figures compare."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise, takewhile
from pathlib import Path
from typing import TextIO

import numpy as np
from tokenizers import Tokenizer

from infc.artifact.layout import TOKENIZER
from infc.artifact.reader import Artifact
from infc.errors import InfcError, explain_os_error
from infc.utils.text import TEXT_ENCODING

MIN_CONTEXT = 4
_BLOCK, _MARGIN = 1 << 16, 1 << 12
"""A tokenizer needs hundreds of bytes for each token, so it gets a block of characters and what lies around it."""


def not_utf8(path: Path) -> InfcError:
    return InfcError(f"{path} is not UTF-8 text. Save it as UTF-8.")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Without a byte order mark, and with Unix line ends."""
    try:
        with path.open(encoding=TEXT_ENCODING) as file:
            yield file
    except UnicodeDecodeError:
        raise not_utf8(path) from None
    except OSError as error:
        raise InfcError(explain_os_error(error, path)) from None


def tokenizer_of(artifact: Artifact) -> Tokenizer | None:
    """One that reads the spelling of a special token as ordinary text."""
    if (source := artifact.text(TOKENIZER)) is None:
        return None
    tokenizer = Tokenizer.from_str(source)
    tokenizer.encode_special_tokens = True
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_chunks(path: Path, tokenizer: Tokenizer, context: int, max_chunks: int | None = None) -> np.ndarray:
    """A row for each whole chunk. If the tokenizer opens a text with BOS, that replaces each row's first token."""
    probe = tokenizer.encode("a")
    opening = probe.ids[: len(list(takewhile(lambda owner: owner is None, probe.sequence_ids)))]
    with open_text(path) as file:
        stream = chain(opening, _tokens(_blocks(file, path), tokenizer))
        tokens = np.fromiter(islice(stream, max_chunks and max_chunks * context), np.int32)
    if not (count := len(tokens) // context):
        shorter = f", or --context {len(tokens)}" * (len(tokens) >= MIN_CONTEXT)
        raise InfcError(
            f"{path} has {len(tokens):,} tokens, and a chunk takes {context:,}. Give a longer text{shorter}."
        )
    if max_chunks and count < max_chunks:
        logging.getLogger("infc").warning(
            "%s fills only %d of the %d chunks asked for.", path, count, max_chunks
        )
    chunks = tokens[: count * context].reshape(count, context)
    chunks[:, : len(opening)] = opening
    return chunks


def _blocks(file: TextIO, path: Path) -> Iterator[str]:
    """All but the file's last line end."""
    for block, following in pairwise(chain(iter(lambda: file.read(_BLOCK), ""), [""])):
        if "\0" in block:
            raise not_utf8(path)
        yield block if following else block.removesuffix("\n")


def _tokens(blocks: Iterator[str], tokenizer: Tokenizer) -> Iterator[int]:
    """A token belongs to the block in which it starts."""
    before = ""
    for block, after in pairwise(chain(filter(None, blocks), [""])):
        encoded = tokenizer.encode(before + block + after[:_MARGIN], add_special_tokens=False)
        # A tokenizer that trims offsets starts trailing spaces at the very end.
        end = len(before) + len(block) + (not after)
        for token, (start, _) in zip(encoded.ids, encoded.offsets, strict=True):
            if len(before) <= start < end:
                yield token
        before = block[-_MARGIN:]
