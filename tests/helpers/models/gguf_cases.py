"""The families with experts, recurrent layers or Gemma's norms, within what a GGUF file can say of them."""

from contextlib import closing

import numpy as np
import torch

import support
from infc.ir.evaluator import Evaluator
from infc.runtime.loading.loader import load_executor

# llama.cpp's recurrent heads are square.
_SQUARE = {"linear_key_head_dim": 32, "linear_num_value_heads": 6}
_GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0},
}
_CHANGES = {
    "qwen3_5": _SQUARE,
    "qwen3_5_moe": _SQUARE,
    "qwen3_next": _SQUARE,
    "gpt_oss": {"swiglu_limit": 7.0},
    # Five layers with a window come before each without.
    "gemma3": {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": _GEMMA3_ROPE},
}
FAMILIES = [family for family in support.FAMILIES if family not in support.DENSE]
LAYOUTS = [
    ("qwen3_5", ("attn_qkv_gate", "ssm_beta_alpha", "attn_qkv")),
    ("qwen3_next", ("ssm_in", "ffn_gate_up_exps")),
    ("mixtral", ("attn_qkv",)),
    ("gpt_oss", ("attn_qkv",)),
    ("gemma4_moe", ("ffn_gate_up_exps",)),
]
"""The other ways in which converters have stored a family."""


def model_of(family, **changes):
    model_type, settings = support.FAMILIES[family]
    model = support.random_model(model_type, settings | _CHANGES.get(family, {}) | changes)
    with torch.no_grad():
        if family == "gpt_oss":
            # Some activations reach the limit.
            model.model.layers[0].mlp.experts.gate_up_proj_bias[:, :8] += 7
        for layer in model.model.layers if family.startswith("gemma4") else ():
            # Gemma 4 does not scale its scores, and leaves that to its norms.
            layer.self_attn.q_norm.weight /= 4
    return model


def evaluated(path, tokens, **reading):
    """The logits of a file's traced module."""
    source = support.read_source(path, **reading)
    constants = source.module.constants

    def weight(op):
        known = constants.get(op["name"])
        return support.source_values(path.parent, source, op).astype("f4") if known is None else known

    [(_, step)] = support.ragged_steps([np.int32(tokens)], len(tokens))
    return Evaluator(weight, max(128, 2 * len(tokens))).run(source.module, step)[-1]


def compiled(artifact, tokens, chunk):
    """The logits at the end of each chunk."""
    with closing(load_executor(artifact, max_batch=1)) as pipeline:
        rows = []
        for _, step in support.ragged_steps([tokens], chunk):
            pipeline.run(step)
            rows.append(pipeline.logits(0).copy())
    return np.stack(rows)


def assert_within_rounding(found, expected):
    """With quantised weights, the inputs of products are rounded to 8 bits."""
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    np.testing.assert_array_less(errors, 0.05)
