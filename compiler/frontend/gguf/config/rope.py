"""A GGUF model's rotary embedding, as transformers' `rope_parameters`."""

import math
from typing import Any

from infc.compiler.frontend.gguf.config.hyperparameters import Hyperparameters

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_PARTLY_ROTATED = "phi3", "qwen3next", "qwen35", "qwen35moe"
_GPT_OSS = "gpt-oss", 150_000, 32, 4096
"""The published models' YaRN, whose range is not rounded, though their first files do not say so."""
_UNROTATED = 1e20
"""Dividing a frequency by this much is how a file says that its pair is not rotated."""


def rope_parameters(hparams: Hyperparameters) -> dict[str, Any]:
    architecture = hparams.model.architecture
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": hparams.theta}
    if (rotated := hparams.rotated or hparams.head_width) != hparams.head_width:
        if architecture not in _PARTLY_ROTATED or rotated > hparams.head_width or rotated % 2:
            hparams.refuse(f"rotates {rotated} of each head's {hparams.head_width} numbers")
        # transformers rounds the product down.
        rope["partial_rotary_factor"] = (rotated + 0.5) / hparams.head_width
    elif architecture in _PARTLY_ROTATED:
        rope["partial_rotary_factor"] = 1.0
    factor = (hparams.factor or hparams.old_factor or 1.0) if hparams.scaling != "none" else 1.0
    trained = hparams.trained or hparams.context_length
    fixed, short, long = vectors = [hparams.model.vector(name) for name in ROPE_TENSORS]
    for name, vector in zip(ROPE_TENSORS, vectors, strict=True):
        if vector and (len(vector) != rotated // 2 or not all(0 < each < math.inf for each in vector)):
            hparams.mismatch(f"should have {rotated // 2} positive numbers in {name}")
    if bool(short) != bool(long) or (fixed and short) or (hparams.scaling == "longrope" and not any(vectors)):
        hparams.mismatch(f"should have either {ROPE_TENSORS[0]} or both {' and '.join(ROPE_TENSORS[1:])}")
    if hparams.scaling == "yarn" and factor != 1:
        if any(vectors) or hparams.yarn_log_multiplier or architecture in ("phi3", "gemma4"):
            hparams.refuse("has a variant of YaRN scaling")
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": trained,
            # For these architectures llama.cpp ignores yarn_attn_factor, which has had two meanings.
            "attention_factor": hparams.gain * (1 + 0.1 * math.log(max(factor, 1))),
            "beta_fast": hparams.beta_fast,
            "beta_slow": hparams.beta_slow,
            "truncate": (architecture, hparams.theta, factor, trained) != _GPT_OSS
            if hparams.truncates is None
            else hparams.truncates,
        }
    if architecture == "gemma4":
        return rope | _proportional(hparams, fixed) | ({"factor": factor} if factor != 1 else {})
    if not any(vectors) and hparams.gain == 1 and (factor == 1 or architecture != "phi3"):
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    # Llama 3 scaling divides each frequency by a factor, as longrope does with two equal tables.
    fixed, trained = fixed or [1.0] * (rotated // 2), trained if long else hparams.context_length
    return rope | {
        "rope_type": "longrope",
        "short_factor": [factor * each for each in short or fixed],
        "long_factor": [factor * each for each in long or fixed],
        "factor": max(1.0, hparams.context_length / trained),
        "original_max_position_embeddings": trained,
        "attention_factor": hparams.gain,
    }


def _proportional(hparams: Hyperparameters, divisors: list[float] | None) -> dict[str, Any]:
    """The settings of Gemma 4's global layers, which rotate only their fastest pairs."""
    if not divisors:
        hparams.mismatch(f"lacks the tensor {ROPE_TENSORS[0]}")
    pairs = divisors.count(1)
    if hparams.gain != 1 or not all(each > _UNROTATED for each in divisors[pairs:]):
        hparams.refuse(f"scales its rotary embedding with {ROPE_TENSORS[0]}")
    share = min(1.0, (2 * pairs + 0.5) / hparams.head_width)
    return {"rope_type": "proportional", "partial_rotary_factor": share}
