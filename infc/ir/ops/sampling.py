"""The definition of the `sample` op, which both back ends follow."""

import numpy as np

from infc.artifact.step import SamplingMetadata

NOT_FINITE = -1
"""The token sampled from logits that hold a NaN or an infinity."""


def uniforms(key: tuple[int, int], count: int) -> np.ndarray:
    """One number strictly between 0 and 1 for each token, from two rounds of MurmurHash3's finaliser."""
    bits: np.ndarray = np.arange(count, dtype=np.uint32)
    for word in key:
        bits = bits ^ np.uint32(word)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits = bits ^ bits >> 16
    return ((bits >> 9) + 0.5) / 2**23


def kept_weights(logits: np.ndarray, how: SamplingMetadata) -> np.ndarray:
    """Each token's probability relative to the likeliest, or 0 once top-k, top-p or min-p drops it."""
    weights = np.exp((logits.astype(np.float64) - logits.max()) / how.temperature)
    ranked = np.sort(weights)[::-1]
    if 0 < how.top_k < len(ranked):
        ranked = ranked[ranked >= ranked[how.top_k - 1]]
    if how.top_p < 1:
        ranked = ranked[: np.searchsorted(ranked.cumsum(), how.top_p * ranked.sum()) + 1]
    return np.where(weights >= max(ranked[-1], how.min_p), weights, 0)


def sample(logits: np.ndarray, how: SamplingMetadata) -> int:
    if not np.isfinite(logits).all():
        return NOT_FINITE
    logits, seen = logits.copy(), logits[how.adjusted]
    logits[how.adjusted] = np.where(seen > 0, seen / how.penalties, seen * how.penalties) + how.biases
    if how.mask is not None:
        logits[np.unpackbits(how.mask.view(np.uint8), count=len(logits), bitorder="little") == 0] = -np.inf
    if how.temperature == 0:
        return int(logits.argmax())
    # Gumbel-max without the outer logarithm.
    return int((kept_weights(logits, how) / -np.log(uniforms(how.key, len(logits)))).argmax())
