"""Computes the logprobs of a token and of its top alternatives, from a row of raw logits."""

import numpy as np

from infc.runtime.requests.outputs import TokenLogprob
from infc.tokenizer.codec import TextCodec


def logprob_of(token: int, logits: np.ndarray, alternatives: int, codec: TextCodec) -> TokenLogprob:
    peak = float(logits.max())
    offset = peak + float(np.log(np.exp(logits.astype(np.float64) - peak).sum()))
    best: list[int] = []
    if (count := min(alternatives, len(logits))) == 1:
        best = [int(logits.argmax())]
    elif count:
        best = sorted(
            np.argpartition(logits, -count)[-count:].tolist(), key=lambda each: (-logits[each], each)
        )
    top = tuple(TokenLogprob(each, codec.token_text(each), float(logits[each]) - offset) for each in best)
    return TokenLogprob(token, codec.token_text(token), float(logits[token]) - offset, top)
