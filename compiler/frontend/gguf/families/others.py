"""The architectures that have no relatives here: Phi-3, EXAONE 4, Seed-OSS and MiniMax-M2."""

from infc.compiler.frontend.gguf.families.family import FIXED_ROPE_PATTERN, WINDOW, Family
from infc.compiler.frontend.gguf.families.llama import biases, window_of_all_layers
from infc.compiler.frontend.gguf.families.routers import ONLY_SIGMOID
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, Settings
from infc.compiler.frontend.gguf.rope import longrope, partial_rope

_LAYERS_OF_EXAONE_32B = 64
"""That model has windows of 4,096, even if its file does not say so."""


def _phi3(hparams: Hyperparameters, common: Settings) -> Settings:
    trained = common["rope_parameters"].get("original_max_position_embeddings", hparams.context_length)
    return {"model_type": "phi3", "original_max_position_embeddings": trained} | window_of_all_layers(hparams)


def _phi3_rope(hparams: Hyperparameters) -> Settings:
    """transformers' Phi-3 takes no scaling but longrope."""
    if (rope := partial_rope(hparams))["rope_type"] == "yarn":
        hparams.refuse("has a variant of YaRN scaling")
    return rope | longrope(hparams) if rope["rope_type"] == "linear" else rope


def _exaone4(hparams: Hyperparameters, common: Settings) -> Settings:
    """A model with windows rotates only in the layers that have one."""
    window = hparams.window or (4096 if hparams.layers == _LAYERS_OF_EXAONE_32B else 0)
    return {
        "model_type": "exaone4",
        "sliding_window": window or None,
        "layer_types": hparams.windows(4, window),
    }


def _seed_oss(hparams: Hyperparameters, common: Settings) -> Settings:
    return biases(hparams) | {"model_type": "seed_oss", "attention_out_bias": hparams.has("attn_output.bias")}


def _minimax_m2(hparams: Hyperparameters, common: Settings) -> Settings:
    experts = {"num_local_experts": hparams.experts, "num_experts_per_tok": hparams.experts_used}
    return experts | {"model_type": "minimax_m2"}


FAMILIES = {
    "phi3": Family(_phi3, rope=_phi3_rope, applied=(WINDOW,)),
    "exaone4": Family(_exaone4, applied=(WINDOW,), harmless=FIXED_ROPE_PATTERN),
    "seed_oss": Family(_seed_oss),
    "minimax-m2": Family(_minimax_m2, rope=partial_rope, experts="always", harmless=ONLY_SIGMOID),
}
