"""Refuses a file whose metadata contradicts itself, or has keys that its family does not apply."""

import math
import re
from typing import Any

from infc.compiler.frontend.gguf.families.family import GATING, SOFTMAX, SOFTMAX_OF_CHOSEN, Family
from infc.compiler.frontend.gguf.hyperparameters import EMBEDDING, UNEVEN, Hyperparameters, Settings
from infc.compiler.frontend.gguf.model import abbreviate

_FACTORS = (
    *("logit_scale", "residual_scale", "attention.output_scale", "attention.value_scale"),
    *("expert_weights_scale", "expert_group_count", "rope.scaling.alpha", "num_loops"),
)
_SWITCHES = (
    *("attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"),
    *("attn_logit_softcapping", "final_logit_softcapping", "router_logit_softcapping"),
    *("swiglu_clamp_exp", "swiglu_clamp_shexp", "swin_norm", "attention.shared_kv_layers"),
)


def check_sizes(hparams: Hyperparameters, family: Family) -> None:
    tensors = hparams.model.tensors
    if not hparams.causal:
        hparams.refuse("has attention that is not causal")
    if EMBEDDING not in tensors or tensors[EMBEDDING].shape[1:] != (hparams.embedding_length,):
        hparams.mismatch(f"lacks the tensor {EMBEDDING} with {hparams.embedding_length} columns")
    _check_layers(hparams)
    for sizes in hparams.feed_forward_lengths, hparams.kv_heads:
        distinct = set(sizes[: hparams.layers]) - ({0} if family.layers == "hybrid" else set())
        if len(distinct) > 1 and family.layers != "uneven":
            hparams.mismatch(f"has unusable {hparams.model.architecture} metadata: {UNEVEN}")
    if not hparams.head_width or any(hparams.heads % (count or hparams.heads) for count in hparams.kv_heads):
        hparams.mismatch("has head counts that do not fit each other or its width")
    if (hparams.value_length or hparams.head_width) != hparams.head_width and not family.has_latent:
        hparams.refuse("has keys and values of different widths")


def _check_layers(hparams: Hyperparameters) -> None:
    tensors, drafts = hparams.model.tensors, hparams.draft_layers
    if not 0 < hparams.layers >= drafts:
        hparams.mismatch(f"declares {drafts} of its {hparams.block_count} layers to be drafts")
    layers = {match[0] for name in tensors if (match := re.match(r"blk\.\d+\.", name))}
    if len(layers) < hparams.layers:
        hparams.mismatch(f"declares {hparams.layers} layers, and has tensors for {len(layers)}")
    # If block_count left the drafts out, the model's own last layer would be taken for one.
    first = f"blk.{hparams.layers}."
    if drafts and first in layers and not any(name.startswith(f"{first}nextn.") for name in tensors):
        hparams.mismatch(
            f"declares {first[:-1]} to be a draft with nextn_predict_layers, and it has no nextn tensors"
        )


def check_experts(hparams: Hyperparameters, family: Family) -> None:
    if hparams.experts and family.experts == "never":
        hparams.refuse(f"is a {hparams.model.architecture} model with {hparams.experts} experts")
    if (hparams.experts or family.experts == "always") and not 0 < hparams.experts_used <= hparams.experts:
        hparams.mismatch(f"chooses {hparams.experts_used} of its {hparams.experts} experts")


def refuse_unapplied_keys(hparams: Hyperparameters, family: Family, settings: Settings) -> None:
    """Refuse the keys that would change the answers, and that the model of `settings` does not apply.

    Keys of no known meaning are ignored, as llama.cpp ignores them.
    """
    model, architecture = hparams.model, hparams.model.architecture
    stated = []
    for key, harmless in _harmless_values(hparams, family, settings).items():
        value = model.metadata.get(f"{architecture}.{key}", [])
        items = value if isinstance(value, list) else [value]
        if key not in family.applied and not all(_is_among(item, harmless) for item in items):
            stated.append(f"{architecture}.{key} = {value}")
    if stated:
        model.mismatch(
            f"has {abbreviate(stated)}, which infc does not apply to a {architecture} model. Ignoring that would "
            "change its answers"
        )


def _harmless_values(
    hparams: Hyperparameters, family: Family, settings: Settings
) -> dict[str, tuple[Any, ...]]:
    """For each key, the values that say what infc does anyway."""
    values: dict[str, tuple[Any, ...]] = dict.fromkeys(_FACTORS, (0, 1)) | dict.fromkeys(_SWITCHES, (0,))
    values |= {
        "attention.scale": (0, settings.get("query_pre_attn_scalar", hparams.head_width) ** -0.5),
        "attention.sliding_window": (0, max(hparams.window, hparams.context_length)),
        "attention.rope_pattern": (1,),
        "embedding_scale": (0, hparams.embedding_length**0.5 if family.scales_embedding else 1),
        "hidden_activation": ("silu", "swiglu"),
        "rope.scaling.yarn_ext_factor": (-1, 1),
        # Ollama's own spelling, in files that have other faults too.
        "rope.global.freq_base": (hparams.theta,),
    }
    if hparams.experts:
        # A softmax before the choice equals one after it, once the shares are normalised.
        normalises = settings.get("norm_topk_prob", True)
        values[GATING] = (0, SOFTMAX, SOFTMAX_OF_CHOSEN) if normalises else (0, SOFTMAX)
        values["expert_weights_norm"] = (normalises,)
    has_windows = {"sliding_attention", "chunked_attention"} & set(settings.get("layer_types", ()))
    if has_windows or settings.get("sliding_window"):
        values |= dict.fromkeys(
            ["attention.key_length_swa", "attention.value_length_swa"], (hparams.head_width,)
        )
        values["rope.freq_base_swa"] = (hparams.theta,)
        values["rope.dimension_count_swa"] = (hparams.rotated or hparams.head_width,)
    return values | dict(family.harmless)


def _is_among(value: Any, values: tuple[Any, ...]) -> bool:
    """Whether a value is one of these, given that a file rounds its numbers to fp32."""
    is_close = (math.isclose(value, each, rel_tol=1e-6) for each in values if not isinstance(each, str))
    return value in values or (isinstance(value, float) and any(is_close))
