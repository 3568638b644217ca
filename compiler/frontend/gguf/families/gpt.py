"""GPT-2, GPT-NeoX, StarCoder2 and gpt-oss."""

import numpy as np

from infc.artifact.schema.sources import Transpose, WeightSource
from infc.compiler.frontend.gguf.families.family import GELU, WINDOW, Family, Tensors, layer_word
from infc.compiler.frontend.gguf.families.llama import window_of_all_layers
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, MetadataGroup, Settings
from infc.compiler.frontend.gguf.rope import partial_rope, whole_rope
from infc.weights.checkpoint_reader import permute

_PUBLISHED_YARN = 150_000, 32, 4096
"""gpt-oss's base, factor and trained context. Its range is not rounded, though its first files do not say so."""


def _gpt2(hparams: Hyperparameters, common: Settings) -> Settings:
    own = {"n_inner": common["intermediate_size"], "layer_norm_epsilon": hparams.epsilon}
    return own | {"model_type": "gpt2"}


def _restore_gpt2(tensors: Tensors, name: str) -> WeightSource:
    """transformers keeps the matrices of GPT-2's layers as [inputs, outputs]."""
    if layer_word(name) and len(shape := tensors.shape(name)) == 2:
        return tensors.take(name, shape[::-1]).then(Transpose())
    return tensors.find(name)


class _NeoxKeys(MetadataGroup):
    use_parallel_residual: bool


def _gpt_neox(hparams: Hyperparameters, common: Settings) -> Settings:
    return {
        "model_type": "gpt_neox",
        "use_parallel_residual": hparams.group(_NeoxKeys).use_parallel_residual,
        # No file says which GELU its checkpoint had, and llama.cpp takes this one.
        "hidden_act": "gelu_pytorch_tanh",
    }


def _restore_gpt_neox(tensors: Tensors, name: str) -> WeightSource:
    """A file has all the queries, then the keys and the values. Its checkpoint goes head by head."""
    source = tensors.find(name)
    if layer_word(name) != "attn_qkv":
        return source
    rows = np.arange(tensors.shape(name)[0]).reshape(3, tensors.settings["num_attention_heads"], -1)
    return source.then(permute(rows.swapaxes(0, 1).ravel()))


def _starcoder2(hparams: Hyperparameters, common: Settings) -> Settings:
    own = {"model_type": "starcoder2", "norm_epsilon": hparams.epsilon, "use_bias": hparams.has_query_bias}
    return own | window_of_all_layers(hparams)


def _gpt_oss(hparams: Hyperparameters, common: Settings) -> Settings:
    return {
        "model_type": "gpt_oss",
        "num_local_experts": hparams.experts,
        "num_experts_per_tok": hparams.experts_used,
        "intermediate_size": hparams.required("expert_feed_forward_length", hparams.expert_length),
        "sliding_window": hparams.required(WINDOW, hparams.window),
        "layer_types": hparams.windows(2, hparams.window),
    }


def _gpt_oss_rope(hparams: Hyperparameters) -> Settings:
    rope = whole_rope(hparams)
    if rope["rope_type"] == "yarn" and hparams.truncates is None:
        rope["truncate"] = (
            hparams.theta,
            rope["factor"],
            rope["original_max_position_embeddings"],
        ) != _PUBLISHED_YARN
    return rope


FAMILIES = {
    "gpt2": Family(_gpt2, rope=None, norm="layer", harmless=GELU, restore=_restore_gpt2),
    "gptneox": Family(_gpt_neox, rope=partial_rope, norm="layer", harmless=GELU, restore=_restore_gpt_neox),
    "starcoder2": Family(_starcoder2, norm="layer", applied=(WINDOW,), harmless=GELU),
    "gpt-oss": Family(
        _gpt_oss,
        rope=_gpt_oss_rope,
        experts="always",
        applied=(WINDOW,),
        # Its softmax comes after the choice, so the shares add up to 1 either way.
        harmless={"swiglu_clamp_exp": (0, 7), "expert_weights_norm": (True, False)},
        renamed={"self_attn.sinks": "attn_sinks.weight"},
    ),
}
