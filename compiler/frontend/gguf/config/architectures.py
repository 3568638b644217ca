"""From a GGUF's metadata to the settings of a transformers config.

transformers' own table drops rope scaling and head widths, and reads a model with experts as a dense one.
"""

import re
from dataclasses import dataclass
from typing import Any

from infc.compiler.frontend.gguf.config.gemma import describe_gemma, unread_by_sharers
from infc.compiler.frontend.gguf.config.hyperparameters import (
    ARCHITECTURES,
    UNEVEN,
    Hyperparameters,
    mismatch,
    refuse,
    windows,
)
from infc.compiler.frontend.gguf.config.qwen3_next import HYBRIDS, describe_hybrid
from infc.compiler.frontend.gguf.config.rope import ROPE_TENSORS, describe_rope
from infc.compiler.frontend.gguf.config.unsupported_keys import refuse_unsupported_keys
from infc.compiler.frontend.gguf.files.model import GgufModel
from infc.compiler.frontend.gguf.files.side_files import side_file_problem
from infc.errors import InfcError

EMBEDDING = "token_embd.weight"
_WITH_EXPERTS = "qwen3moe", "qwen3next", "qwen35moe", "gpt-oss"
_WITH_OR_WITHOUT = "llama", "gemma4"


@dataclass(frozen=True)
class GgufConfig:
    architecture: str
    settings: dict[str, Any]
    """As config.json would have them. Their model type is whichever has the file's biases and windows."""
    spare: tuple[str, ...] = ()
    """How the names start of the tensors that are no parameters of the model, and yet belong in the file."""


def read_gguf_config(contents: GgufModel) -> GgufConfig:
    architecture = _architecture(contents)
    found = contents.section(architecture, Hyperparameters)
    _check_sizes(contents, architecture, found)
    _check_experts(contents, architecture, found)
    if (epsilon := found.epsilon if architecture == "gpt2" else found.rms_epsilon) is None:
        mismatch(
            contents, f"lacks {architecture}.attention.layer_norm{'_rms' * (architecture != 'gpt2')}_epsilon"
        )
    settings: dict[str, Any] = {
        "vocab_size": contents.tensors[EMBEDDING].shape[0],
        "hidden_size": found.embedding_length,
        "num_hidden_layers": found.layers,
        "num_attention_heads": found.heads,
        "max_position_embeddings": found.context_length,
        "tie_word_embeddings": "output.weight" not in contents.tensors,
    } | dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    if architecture == "gpt2":
        own = {"model_type": "gpt2", "n_inner": found.feed_forward_lengths[0], "layer_norm_epsilon": epsilon}
        refuse_unsupported_keys(contents, architecture, found, settings)
        return GgufConfig(architecture, settings | own)
    if (found.value_length or found.head_width) != found.head_width:
        refuse(contents, "has keys and values of different widths")
    settings |= {
        "intermediate_size": found.feed_forward_lengths[0] or found.expert_length,
        "num_key_value_heads": found.kv_heads[0] or found.heads,
        "head_dim": found.head_width,
        "rms_norm_eps": epsilon,
        "rope_parameters": describe_rope(contents, architecture, found),
    }
    if architecture == "phi3":
        settings["original_max_position_embeddings"] = settings["rope_parameters"].get(
            "original_max_position_embeddings", found.context_length
        )
    settings |= _family(contents, architecture, found, settings)
    refuse_unsupported_keys(contents, architecture, found, settings)
    drafts = (f"blk.{layer}." for layer in range(found.layers, found.block_count))
    return GgufConfig(architecture, settings, (*ROPE_TENSORS, *drafts, *unread_by_sharers(settings)))


def _architecture(contents: GgufModel) -> str:
    if problem := side_file_problem(contents):
        raise InfcError(problem)
    name = str(contents.metadata.get("general.architecture", ""))[:80]
    if name not in ARCHITECTURES:
        refuse(contents, f"has the architecture {name!r}")
    if "prism.hadamard.version" in contents.metadata:
        refuse(contents, "has weights with a Hadamard transform folded in")
    return name


