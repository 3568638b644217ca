import numpy as np
import pytest
import torch
import transformers

from infc.artifact.step import SamplingMetadata
from infc.ir.ops.sampling import kept_weights, sample, uniforms


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(7, 1, 0), (0, 0.8, 0), (0, 1, 0.1), (30, 0.6, 0.2), (1, 0.01, 1)]
)
def test_filters_keep_what_transformers_keeps(top_k, top_p, min_p):
    logits = np.random.default_rng(top_k).normal(0, 2, 200).astype(np.float32)
    scores = torch.tensor(logits)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(top_k or 200),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    weights = kept_weights(logits, SamplingMetadata(0.8, top_k, top_p, min_p))
    np.testing.assert_allclose(weights / weights.sum(), scores.softmax(-1)[0], rtol=1e-4)


def test_tokens_are_drawn_in_proportion_to_their_probability():
    shares, draws = np.array([0.5, 0.25, 0.15, 0.07, 0.03]), 6000
    keys = np.random.default_rng(0).integers(0, 2**32, (draws, 2)).tolist()
    counts = np.bincount(
        [sample(np.log(shares).astype(np.float32), SamplingMetadata(1.0, key=tuple(key))) for key in keys]
    )
    # The 99.9th percentile of chi-squared with four degrees of freedom.
    assert ((counts - draws * shares) ** 2 / (draws * shares)).sum() < 18.47


def test_noise_stays_strictly_between_zero_and_one_in_fp32():
    noise = uniforms((3, 4), 1 << 24).astype(np.float32)
    assert 0 < noise.min() < 1e-6 and 1 - 1e-6 < noise.max() < 1
