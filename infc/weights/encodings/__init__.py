"""Takes other programs' quantised tensors apart, into the fields of a format that holds them exactly."""

from infc.weights.encodings import gguf_blocks, nbits, safetensors

ENCODINGS = gguf_blocks.ENCODINGS | nbits.ENCODINGS | safetensors.ENCODINGS
