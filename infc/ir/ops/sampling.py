"""The op that chooses the next token from a row of logits."""

import numpy as np

from infc.artifact.step import SamplingMetadata
from infc.ir.graph import SAMPLES, Attributes, Op, Type
from infc.ir.ops.base import EvalContext, OpDef, register, require

NOT_FINITE = -1
"""The token sampled from logits that hold a NaN or an infinity."""


@register("sample")
class SampleOp(OpDef):
    def infer_type(self, attributes: Attributes, logits: Type) -> Type:
        require(logits.axis == SAMPLES and len(logits.shape) == 1, "sample takes sampled logits")
        return Type("i32", (), SAMPLES)

    def evaluate(self, op: Op, context: EvalContext, logits: np.ndarray) -> np.ndarray:
        return np.array(list(map(sample, logits, context.step.samplings)), np.int32)


def uniforms(key: tuple[int, int], count: int) -> np.ndarray:
    """One number strictly between 0 and 1 for each token, from two rounds of MurmurHash3's finaliser."""
    bits: np.ndarray = np.arange(count, dtype=np.uint32)
    for word in key:
        bits = bits ^ np.uint32(word)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits = bits ^ bits >> 16
    return ((bits >> 9) + 0.5) / 2**23


def kept_weights(logits: np.ndarray, sampling: SamplingMetadata) -> np.ndarray:
    """Each token's probability relative to the likeliest, or 0 once top-k, top-p or min-p drops it."""
    weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    ranked = np.sort(weights)[::-1]
    if 0 < sampling.top_k < len(ranked):
        ranked = ranked[ranked >= ranked[sampling.top_k - 1]]
    if sampling.top_p < 1:
        ranked = ranked[: np.searchsorted(ranked.cumsum(), sampling.top_p * ranked.sum()) + 1]
    return np.where(weights >= max(ranked[-1], sampling.min_p), weights, 0)


def sample(logits: np.ndarray, sampling: SamplingMetadata) -> int:
    if not np.isfinite(logits).all():
        return NOT_FINITE
    logits, seen = logits.copy(), logits[sampling.adjusted]
    penalized = np.where(seen > 0, seen / sampling.penalties, seen * sampling.penalties)
    logits[sampling.adjusted] = penalized + sampling.biases
    if sampling.mask is not None:
        allowed = np.unpackbits(sampling.mask.view(np.uint8), count=len(logits), bitorder="little")
        logits[allowed == 0] = -np.inf
    if sampling.temperature == 0:
        return int(logits.argmax())
    # Gumbel-max without the outer logarithm.
    return int((kept_weights(logits, sampling) / -np.log(uniforms(sampling.key, len(logits)))).argmax())
