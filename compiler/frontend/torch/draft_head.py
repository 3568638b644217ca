"""A model's multi-token-prediction layer, as a model of one layer that shares its embedding and its head.

This file is written for Qwen's layer. It reads a token beside the model's last hidden state for the token
before, and predicts the token after.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from infc.compiler.frontend.common.builder import TracedTensor
from infc.compiler.frontend.torch.meta_model import construct_config, meta_model
from infc.errors import InfcError
from infc.ir.graph import HIDDEN, SLOTS, Module


def no_draft_head(name: str) -> InfcError:
    return InfcError(
        f"{name} has no multi-token-prediction layer that infc knows, so there is no built-in draft. Leave out "
        "--draft, or give it a smaller model of the same family."
    )


class _InputProjection(torch.nn.Module):
    """Joins a token's embedding with the hidden state before it. Its names are those of Qwen's checkpoints."""

    def __init__(self, norm: type, config: Any) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = norm(config.hidden_size, eps=config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm(config.hidden_size, eps=config.rms_norm_eps)
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def forward(self, embedded: Any) -> Any:
        recorder, shape = _get_current_dispatch_mode(), tuple(embedded.shape)
        cache = recorder.build.emit("cache", cache=HIDDEN, format="f16", shape=(1, shape[-1]), axis=SLOTS)
        hidden = recorder.new_tensor(TracedTensor(recorder.build.emit("recall", cache), shape), *shape)
        return self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1))


def meta_draft_head(config: Any, implementation: str) -> Any:
    one_layer = config.to_dict() | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    model = meta_model(
        construct_config(config.model_type, one_layer, "the draft head's settings"), implementation
    )
    if not any(pattern.startswith("^mtp") for pattern in model._keys_to_ignore_on_load_unexpected or ()):
        raise no_draft_head(f"A {config.model_type} model")
    with torch.device("meta"):
        model.mtp = _InputProjection(type(model.model.norm), config)
    model.get_input_embeddings().register_forward_hook(lambda _, given, embedded: model.mtp(embedded))
    return model


def skip_first_token(module: Module) -> Module:
    """Hide the first token from attention: it has no hidden state before it, and training left it out."""
    [model] = module.functions
    ops = tuple(op.with_attributes(skips_first=True) if op.kind == "attention" else op for op in model.ops)
    return replace(module, functions=(replace(model, ops=ops),))