def _check_sizes(contents: GgufModel, architecture: str, found: Hyperparameters) -> None:
    tensors = contents.tensors
    if not found.causal:
        refuse(contents, "has attention that is not causal")
    if EMBEDDING not in tensors or tensors[EMBEDDING].shape[1:] != (found.embedding_length,):
        mismatch(contents, f"lacks the tensor {EMBEDDING} with {found.embedding_length} columns")
    if not 0 < found.layers >= found.draft_layers:
        mismatch(contents, f"declares {found.draft_layers} of its {found.block_count} layers to be drafts")
    layers = {match[0] for name in tensors if (match := re.match(r"blk\.\d+\.", name))}
    if len(layers) < found.layers:
        mismatch(contents, f"declares {found.layers} layers, and has tensors for {len(layers)}")
    if architecture != "gemma4" and any(
        len(set(sizes)) > 1 for sizes in (found.feed_forward_lengths, found.kv_heads)
    ):
        mismatch(contents, f"has unusable {architecture} metadata: {UNEVEN}")
    if not found.head_width or any(found.heads % (count or found.heads) for count in found.kv_heads):
        mismatch(contents, "has head counts that do not fit each other or its width")
    if not found.feed_forward_lengths[0] and architecture not in _WITH_EXPERTS:
        mismatch(contents, f"lacks {architecture}.feed_forward_length")


def _check_experts(contents: GgufModel, architecture: str, found: Hyperparameters) -> None:
    if not found.experts and architecture not in _WITH_EXPERTS:
        return
    if architecture not in _WITH_EXPERTS + _WITH_OR_WITHOUT:
        refuse(contents, f"is a {architecture} model with {found.experts} experts")
    if not 0 < found.choices <= found.experts:
        mismatch(contents, f"chooses {found.choices} of its {found.experts} experts")
    if not found.expert_length and architecture != "llama":
        mismatch(contents, f"lacks {architecture}.expert_feed_forward_length")
    if architecture in HYBRIDS and not (found.shared_expert_length or found.feed_forward_lengths[0]):
        mismatch(contents, f"lacks {architecture}.expert_shared_feed_forward_length")


def _family(
    contents: GgufModel, architecture: str, found: Hyperparameters, common: dict[str, Any]
) -> dict[str, Any]:
    if architecture.startswith("gemma"):
        return describe_gemma(contents, architecture, found, common)
    if architecture in HYBRIDS:
        return describe_hybrid(contents, architecture, found) | (
            _qwen_experts(found) if found.experts else {}
        )
    if architecture == "qwen3moe":
        return {"model_type": "qwen3_moe", "attention_bias": _has_bias(contents, "attn_q")} | _qwen_experts(
            found
        )
    if not found.experts:
        return _dense(contents, architecture, found)
    experts = {"num_local_experts": found.experts, "num_experts_per_tok": found.choices}
    if architecture == "llama":
        if found.window and "full_attention" in windows(contents, found, [True], found.window):
            refuse(contents, "has experts, and a sliding window in only some of its layers")
        return experts | {"model_type": "mixtral", "sliding_window": found.window or None}
    if not found.window:
        mismatch(contents, f"lacks {architecture}.attention.sliding_window")
    return experts | {
        "model_type": "gpt_oss",
        "intermediate_size": found.expert_length,
        "sliding_window": found.window,
        "layer_types": windows(contents, found, 2, found.window),
    }


def _qwen_experts(found: Hyperparameters) -> dict[str, Any]:
    return {
        "num_experts": found.experts,
        "num_experts_per_tok": found.choices,
        "moe_intermediate_size": found.expert_length,
        "shared_expert_intermediate_size": found.shared_expert_length or found.feed_forward_lengths[0],
        "norm_topk_prob": True,
    }


def _has_bias(contents: GgufModel, matrix: str) -> bool:
    names = (matrix, "attn_qkv") if matrix == "attn_q" else (matrix,)
    return any(f"blk.0.{name}.bias" in contents.tensors for name in names)


def _dense(contents: GgufModel, architecture: str, found: Hyperparameters) -> dict[str, Any]:
    query_bias, output_bias, feed_forward_bias = (
        _has_bias(contents, name) for name in ("attn_q", "attn_output", "ffn_down")
    )
    window, kinds = found.window or None, windows(contents, found, [True], found.window)
    by_layer = {"use_sliding_window": bool(window), "sliding_window": window, "layer_types": kinds}
    if architecture == "qwen3":
        return {"model_type": "qwen3", "attention_bias": query_bias} | by_layer
    if architecture != "phi3" and query_bias and not output_bias:
        return {"model_type": "qwen2"} | by_layer
    if window and (query_bias or feed_forward_bias or "full_attention" in kinds):
        refuse(contents, f"is a {architecture} model with a sliding window and biases or layers without one")
    if architecture == "phi3" or window:
        return {"model_type": "phi3" if architecture == "phi3" else "mistral", "sliding_window": window}
    return {"model_type": "llama", "attention_bias": query_bias, "mlp_bias": feed_forward_bias}
