"""The KV cache's number formats and page layout.

Keys and values are separate caches. A page holds codes as [head][token][width], then, in the one-byte
formats, one fp32 scale for each [head][token]. The CPU keeps keys as [head][width][token] instead.
"""

from dataclasses import dataclass

import numpy as np

from infc.formats.dtypes import numpy_type

PAGE_TOKENS = 16
LARGEST_VALUE = 65504.0
"""Every format saturates here, so that a cached value can always enter an fp16 dot."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class CacheFormat:
    """The number type of cached keys or values, with a scale for each head of a token if it has one byte."""

    name: str
    code_bytes: int
    largest_code: int = 0
    """The code of a head's largest value, or 0 for a format without scales."""

    @property
    def unit(self) -> int:
        """What kernels must multiply a code by, since they read fp8's bits as those of an fp16."""
        return 256 if self.name == "fp8" else 1

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Codes and scales for values shaped [..., width]."""
        values = values.clip(-LARGEST_VALUE, LARGEST_VALUE)
        if not self.largest_code:
            return values.astype(numpy_type(self.name)), np.ones(values.shape[:-1], np.float32)
        scales = np.maximum(np.abs(values).max(-1), np.float32(1e-20)) / np.float32(self.largest_code)
        codes = values / scales[..., None]
        return (np.rint(codes) if self.name == "int8" else codes).astype(numpy_type(self.name)), scales

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """The values as they read back."""
        codes, scales = self.encode(values)
        return codes.astype(np.float32) * scales[..., None]


CACHE_FORMATS = {
    "f16": CacheFormat("f16", 2),
    "fp8": CacheFormat("fp8", 1, 448),
    "int8": CacheFormat("int8", 1, 127),
}


@dataclass(frozen=True)
class PageLayout:
    """Converts between values and the bytes of pages, as the reference for kernels."""

    format: CacheFormat
    heads: int
    width: int
    transposed: bool = False

    @property
    def head_bytes(self) -> int:
        """The codes of one head in a page."""
        return PAGE_TOKENS * self.width * self.format.code_bytes

    @property
    def code_bytes(self) -> int:
        return self.heads * self.head_bytes

    @property
    def page_bytes(self) -> int:
        return self.code_bytes + (4 * self.heads * PAGE_TOKENS if self.format.largest_code else 0)

    def write(self, values: np.ndarray) -> np.ndarray:
        """Page bytes for values shaped [slot, head, width]."""
        codes, scales = self.format.encode(values.reshape(-1, PAGE_TOKENS, self.heads, self.width))
        parts = codes.transpose((0, 2, 3, 1) if self.transposed else (0, 2, 1, 3)), scales.swapaxes(1, 2)
        pages = [np.ascontiguousarray(part).reshape(len(codes), -1).view("u1") for part in parts]
        return np.ascontiguousarray(np.concatenate(pages, axis=1)[:, : self.page_bytes])

    def read(self, data: np.ndarray) -> np.ndarray:
        """Values shaped [slot, head, width] from page bytes."""
        pages = data.reshape(-1, self.page_bytes)
        codes = pages[:, : self.code_bytes].copy().view(numpy_type(self.format.name)).astype(np.float32)
        if self.transposed:
            codes = codes.reshape(-1, self.heads, self.width, PAGE_TOKENS).swapaxes(2, 3)
        values = codes.reshape(-1, self.heads, PAGE_TOKENS, self.width)
        if self.format.largest_code:
            values = values * pages[:, self.code_bytes :].copy().view("f4").reshape(*values.shape[:3], 1)
        return values.swapaxes(1, 2).reshape(-1, self.heads, self.width)
