"""Takes other programs' quantised tensors apart, into the fields of a format that holds them exactly."""

from infc.weights.encodings import gguf_blocks, nbits, safetensors
from infc.weights.encodings.base import Encoding

ENCODINGS: dict[str, Encoding] = gguf_blocks.ENCODINGS | nbits.ENCODINGS | safetensors.ENCODINGS
