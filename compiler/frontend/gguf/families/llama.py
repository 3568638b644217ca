"""Llama and the models that its converter writes: Mistral, Mixtral, Ministral 3, Llama 4 and SmolLM3."""

from pydantic import Field

from infc.compiler.frontend.gguf.families.family import (
    ROPE_PATTERN,
    WINDOW,
    Family,
    restore_rotated_halves,
)
from infc.compiler.frontend.gguf.families.routers import ONLY_SIGMOID, RouterKeys
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, MetadataGroup, Settings, Size
from infc.compiler.frontend.gguf.rope import whole_rope, yarn_mscale

_CHUNK, _TEMPERATURE, _ROPE_PERIOD, _EXPERTS_OF_MAVERICK = 8192, 0.1, 4, 128
"""Llama 4's files leave out its chunk, its temperature, its layers without rope, and that Maverick norms no heads."""


def biases(hparams: Hyperparameters) -> Settings:
    return {"attention_bias": hparams.has_query_bias, "mlp_bias": hparams.has("ffn_down.bias")}


def qwen_windows(hparams: Hyperparameters) -> Settings:
    window, kinds = hparams.window or None, hparams.windows([True], hparams.window)
    return {"use_sliding_window": bool(window), "sliding_window": window, "layer_types": kinds}


def window_of_all_layers(hparams: Hyperparameters) -> Settings:
    if hparams.window and "full_attention" in hparams.windows([True], hparams.window):
        hparams.refuse("has a sliding window in only some of its layers")
    return {"sliding_window": hparams.window or None}


def dense(hparams: Hyperparameters, common: Settings) -> Settings:
    """Whichever of Llama, Mistral and Qwen2 has the file's biases and windows."""
    if hparams.has_query_bias and not hparams.has("attn_output.bias"):
        return {"model_type": "qwen2"} | qwen_windows(hparams)
    if not hparams.window:
        return {"model_type": "llama"} | biases(hparams)
    if any(biases(hparams).values()):
        hparams.refuse(f"is a {hparams.model.architecture} model with a sliding window and biases")
    return {"model_type": "mistral"} | window_of_all_layers(hparams)


def _llama(hparams: Hyperparameters, common: Settings) -> Settings:
    if not hparams.experts:
        return dense(hparams, common)
    experts = {"num_local_experts": hparams.experts, "num_experts_per_tok": hparams.experts_used}
    return {"model_type": "mixtral"} | experts | window_of_all_layers(hparams)


class _TemperatureKeys(MetadataGroup):
    scale: float = Field(0, alias="attention.temperature_scale")
    length: Size | None = Field(None, alias="attention.temperature_length")


def _mistral3(hparams: Hyperparameters, common: Settings) -> Settings:
    """Ministral 3 and Devstral 2 multiply their queries by more in each further span of their trained context."""
    own, rope = hparams.group(_TemperatureKeys), common["rope_parameters"]
    if not own.scale:
        return dense(hparams, common)
    trained = hparams.trained or hparams.context_length
    if rope["rope_type"] == "longrope" or own.length not in (None, trained):
        hparams.refuse(
            "has attention.temperature_scale with rope factors or its own attention.temperature_length"
        )
    rope = rope | {"llama_4_scaling_beta": own.scale, "original_max_position_embeddings": trained}
    return {"model_type": "ministral3", "rope_parameters": rope} | window_of_all_layers(hparams)


def _mistral3_rope(hparams: Hyperparameters) -> Settings:
    """Here `yarn_log_multiplier` is the checkpoint's `mscale_all_dim`, and its `mscale` is 1."""
    rope = whole_rope(hparams.model_copy(update={"yarn_log_multiplier": 0}))
    if rope["rope_type"] == "yarn":
        rope["attention_factor"] /= yarn_mscale(rope["factor"], hparams.yarn_log_multiplier)
    return rope


class _RopePatternKeys(MetadataGroup):
    rotates: list[bool] | None = Field(None, alias="attention.rope_pattern")


def _rotating_layers(hparams: Hyperparameters) -> list[bool]:
    """transformers calls these flags `no_rope_layers`, though a layer without rope has a 0."""
    usual = [(layer + 1) % _ROPE_PERIOD > 0 for layer in range(hparams.layers)]
    return hparams.by_layer(ROPE_PATTERN, hparams.group(_RopePatternKeys).rotates or usual)


def _llama4(hparams: Hyperparameters, common: Settings) -> Settings:
    step = hparams.required("interleave_moe_layer_step", hparams.group(RouterKeys).step)
    kinds = hparams.windows(rotates := _rotating_layers(hparams), _CHUNK)
    return {
        "model_type": "llama4_text",
        "intermediate_size": hparams.required("expert_feed_forward_length", hparams.expert_length),
        "intermediate_size_mlp": common["intermediate_size"],
        "num_local_experts": hparams.experts,
        "num_experts_per_tok": hparams.experts_used,
        "moe_layers": list(range(step - 1, hparams.layers, step)),
        "use_qk_norm": hparams.experts != _EXPERTS_OF_MAVERICK,
        "layer_types": [kind.replace("sliding", "chunked") for kind in kinds],
        "no_rope_layers": list(map(int, rotates)),
        "attention_chunk_size": _CHUNK,
        "attn_temperature_tuning": True,
        "floor_scale": _CHUNK,
        "attn_scale": _TEMPERATURE,
    }


def _smollm3(hparams: Hyperparameters, common: Settings) -> Settings:
    return {"model_type": "smollm3", "no_rope_layers": list(map(int, _rotating_layers(hparams)))} | biases(
        hparams
    )


FAMILIES = {
    "llama": Family(_llama, experts="optional", applied=(WINDOW,), restore=restore_rotated_halves),
    "mistral3": Family(
        _mistral3,
        rope=_mistral3_rope,
        applied=(WINDOW, "attention.temperature_scale"),
        restore=restore_rotated_halves,
    ),
    "llama4": Family(
        _llama4,
        experts="always",
        applied=(ROPE_PATTERN,),
        harmless=ONLY_SIGMOID
        | dict.fromkeys([WINDOW, "attention.temperature_length"], (_CHUNK,))
        | {"attention.temperature_scale": (_TEMPERATURE,), "expert_weights_norm": (False,)},
    ),
    "smollm3": Family(_smollm3, applied=(ROPE_PATTERN,), restore=restore_rotated_halves),
}
