"""Decodes the text files that users write."""

from pathlib import Path

TEXT_ENCODING = "utf-8-sig"
"""UTF-8, with or without the byte order mark that editors on Windows add."""


def decode_text(source: bytes | Path, max_characters: int = -1) -> str:
    """The text of some bytes, or of the start of a file, whose line ends become Unix ones.

    Raises `UnicodeError` for anything but UTF-8 text. That includes NUL bytes, which mark UTF-16 and binary data.
    """
    if isinstance(source, Path):
        with source.open(encoding=TEXT_ENCODING) as file:
            text = file.read(max_characters)
    else:
        text = source.decode(TEXT_ENCODING)
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    return text
