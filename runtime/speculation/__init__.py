"""Speculative decoding. A draft token counts only if it equals the token that the model samples there."""
