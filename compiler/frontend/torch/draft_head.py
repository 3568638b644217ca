"""Builds a multi-token-prediction layer, as a short model that shares the embedding and the head.

It reads a token beside the model's last hidden state for the token before, and predicts the token after.
"""

import math
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from infc.compiler.frontend.builder import Shape, TracedTensor
from infc.compiler.frontend.torch.meta_model import construct_config, meta_model
from infc.errors import InfcError
from infc.ir.graph import HIDDEN, SLOTS

DRAFT_LAYER_COUNTS = "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"
_ATTENTION = "full_attention", "indexed_attention"
"""The head's one layer has the first of these types that the model has, or else a window."""
_ONE_STREAM = {"glm5_next_text"}
"""The models with several residual streams whose heads have one."""


def no_draft_head(name: str) -> InfcError:
    return InfcError(
        f"{name} has no multi-token-prediction layer that infc knows, so there is no built-in draft. Leave out "
        "--draft, or give it a smaller model of the same family."
    )


def meta_draft_head(config: Any, implementation: str) -> Any:
    settings, refusal = config.to_dict(), no_draft_head(f"A {config.model_type} model")
    try:
        model = meta_model(construct_config(config.model_type, _head_settings(settings), ""), implementation)
    except InfcError:
        raise refusal from None
    is_declared = any(settings.get(name) for name in DRAFT_LAYER_COUNTS) or any(
        each.startswith("^mtp") for each in model._keys_to_ignore_on_load_unexpected or ()
    )
    layer = model.base_model.layers[0] if is_declared else None
    norm = getattr(layer, "input_layernorm", None) or next(
        (each for each in (layer or model).modules() if type(each).__name__.endswith("RMSNorm")), None
    )
    if not (layer and norm) or settings.get("mtp_hidden_states_first"):
        raise refusal
    make_norm = partial(norm.__class__, eps=settings.get("rms_norm_eps") or config.layer_norm_epsilon)
    has_streams = config.model_type not in _ONE_STREAM and settings.keys() & {"hc_count", "hc_mult"}
    if config.model_type in _ONE_STREAM:
        del layer.attn_hc, layer.ffn_hc
        layer.forward = partial(_plain_layer, layer)
    with torch.device("meta"):
        model.mtp = (_StreamInputs if has_streams else _JoinedInputs)(make_norm, config)
    model.mtp.attach(model)
    return model


def _head_settings(settings: dict[str, Any]) -> dict[str, Any]:
    if blocks := settings.get("mtp_layers_block_type"):
        return settings | {"layers_block_type": blocks}
    kinds, mlps = settings.get("layer_types") or _ATTENTION, settings.get("mlp_layer_types") or ()
    attention = next((kind for kind in _ATTENTION if kind in kinds), "sliding_attention")
    own = {
        "layer_types": [attention],
        "mlp_layer_types": ["moe" if {"moe", "hash_moe"} & set(mlps) else "sparse"],
        "first_k_dense_replace": 0,
        "indexer_types": ["full"],
        "ple_layer_ids": [],
        "hc_mult": 1 if settings["model_type"] in _ONE_STREAM else settings.get("hc_mult"),
    }
    return (
        settings | {name: value for name, value in own.items() if name in settings} | {"num_hidden_layers": 1}
    )


def hidden_before(shape: Shape) -> Any:
    """What the model, or the head itself, kept for the position before each token's."""
    recorder = _get_current_dispatch_mode()
    # The first token has no hidden state before it, and training left it out.
    recorder.attention_attributes["skips_first"] = True
    cache = recorder.build.emit(
        "cache", cache=HIDDEN, format="f16", shape=(1, math.prod(shape[2:])), axis=SLOTS
    )
    rows = recorder.build.emit("reshape", recorder.build.emit("recall", cache), shape=shape[2:])
    return recorder.new_tensor(TracedTensor(rows, shape), *shape)


class _JoinedInputs(torch.nn.Module):
    """Projects a token's embedding joined with the hidden state. Its names are those of Qwen's checkpoints."""

    def __init__(self, norm: Any, config: Any) -> None:
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (
            norm(config.hidden_size),
            norm(config.hidden_size),
        )
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def attach(self, model: Any) -> None:
        model.get_input_embeddings().register_forward_hook(lambda _, given, embedded: self(embedded))

    def forward(self, embedded: Any) -> Any:
        hidden = self.pre_fc_norm_hidden(hidden_before(tuple(embedded.shape)))
        return self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), hidden], -1))


class _StreamInputs(torch.nn.Module):
    """Adds a projection of the embedding to one of each residual stream, as the model's last layer left them."""

    def __init__(self, norm: Any, config: Any) -> None:
        super().__init__()
        self._width = width = config.hidden_size
        self.pre_fc_norm_embedding = norm(width)
        # Qwen4 has gains for each stream, and DeepSeek-V4's streams share theirs.
        streams = getattr(config, "hc_count", None)
        self.pre_fc_norm_hidden = norm(streams * width, group_size=width) if streams else norm(width)
        self.fc_embedding, self.fc_hidden = (torch.nn.Linear(width, width, bias=False) for _ in range(2))

    def attach(self, model: Any) -> None:
        model.base_model.layers[0].register_forward_pre_hook(lambda _, given: (self(given[0]), *given[1:]))

    def forward(self, copies: Any) -> Any:
        """It takes the streams that a model starts with, each of which is the embedding."""
        embedded = self.fc_embedding(self.pre_fc_norm_embedding(copies.flatten(2)[..., : self._width]))
        streams = self.pre_fc_norm_hidden(hidden_before(tuple(copies.shape))).flatten(2)
        parts = [self.fc_hidden(stream) + embedded for stream in streams.split(self._width, -1)]
        return torch.cat(parts, -1).view(copies.shape)


def _plain_layer(layer: Any, streams: Any, input_ids: Any = None, **inputs: Any) -> tuple[Any, None]:
    """Stands in for the `forward` of a layer that has one stream, and nothing to mix it with."""
    hidden = streams.squeeze(2)
    hidden = hidden + layer.self_attn(hidden_states=layer.input_layernorm(hidden), **inputs)[0]
    return (hidden + layer.mlp(layer.post_attention_layernorm(hidden))).unsqueeze(2), None
