"""Qwen2 and Qwen3, dense or with experts."""

from infc.compiler.frontend.gguf.families.family import WINDOW, Family
from infc.compiler.frontend.gguf.families.llama import dense, qwen_windows
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, Settings


def qwen_experts(hparams: Hyperparameters, shared: bool) -> Settings:
    settings = {
        "num_experts": hparams.experts,
        "num_experts_per_tok": hparams.experts_used,
        "moe_intermediate_size": hparams.required("expert_feed_forward_length", hparams.expert_length),
        "norm_topk_prob": True,
    }
    if shared:
        length = hparams.shared_expert_length or hparams.feed_forward_lengths[0]
        settings["shared_expert_intermediate_size"] = hparams.required(
            "expert_shared_feed_forward_length", length
        )
    return settings


def _qwen2_moe(hparams: Hyperparameters, common: Settings) -> Settings:
    # The first files do not state an expert's size.
    length = hparams.expert_length or hparams.feed_forward_lengths[0] // hparams.experts_used
    experts = qwen_experts(hparams.model_copy(update={"expert_length": length}), shared=True)
    return experts | {"model_type": "qwen2_moe", "qkv_bias": hparams.has_query_bias, "norm_topk_prob": False}


def _qwen3(hparams: Hyperparameters, common: Settings) -> Settings:
    return {"model_type": "qwen3", "attention_bias": hparams.has_query_bias} | qwen_windows(hparams)


def _qwen3_moe(hparams: Hyperparameters, common: Settings) -> Settings:
    own = {"model_type": "qwen3_moe", "attention_bias": hparams.has_query_bias}
    return own | qwen_experts(hparams, shared=False)


FAMILIES = {
    "qwen2": Family(dense, applied=(WINDOW,)),
    "qwen2moe": Family(_qwen2_moe, experts="always"),
    "qwen3": Family(_qwen3, applied=(WINDOW,)),
    "qwen3moe": Family(_qwen3_moe, experts="always"),
}
