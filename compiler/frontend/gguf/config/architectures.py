"""Turns a GGUF file's metadata into the settings of a transformers config.

transformers' own table drops rope scaling and head widths, and reads a model with experts as a dense one.
"""

import re
from dataclasses import dataclass
from typing import Any

from infc.compiler.frontend.gguf.config.gemma import gemma_config, unused_kv_tensors
from infc.compiler.frontend.gguf.config.hyperparameters import ARCHITECTURES, UNEVEN, Hyperparameters, refuse
from infc.compiler.frontend.gguf.config.qwen3_next import HYBRIDS, hybrid_config
from infc.compiler.frontend.gguf.config.rope import ROPE_TENSORS, rope_parameters
from infc.compiler.frontend.gguf.config.unsupported_keys import refuse_unsupported_keys
from infc.compiler.frontend.gguf.files.model import GgufModel
from infc.errors import InfcError

EMBEDDING = "token_embd.weight"
_WITH_EXPERTS = "qwen3moe", "qwen3next", "qwen35moe", "gpt-oss"
_MAY_HAVE_EXPERTS = "llama", "gemma4"


@dataclass(frozen=True)
class GgufConfig:
    architecture: str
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
        hparams.mismatch(
            f"lacks {architecture}.attention.layer_norm{'_rms' * (architecture != 'gpt2')}_epsilon"
        )
    settings: dict[str, Any] = {
        "vocab_size": model.tensors[EMBEDDING].shape[0],
        "hidden_size": hparams.embedding_length,
        "num_hidden_layers": hparams.layers,
        "num_attention_heads": hparams.heads,
        "max_position_embeddings": hparams.context_length,
        "tie_word_embeddings": "output.weight" not in model.tensors,
    } | dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    if architecture == "gpt2":
        own = {
            "model_type": "gpt2",
            "n_inner": hparams.feed_forward_lengths[0],
            "layer_norm_epsilon": epsilon,
        }
        refuse_unsupported_keys(hparams, settings)
        return GgufConfig(architecture, settings | own)
    if (hparams.value_length or hparams.head_width) != hparams.head_width:
        hparams.refuse("has keys and values of different widths")
    settings |= {
        "intermediate_size": hparams.feed_forward_lengths[0] or hparams.expert_length,
        "num_key_value_heads": hparams.kv_heads[0] or hparams.heads,
        "head_dim": hparams.head_width,
        "rms_norm_eps": epsilon,
        "rope_parameters": rope_parameters(hparams),
    }
    if architecture == "phi3":
        settings["original_max_position_embeddings"] = settings["rope_parameters"].get(
            "original_max_position_embeddings", hparams.context_length
        )
    settings |= _family(hparams, settings)
    refuse_unsupported_keys(hparams, settings)
    drafts = (f"blk.{layer}." for layer in range(hparams.layers, hparams.block_count))
    return GgufConfig(architecture, settings, (*ROPE_TENSORS, *drafts, *unused_kv_tensors(settings)))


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
    if architecture != "gemma4" and any(
        len(set(sizes)) > 1 for sizes in (hparams.feed_forward_lengths, hparams.kv_heads)
    ):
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
        return hybrid_config(hparams) | (_qwen_experts(hparams) if hparams.experts else {})
    if architecture == "qwen3moe":
        own = {"model_type": "qwen3_moe", "attention_bias": _has_bias(hparams, "attn_q")}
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


def _has_bias(hparams: Hyperparameters, matrix: str) -> bool:
    names = (matrix, "attn_qkv") if matrix == "attn_q" else (matrix,)
    return any(f"blk.0.{name}.bias" in hparams.model.tensors for name in names)


def _dense(hparams: Hyperparameters) -> dict[str, Any]:
    architecture = hparams.model.architecture
    query_bias, output_bias, feed_forward_bias = (
        _has_bias(hparams, name) for name in ("attn_q", "attn_output", "ffn_down")
    )
    window, kinds = hparams.window or None, hparams.windows([True], hparams.window)
    by_layer = {"use_sliding_window": bool(window), "sliding_window": window, "layer_types": kinds}
    if architecture == "qwen3":
        return {"model_type": "qwen3", "attention_bias": query_bias} | by_layer
    if architecture != "phi3" and query_bias and not output_bias:
        return {"model_type": "qwen2"} | by_layer
    if window and (query_bias or feed_forward_bias or "full_attention" in kinds):
        hparams.refuse(f"is a {architecture} model with a sliding window and biases or layers without one")
    if architecture == "phi3" or window:
        return {"model_type": "phi3" if architecture == "phi3" else "mistral", "sliding_window": window}
    return {"model_type": "llama", "attention_bias": query_bias, "mlp_bias": feed_forward_bias}
