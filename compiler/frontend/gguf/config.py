"""Turns a GGUF file's metadata into the settings of a transformers config.

transformers' own table drops rope scaling and head widths, and reads a model with experts as a dense one.
"""

import math
from dataclasses import dataclass
from typing import Any

from infc.compiler.frontend.gguf.families import family_config, unused_kv_tensors
from infc.compiler.frontend.gguf.hyperparameters import EMBEDDING, Hyperparameters, read_hyperparameters
from infc.compiler.frontend.gguf.model import GgufModel

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_PARTLY_ROTATED = "phi3", "qwen3next", "qwen35", "qwen35moe"
_GPT_OSS = "gpt-oss", 150_000, 32, 4096
"""The published models' YaRN, whose range is not rounded, though their first files do not say so."""
_UNROTATED = 1e20
"""Dividing a frequency by this much is how a file says that its pair is not rotated."""


@dataclass(frozen=True)
class GgufConfig:
    settings: dict[str, Any]
    """As config.json would have them. Their model type is whichever has the file's biases and windows."""
    unused_prefixes: tuple[str, ...] = ()
    """Of the tensors that belong in the file, and yet are no parameters of the model."""


def read_gguf_config(model: GgufModel) -> GgufConfig:
    """Check a file's metadata, and choose the transformers model that computes what it describes."""
    hparams, architecture = read_hyperparameters(model), model.architecture
    if (epsilon := hparams.epsilon if architecture == "gpt2" else hparams.rms_epsilon) is None:
        key = "layer_norm_epsilon" if architecture == "gpt2" else "layer_norm_rms_epsilon"
        hparams.mismatch(f"lacks {architecture}.attention.{key}")
    settings: dict[str, Any] = {
        "vocab_size": model.tensors[EMBEDDING].shape[0],
        "hidden_size": hparams.embedding_length,
        "num_hidden_layers": hparams.layers,
        "num_attention_heads": hparams.heads,
        "max_position_embeddings": hparams.context_length,
        "tie_word_embeddings": "output.weight" not in model.tensors,
    } | dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    if architecture == "gpt2":
        hparams.refuse_unsupported_keys(settings)
        own = {"n_inner": hparams.feed_forward_lengths[0], "layer_norm_epsilon": epsilon}
        return GgufConfig(settings | own | {"model_type": "gpt2"})
    if (hparams.value_length or hparams.head_width) != hparams.head_width:
        hparams.refuse("has keys and values of different widths")
    settings |= {
        "intermediate_size": hparams.feed_forward_lengths[0] or hparams.expert_length,
        "num_key_value_heads": hparams.kv_heads[0] or hparams.heads,
        "head_dim": hparams.head_width,
        "rms_norm_eps": epsilon,
        "rope_parameters": _rope_parameters(hparams),
    }
    if architecture == "phi3":
        trained = settings["rope_parameters"].get("original_max_position_embeddings", hparams.context_length)
        settings["original_max_position_embeddings"] = trained
    settings |= family_config(hparams, settings)
    hparams.refuse_unsupported_keys(settings)
    drafts = (f"blk.{layer}." for layer in range(hparams.layers, hparams.block_count))
    return GgufConfig(settings, (*ROPE_TENSORS, *drafts, *unused_kv_tensors(settings)))


def _rope_parameters(hparams: Hyperparameters) -> dict[str, Any]:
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
        is_gpt_oss = (architecture, hparams.theta, factor, trained) == _GPT_OSS
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": trained,
            # For these architectures llama.cpp ignores yarn_attn_factor, which has had two meanings.
            "attention_factor": hparams.gain * (1 + 0.1 * math.log(max(factor, 1))),
            "beta_fast": hparams.beta_fast,
            "beta_slow": hparams.beta_slow,
            "truncate": not is_gpt_oss if hparams.truncates is None else hparams.truncates,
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
