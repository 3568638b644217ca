"""Turns a GGUF file's metadata into the settings of a transformers config.

transformers' own table drops rope scaling and head widths, and reads a model with experts as a dense one.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from infc.compiler.frontend.gguf.gemma import gemma_config, unused_kv_tensors
from infc.compiler.frontend.gguf.hyperparameters import (
    ARCHITECTURES,
    UNEVEN,
    Hyperparameters,
    MetadataGroup,
    Size,
    refuse,
    refuse_unsupported_keys,
)
from infc.compiler.frontend.gguf.model import GgufModel
from infc.errors import InfcError

EMBEDDING = "token_embd.weight"
_WITH_EXPERTS = "qwen3moe", "qwen3next", "qwen35moe", "gpt-oss"
_MAY_HAVE_EXPERTS = "llama", "gemma4"
HYBRIDS = {"qwen3next": "qwen3_next", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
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
    if problem := model.side_file_problem():
        raise InfcError(problem)
    if (architecture := model.architecture) not in ARCHITECTURES:
        refuse(model, f"has the architecture {architecture[:80]!r}")
    if "prism.hadamard.version" in model.metadata:
        refuse(model, "has weights with a Hadamard transform folded in")
    hparams = model.section(architecture, Hyperparameters, model=model)
    _check_sizes(hparams)
    _check_experts(hparams)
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
        refuse_unsupported_keys(hparams, settings)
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
        settings["original_max_position_embeddings"] = settings["rope_parameters"].get(
            "original_max_position_embeddings", hparams.context_length
        )
    settings |= _family(hparams, settings)
    refuse_unsupported_keys(hparams, settings)
    drafts = (f"blk.{layer}." for layer in range(hparams.layers, hparams.block_count))
    return GgufConfig(settings, (*ROPE_TENSORS, *drafts, *unused_kv_tensors(settings)))


def _check_sizes(hparams: Hyperparameters) -> None:
    tensors, architecture = hparams.model.tensors, hparams.model.architecture
    if not hparams.causal:
        hparams.refuse("has attention that is not causal")
    if EMBEDDING not in tensors or tensors[EMBEDDING].shape[1:] != (hparams.embedding_length,):
        hparams.mismatch(f"lacks the tensor {EMBEDDING} with {hparams.embedding_length} columns")
    if not 0 < hparams.layers >= hparams.draft_layers:
        hparams.mismatch(f"declares {hparams.draft_layers} of its {hparams.block_count} layers to be drafts")
    layers = {match[0] for name in tensors if (match := re.match(r"blk\.\d+\.", name))}
    if len(layers) < hparams.layers:
        hparams.mismatch(f"declares {hparams.layers} layers, and has tensors for {len(layers)}")
    is_uneven = len(set(hparams.feed_forward_lengths)) > 1 or len(set(hparams.kv_heads)) > 1
    if is_uneven and architecture != "gemma4":
        hparams.mismatch(f"has unusable {architecture} metadata: {UNEVEN}")
    if not hparams.head_width or any(hparams.heads % (count or hparams.heads) for count in hparams.kv_heads):
        hparams.mismatch("has head counts that do not fit each other or its width")
    if not hparams.feed_forward_lengths[0] and architecture not in _WITH_EXPERTS:
        hparams.mismatch(f"lacks {architecture}.feed_forward_length")


def _check_experts(hparams: Hyperparameters) -> None:
    architecture = hparams.model.architecture
    if not hparams.experts and architecture not in _WITH_EXPERTS:
        return
    if architecture not in _WITH_EXPERTS + _MAY_HAVE_EXPERTS:
        hparams.refuse(f"is a {architecture} model with {hparams.experts} experts")
    if not 0 < hparams.experts_used <= hparams.experts:
        hparams.mismatch(f"chooses {hparams.experts_used} of its {hparams.experts} experts")
    if not hparams.expert_length and architecture != "llama":
        hparams.mismatch(f"lacks {architecture}.expert_feed_forward_length")
    if architecture in HYBRIDS and not (hparams.shared_expert_length or hparams.feed_forward_lengths[0]):
        hparams.mismatch(f"lacks {architecture}.expert_shared_feed_forward_length")


def _family(hparams: Hyperparameters, common: dict[str, Any]) -> dict[str, Any]:
    """The model type, and the settings that only its family has."""
    architecture = hparams.model.architecture
    if architecture.startswith("gemma"):
        return gemma_config(hparams, common)
    if architecture in HYBRIDS:
        return _hybrid_config(hparams) | (_qwen_experts(hparams) if hparams.experts else {})
    if architecture == "qwen3moe":
        own = {"model_type": "qwen3_moe", "attention_bias": _has_bias(hparams, "attn_q", "attn_qkv")}
        return own | _qwen_experts(hparams)
    if not hparams.experts:
        return _dense(hparams)
    experts = {"num_local_experts": hparams.experts, "num_experts_per_tok": hparams.experts_used}
    if architecture == "llama":
        if hparams.window and "full_attention" in hparams.windows([True], hparams.window):
            hparams.refuse("has experts, and a sliding window in only some of its layers")
        return experts | {"model_type": "mixtral", "sliding_window": hparams.window or None}
    if not hparams.window:
        hparams.mismatch(f"lacks {architecture}.attention.sliding_window")
    return experts | {
        "model_type": "gpt_oss",
        "intermediate_size": hparams.expert_length,
        "sliding_window": hparams.window,
        "layer_types": hparams.windows(2, hparams.window),
    }


def _qwen_experts(hparams: Hyperparameters) -> dict[str, Any]:
    return {
        "num_experts": hparams.experts,
        "num_experts_per_tok": hparams.experts_used,
        "moe_intermediate_size": hparams.expert_length,
        "shared_expert_intermediate_size": hparams.shared_expert_length or hparams.feed_forward_lengths[0],
        "norm_topk_prob": True,
    }


def _has_bias(hparams: Hyperparameters, *matrices: str) -> bool:
    return any(f"blk.0.{matrix}.bias" in hparams.model.tensors for matrix in matrices)


def _dense(hparams: Hyperparameters) -> dict[str, Any]:
    architecture = hparams.model.architecture
    query_bias, feed_forward_bias = _has_bias(hparams, "attn_q", "attn_qkv"), _has_bias(hparams, "ffn_down")
    window, kinds = hparams.window or None, hparams.windows([True], hparams.window)
    by_layer = {"use_sliding_window": bool(window), "sliding_window": window, "layer_types": kinds}
    if architecture == "qwen3":
        return {"model_type": "qwen3", "attention_bias": query_bias} | by_layer
    if architecture != "phi3" and query_bias and not _has_bias(hparams, "attn_output"):
        return {"model_type": "qwen2"} | by_layer
    if window and (query_bias or feed_forward_bias or "full_attention" in kinds):
        hparams.refuse(f"is a {architecture} model with a sliding window and biases or layers without one")
    if architecture == "phi3" or window:
        return {"model_type": "phi3" if architecture == "phi3" else "mistral", "sliding_window": window}
    return {"model_type": "llama", "attention_bias": query_bias, "mlp_bias": feed_forward_bias}


class _DeltaNetKeys(MetadataGroup):
    taps: Size = Field(alias="ssm.conv_kernel")
    key_width: Size = Field(alias="ssm.state_size")
    key_heads: Size = Field(alias="ssm.group_count")
    value_heads: Size = Field(alias="ssm.time_step_rank")
    values: Size = Field(alias="ssm.inner_size")
    recurrent: list[bool] | None = Field(None, alias="attention.recurrent_layers")
    period: Size = Field(4, alias="full_attention_interval")


def _hybrid_config(hparams: Hyperparameters) -> dict[str, Any]:
    """The settings of Qwen3-Next and Qwen3.5, most of whose layers are Gated DeltaNets."""
    model, architecture = hparams.model, hparams.model.architecture
    own = model.section(architecture, _DeltaNetKeys)
    if own.value_heads % own.key_heads or own.values % own.value_heads:
        hparams.mismatch("has counts of recurrent heads that do not fit each other or ssm.inner_size")
    pattern = own.recurrent or own.period
    is_apart = architecture == "qwen3next" and not _can_be_joined(model)
    return {
        # Qwen3.5's layer is Qwen3-Next's with its projections apart, so that each can keep its own type.
        "model_type": HYBRIDS["qwen35moe" if is_apart else architecture],
        "layer_types": hparams.layer_types("attention.recurrent_layers", pattern, "linear_attention"),
        "linear_conv_kernel_dim": own.taps,
        "linear_key_head_dim": own.key_width,
        "linear_value_head_dim": own.values // own.value_heads,
        "linear_num_key_heads": own.key_heads,
        "linear_num_value_heads": own.value_heads,
    }


def _can_be_joined(model: GgufModel) -> bool:
    """Whether one format holds both halves of every input projection. In NVFP4 each has a scale of its own."""
    gates = (tensor for name, tensor in model.tensors.items() if name.endswith(".attn_gate.weight"))
    pairs = ((gate, model.tensors.get(gate.name.replace("attn_gate", "attn_qkv"), gate)) for gate in gates)
    return all(gate.kind == rest.kind != "NVFP4" for gate, rest in pairs)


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
