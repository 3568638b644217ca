"""`--ngram-corpus`: files and source trees, tokenised and indexed once, then mapped from the cache."""

import hashlib
import logging
import os
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from infc.artifact.reader import Artifact
from infc.build_cache.check_cache import cache_folder
from infc.errors import InfcError
from infc.files.mappings import MappedFile
from infc.runtime.config import PathLike
from infc.runtime.speculation.ngram_index import BREAK, NgramIndex, table_size
from infc.tokenizer.codec import TextCodec
from infc.utils.paths import resolved, user_path
from infc.utils.progress import Progress
from infc.utils.sizes import format_size
from infc.utils.text import decode_text

VERSION = 1
"""An index is one .npy file of int32: the number of tokens, the tokens, and the hash table."""
MAX_BYTES = 64 << 20
_MAX_FILE_BYTES = 1 << 20
"""Larger files in a tree are data, or were generated."""
_SKIPPED_FOLDERS = {"node_modules", "__pycache__", "site-packages"}
_PIECE_CHARACTERS = 1 << 16
_MAX_INDEXES = 8


def _list_files(paths: Sequence[PathLike]) -> dict[Path, bool]:
    """Each file of the corpus, and whether it was named itself."""
    files: dict[Path, bool] = {}
    total = 0
    for given in paths:
        root = resolved(user_path(given))
        if not (root.is_file() or root.is_dir()):
            raise InfcError(f"--ngram-corpus {given} is not a file or a folder. Check the path.")
        for file in _text_files(root) if root.is_dir() else [root]:
            total += file.stat().st_size * (file not in files)
            files[file] = files.get(file) or file == root
            if total > MAX_BYTES:
                raise InfcError(
                    f"--ngram-corpus has over {format_size(MAX_BYTES)} of text. Name the parts that answers resemble."
                )
    return files


def _text_files(root: Path) -> Iterator[Path]:
    # The walk passes over a folder that cannot be read, which is wrong for the one that was named.
    os.scandir(root).close()
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _SKIPPED_FOLDERS)
        for file in (Path(folder, name) for name in sorted(names) if name[0] != "."):
            with suppress(OSError):
                if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES:
                    with file.open("rb") as opened:
                        is_text = b"\0" not in opened.read(1024)
                    if is_text:
                        yield file


def open_corpus(paths: Sequence[PathLike], artifact: Artifact, progress: Progress) -> NgramIndex:
    files, codec, vocabulary = _list_files(paths), TextCodec(artifact), artifact.manifest.model.vocabulary
    if not (fingerprint := codec.fingerprint):
        raise InfcError("--ngram-corpus needs a tokenizer, and this artifact has none. Leave it out.")
    states = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    name = hashlib.sha256(ascii((fingerprint, vocabulary, states)).encode()).hexdigest()
    path = cache_folder() / f"ngrams-v{VERSION}" / f"{name}.npy"
    with suppress(OSError, ValueError, EOFError, IndexError):
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            _, _, dtype = np.lib.format.read_array_header_1_0(file)
            stored = np.frombuffer(MappedFile.of(file.fileno(), path), dtype, offset=file.tell())
        count = int(stored[0])
        tokens, table = stored[1 : 1 + count], stored[1 + count :]
        # A draft goes to the device, so even a damaged index must hold no token that the model lacks.
        are_known = BREAK <= tokens.min() <= tokens.max() < vocabulary
        if stored.dtype == np.int32 and len(table) == table_size(count) and are_known:
            return NgramIndex(tokens.data, table)
    index = NgramIndex(_tokenize(files, codec, vocabulary, progress))
    index.update()
    # With no writable cache, the corpus is just indexed again next time.
    with suppress(OSError):
        _store(path, index)
    return index


def _tokenize(files: dict[Path, bool], codec: TextCodec, vocabulary: int, progress: Progress) -> "array[int]":
    tokens, skipped = array("i"), 0
    for done, (file, named) in enumerate(files.items(), 1):
        try:
            text = decode_text(file)
        except UnicodeError:
            if named:
                raise InfcError(f"--ngram-corpus {file} is not UTF-8 text. Save it as UTF-8.") from None
            skipped += 1
        else:
            for piece in _pieces(text):
                tokens.extend(token if token < vocabulary else BREAK for token in codec.encode(piece, False))
            tokens.append(BREAK)
        progress("Indexing the corpus", done, len(files))
    if len(tokens) <= len(files) - skipped:
        raise InfcError("--ngram-corpus holds no UTF-8 text. Name text files, or a folder of them.")
    if skipped:
        logging.getLogger("infc").warning(
            "Left out of the corpus: %d files that are not UTF-8 text.", skipped
        )
    return tokens


def _pieces(text: str) -> Iterator[str]:
    """The tokenizer takes a hundred times a text's size in memory."""
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        end = (text.rfind("\n", start, end) + 1 or end) if end < len(text) else end
        yield text[start:end]
        start = end


def _store(path: Path, index: NgramIndex) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    for old in sorted(path.parent.iterdir(), key=lambda file: file.stat().st_mtime)[: 1 - _MAX_INDEXES]:
        old.unlink()
    with tempfile.TemporaryDirectory(dir=path.parent.parent) as folder:
        written = Path(folder, path.name)
        np.save(written, np.concatenate([[len(index.text)], index.text, index.table], dtype=np.int32))
        written.replace(path)
