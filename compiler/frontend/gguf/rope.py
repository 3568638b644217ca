"""Turns a file's rotary keys and tensors into transformers' `rope_parameters`."""

import math

from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, Settings

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"


def whole_rope(hparams: Hyperparameters) -> Settings:
    """For a model that can only rotate all of a head."""
    if _rotated(hparams) != hparams.head_width:
        hparams.refuse(f"rotates {hparams.rotated} of each head's {hparams.head_width} numbers")
    rope = {"rope_type": "default", "rope_theta": hparams.theta}
    return rope | _scaling(hparams)


def partial_rope(hparams: Hyperparameters) -> Settings:
    """For a model that rotates the start of each head."""
    if (rotated := _rotated(hparams)) > hparams.head_width or rotated % 2:
        hparams.refuse(f"rotates {rotated} of each head's {hparams.head_width} numbers")
    # transformers rounds the product down.
    share = min(1.0, (rotated + 0.5) / hparams.head_width)
    rope = {"rope_type": "default", "rope_theta": hparams.theta, "partial_rotary_factor": share}
    return rope | _scaling(hparams)


def by_layer_type(hparams: Hyperparameters, rope: Settings, window_theta: float) -> Settings:
    """For a model that scales only the layers without a window."""
    if not rope.get("truncate", True):
        # transformers reads that setting only where all layers rotate alike.
        hparams.refuse("has rope.scaling.yarn_truncate = False and two kinds of rotary embedding")
    sliding = {"rope_type": "default", "rope_theta": window_theta}
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": rope}}


def scaling_factor(hparams: Hyperparameters) -> float:
    return (hparams.factor or hparams.old_factor or 1.0) if hparams.scaling != "none" else 1.0


def yarn_mscale(factor: float, weight: float = 1) -> float:
    """What YaRN multiplies queries and keys by."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rope_tables(hparams: Hyperparameters) -> list[list[float] | None]:
    """The divisors of the frequencies that each of `ROPE_TENSORS` holds."""
    fixed, short, long = tables = [hparams.model.vector(name) for name in ROPE_TENSORS]
    pairs = _rotated(hparams) // 2
    for name, table in zip(ROPE_TENSORS, tables, strict=True):
        if table and (len(table) != pairs or not all(0 < each < math.inf for each in table)):
            hparams.mismatch(f"should have {pairs} positive numbers in {name}")
    if bool(short) != bool(long) or (fixed and short) or (hparams.scaling == "longrope" and not any(tables)):
        hparams.mismatch(f"should have either {ROPE_TENSORS[0]} or both {' and '.join(ROPE_TENSORS[1:])}")
    return tables


def longrope(hparams: Hyperparameters) -> Settings:
    """Any scaling but YaRN. Llama 3's divides each frequency by a factor, as longrope does with two equal tables."""
    (fixed, short, long), factor = rope_tables(hparams), scaling_factor(hparams)
    trained = (long and hparams.trained) or hparams.context_length
    fixed = fixed or [1.0] * (_rotated(hparams) // 2)
    return {
        "rope_type": "longrope",
        "short_factor": [factor * each for each in short or fixed],
        "long_factor": [factor * each for each in long or fixed],
        "factor": max(1.0, hparams.context_length / trained),
        "original_max_position_embeddings": trained,
        "attention_factor": hparams.gain,
    }


def _rotated(hparams: Hyperparameters) -> int:
    return hparams.rotated or hparams.head_width


def _scaling(hparams: Hyperparameters) -> Settings:
    has_tables, factor = any(rope_tables(hparams)), scaling_factor(hparams)
    if hparams.scaling == "yarn" and factor != 1:
        if has_tables or hparams.yarn_log_multiplier:
            hparams.refuse("has a variant of YaRN scaling")
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": hparams.trained or hparams.context_length,
            # For these architectures llama.cpp ignores yarn_attn_factor, which has had two meanings.
            "attention_factor": hparams.gain * yarn_mscale(factor),
            "beta_fast": hparams.beta_fast,
            "beta_slow": hparams.beta_slow,
            "truncate": hparams.truncates is not False,
        }
    if has_tables or hparams.gain != 1:
        return longrope(hparams)
    return {} if factor == 1 else {"rope_type": "linear", "factor": factor}
