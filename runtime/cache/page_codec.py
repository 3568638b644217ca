"""The format of the disk tier's files: one page in each, checksummed or encrypted."""

import hashlib
import os
import zlib
from typing import Protocol

import numpy as np

VERSION = 1
_MAGIC = b"infc-kv" + bytes([VERSION])
_NONCE_BYTES = 12


class PageCodec(Protocol):
    """Turns a page into a file and back."""

    overhead: int
    secret: bytes
    """Goes into every key, so that file names say nothing to someone who guesses a prompt."""

    def encode(self, key: bytes, page: np.ndarray) -> list[bytes | memoryview]:
        """The pieces of a file."""

    def decode(self, key: bytes, file: memoryview) -> bytes | memoryview | None:
        """The page, or None if the file is not exactly what was written for this key."""


class ChecksumCodec:
    """Its files hold the magic, a CRC-32 of the key and the page, and the page."""

    overhead, secret = len(_MAGIC) + 4, b""

    def _header(self, key: bytes, page: memoryview) -> bytes:
        return _MAGIC + zlib.crc32(page, zlib.crc32(key)).to_bytes(4, "little")

    def encode(self, key: bytes, page: np.ndarray) -> list[bytes | memoryview]:
        return [self._header(key, page.data), page.data]

    def decode(self, key: bytes, file: memoryview) -> memoryview | None:
        page = file[self.overhead :]
        return page if file[: self.overhead] == self._header(key, page) else None


class EncryptedCodec:
    """Its files hold the magic, a nonce, and the page under AES-256-GCM, which also covers the magic and the key."""

    overhead = len(_MAGIC) + _NONCE_BYTES + 16

    def __init__(self, passphrase: bytes, salt: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        derived = hashlib.scrypt(passphrase, salt=salt, n=2**14, r=8, p=1, dklen=64)
        self._cipher, self.secret = AESGCM(derived[:32]), derived[32:]

    def encode(self, key: bytes, page: np.ndarray) -> list[bytes | memoryview]:
        nonce = os.urandom(_NONCE_BYTES)
        return [_MAGIC + nonce, self._cipher.encrypt(nonce, page.data, _MAGIC + key)]

    def decode(self, key: bytes, file: memoryview) -> bytes | None:
        from cryptography.exceptions import InvalidTag

        start = len(_MAGIC) + _NONCE_BYTES
        try:
            return self._cipher.decrypt(
                file[len(_MAGIC) : start], file[start:], bytes(file[: len(_MAGIC)]) + key
            )
        except InvalidTag:
            return None
