"""Gemma 2, 3 and 4."""

from dataclasses import replace

from pydantic import Field

from infc.artifact.schema.sources import WeightSource
from infc.compiler.frontend.gguf.families.family import GELU, WINDOW, Family, Tensors, without_added_one
from infc.compiler.frontend.gguf.hyperparameters import (
    UNEVEN,
    Count,
    Hyperparameters,
    MetadataGroup,
    Settings,
    Size,
)
from infc.compiler.frontend.gguf.rope import (
    ROPE_TENSORS,
    by_layer_type,
    rope_tables,
    scaling_factor,
    whole_rope,
)

_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""No file holds the scale of the scores, which only these models take from something other than a head's width."""
_UNROTATED = 1e20
"""Dividing a frequency by this much is how a file says that its pair is not rotated."""


def _windows_and_cap(hparams: Hyperparameters, window: int, period: int, usual_cap: float | None) -> Settings:
    return {
        "sliding_window": window or hparams.context_length,
        "layer_types": hparams.windows(period, window),
        "final_logit_softcapping": usual_cap if hparams.logit_cap is None else hparams.logit_cap or None,
    }


def _with_two_ropes(hparams: Hyperparameters, common: Settings, usual_cap: float | None) -> Settings:
    settings = _windows_and_cap(hparams, hparams.window, 6, usual_cap)
    if hparams.gain != 1 and "sliding_attention" in settings["layer_types"]:
        hparams.refuse("has rope.scaling.attn_factor and sliding layers")
    return settings | by_layer_type(hparams, common["rope_parameters"], hparams.window_theta or 10_000.0)


def _score_scale(hparams: Hyperparameters) -> Settings:
    is_27b = hparams.layers == _LAYERS_OF_27B[hparams.model.architecture]
    return {
        "query_pre_attn_scalar": hparams.embedding_length // hparams.heads if is_27b else hparams.head_width
    }


def _gemma2(hparams: Hyperparameters, common: Settings) -> Settings:
    own = {"model_type": "gemma2", "attn_logit_softcapping": hparams.score_cap or None}
    return _windows_and_cap(hparams, hparams.window or 4096, 2, 30.0) | _score_scale(hparams) | own


def _gemma3(hparams: Hyperparameters, common: Settings) -> Settings:
    return _with_two_ropes(hparams, common, None) | _score_scale(hparams) | {"model_type": "gemma3_text"}


def _restore_norms(tensors: Tensors, name: str) -> WeightSource:
    return without_added_one(tensors.find(name), name)


class _Gemma4Keys(MetadataGroup):
    shared_layers: Count = Field(0, alias="attention.shared_kv_layers")
    layer_input: Count = Field(0, alias="embedding_length_per_layer_input")
    key_length: Size = Field(alias="attention.key_length_swa")
    value_length: Size = Field(alias="attention.value_length_swa")
    rotated: Size | None = Field(None, alias="rope.dimension_count_swa")


def _gemma4(hparams: Hyperparameters, common: Settings) -> Settings:
    own, settings = hparams.group(_Gemma4Keys), _with_two_ropes(hparams, common, 30.0)
    kinds = settings["layer_types"]
    if {own.value_length, own.rotated or own.key_length} != {own.key_length}:
        hparams.refuse("has sliding layers whose keys, values and rotations differ in width")
    if kinds[-1] != "full_attention":
        hparams.refuse("has a sliding window in its last layer")
    unshared = hparams.layers - own.shared_layers
    if unshared < 1 or set(kinds[:unshared]) != set(kinds):
        hparams.mismatch(f"has {own.shared_layers} layers that share keys, and too few that make them")
    lengths = hparams.by_layer("feed_forward_length", hparams.feed_forward_lengths)
    is_double = lengths[-1] != lengths[0]
    stated = hparams.by_layer("attention.head_count_kv", hparams.kv_heads)
    heads = [count or hparams.heads for count in stated]
    heads_by_kind = dict(zip(kinds, heads, strict=True))
    expected = [lengths[0]] * unshared + [lengths[0] * (1 + is_double)] * own.shared_layers
    if lengths != expected or heads != [heads_by_kind[kind] for kind in kinds]:
        hparams.mismatch(f"has unusable gemma4 metadata: {UNEVEN}")
    wide = {"head_dim": hparams.head_width, "num_key_value_heads": heads[-1]}
    values = {f"blk.{kinds.index('full_attention')}.attn_{part}.weight" for part in ("v", "qkv")}
    settings |= {
        "model_type": "gemma4_text",
        "head_dim": own.key_length,
        "num_key_value_heads": heads_by_kind.get("sliding_attention", heads[-1]),
        "per_layer_config": {layer: wide for layer, kind in enumerate(kinds) if kind == "full_attention"},
        "attention_k_eq_v": values.isdisjoint(hparams.model.tensors),
        "num_kv_shared_layers": own.shared_layers,
        "use_double_wide_mlp": is_double,
        "hidden_size_per_layer_input": own.layer_input,
        "vocab_size_per_layer_input": common["vocab_size"],
    }
    if not hparams.experts:
        return settings
    return settings | {
        "enable_moe_block": True,
        "num_experts": hparams.experts,
        "top_k_experts": hparams.experts_used,
        "moe_intermediate_size": hparams.required("expert_feed_forward_length", hparams.expert_length),
    }


def _proportional_rope(hparams: Hyperparameters) -> Settings:
    """Gemma 4's global layers rotate only their fastest pairs."""
    if whole_rope(hparams)["rope_type"] == "yarn":
        hparams.refuse("has a variant of YaRN scaling")
    if not (divisors := rope_tables(hparams)[0]):
        hparams.mismatch(f"lacks the tensor {ROPE_TENSORS[0]}")
    pairs, factor = divisors.count(1), scaling_factor(hparams)
    if hparams.gain != 1 or not all(each > _UNROTATED for each in divisors[pairs:]):
        hparams.refuse(f"scales its rotary embedding with {ROPE_TENSORS[0]}")
    share = min(1.0, (2 * pairs + 0.5) / hparams.head_width)
    rope = {"rope_type": "proportional", "rope_theta": hparams.theta, "partial_rotary_factor": share}
    return rope | ({"factor": factor} if factor != 1 else {})


def _shared_kv_tensors(settings: Settings) -> list[str]:
    """Some files keep K and V tensors for the layers that share another's cache."""
    end = settings["num_hidden_layers"]
    layers = range(end - settings["num_kv_shared_layers"], end)
    return [f"blk.{layer}.attn_{part}." for layer in layers for part in ("k", "v", "k_norm")]


_APPLIED = WINDOW, "final_logit_softcapping"
_GEMMA = Family(_gemma3, harmless=GELU, scales_embedding=True, restore=_restore_norms)
FAMILIES = {
    "gemma2": replace(_GEMMA, configure=_gemma2, applied=(*_APPLIED, "attn_logit_softcapping")),
    "gemma3": replace(_GEMMA, applied=(*_APPLIED, "rope.freq_base_swa")),
    "gemma4": Family(
        _gemma4,
        rope=_proportional_rope,
        experts="optional",
        layers="uneven",
        applied=(
            *_APPLIED,
            *("rope.freq_base_swa", "rope.dimension_count_swa", "attention.shared_kv_layers"),
            *("attention.key_length_swa", "attention.value_length_swa"),
        ),
        harmless=GELU | {"attention.scale": (0, 1)},
        scales_embedding=True,
        renamed={
            "layer_scalar": "layer_output_scale.weight",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
        },
        ignored=_shared_kv_tensors,
    ),
}
