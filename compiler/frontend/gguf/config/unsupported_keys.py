"""Refuses the keys that would change a model's answers, and that infc does not apply to its architecture.

Keys of no known meaning are ignored, as llama.cpp ignores them.
"""

import math
from typing import Any

from infc.compiler.frontend.gguf.config.hyperparameters import Hyperparameters
from infc.compiler.frontend.gguf.files.model import abbreviate

_GEMMAS = "gemma2", "gemma3", "gemma4"
_SWA_WIDTHS = "attention.key_length_swa", "attention.value_length_swa"
_APPLIED = {
    "attention.sliding_window": ("llama", "qwen2", "qwen3", "phi3", "gpt-oss", *_GEMMAS),
    "attn_logit_softcapping": ("gemma2",),
    "final_logit_softcapping": _GEMMAS,
    "rope.freq_base_swa": ("gemma3", "gemma4"),
    **dict.fromkeys(["attention.shared_kv_layers", "rope.dimension_count_swa", *_SWA_WIDTHS], ("gemma4",)),
}
"""The architectures for which a key is applied."""
_FACTORS = (
    *("logit_scale", "residual_scale", "attention.output_scale", "attention.value_scale"),
    *("expert_weights_scale", "expert_group_count", "rope.scaling.alpha", "num_loops"),
)
_SWITCHES = (
    *("attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"),
    *("attn_logit_softcapping", "final_logit_softcapping", "router_logit_softcapping"),
    *("swiglu_clamp_shexp", "swin_norm", "attention.shared_kv_layers"),
)


def refuse_unsupported_keys(hparams: Hyperparameters, settings: dict[str, Any]) -> None:
    """Compare a file's keys with `settings`, which say what the transformers model computes."""
    model, architecture = hparams.model, hparams.model.architecture
    stated = []
    for key, harmless in _harmless_values(hparams, settings).items():
        value = model.metadata.get(f"{architecture}.{key}", [])
        items = value if isinstance(value, list) else [value]
        if architecture not in _APPLIED.get(key, ()) and not all(_is_among(item, harmless) for item in items):
            stated.append(f"{architecture}.{key} = {value}")
    if stated:
        model.mismatch(
            f"has {abbreviate(stated)}, which infc does not apply to a {architecture} model. Ignoring that would "
            "change its answers"
        )


def _harmless_values(hparams: Hyperparameters, settings: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    """For each key, the values that say what infc does anyway."""
    architecture = hparams.model.architecture
    width = 1 if architecture == "gemma4" else settings.get("query_pre_attn_scalar", hparams.head_width)
    is_gelu = architecture in (*_GEMMAS, "gpt2")
    values: dict[str, tuple[Any, ...]] = dict.fromkeys(_FACTORS, (0, 1)) | dict.fromkeys(_SWITCHES, (0,))
    values |= {
        "attention.scale": (0, width**-0.5),
        "attention.sliding_window": (0, max(hparams.window, hparams.context_length)),
        "attention.rope_pattern": (1,),
        "embedding_scale": (0, hparams.embedding_length**0.5 if architecture in _GEMMAS else 1),
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new", "gelu", "geglu")
        if is_gelu
        else ("silu", "swiglu"),
        "swiglu_clamp_exp": (0, 7) if architecture == "gpt-oss" else (0,),
        "rope.scaling.yarn_ext_factor": (-1, 1),
        # Ollama's own spelling, in files that have other faults too.
        "rope.global.freq_base": (hparams.theta,),
    }
    if hparams.experts:
        # 1 and 3 are a softmax before and after the choice, which are equal once the shares are normalised.
        is_after = architecture == "gpt-oss"
        values |= {"expert_gating_func": (0, 1, 3), "expert_weights_norm": (True, not is_after)}
    if "sliding_attention" in settings.get("layer_types", ()) or settings.get("sliding_window"):
        values |= dict.fromkeys(_SWA_WIDTHS, (hparams.head_width,))
        values |= {
            "rope.freq_base_swa": (hparams.theta,),
            "rope.dimension_count_swa": (hparams.rotated or hparams.head_width,),
        }
    return values


def _is_among(value: Any, values: tuple[Any, ...]) -> bool:
    """Whether a value is one of these, given that a file rounds its numbers to fp32."""
    return value in values or (
        isinstance(value, float)
        and any(math.isclose(value, each, rel_tol=1e-6) for each in values if not isinstance(each, str))
    )
