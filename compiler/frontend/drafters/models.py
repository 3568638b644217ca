"""Builds each drafter out of transformers' Llama or Qwen3 layers, with meta tensors.

Parameters have the names of the published checkpoints. Some, such as `fc`, are there only to be found in the files:
`graphs.py` writes the ops that read them.
"""

from functools import partial
from typing import Any

import torch
from torch.nn import Embedding, Linear, Module, ModuleList, Parameter
from torch.utils._python_dispatch import _get_current_dispatch_mode

from infc.compiler.frontend.drafters.settings import (
    DFlash2Settings,
    DFlashSettings,
    DrafterSettings,
    Eagle3Settings,
)
from infc.compiler.frontend.torch.custom_ops import IMPLEMENTATION
from infc.compiler.frontend.torch.draft_head import hidden_before
from infc.compiler.frontend.torch.meta_model import construct_config, meta_model
from infc.compiler.frontend.torch.taps import record_op
from infc.errors import InfcError

_NOT_FOR_LAYERS = "quantization_config", "is_causal"


def meta_drafter(settings: DrafterSettings, taps: int, tap_width: int, file: str) -> Any:
    """`taps` hidden states of the model, each of `tap_width`, are its input."""
    plain = {key: value for key, value in settings.decoder.items() if key not in _NOT_FOR_LAYERS}
    config = construct_config(plain["model_type"], plain | {"tie_word_embeddings": False}, file)
    rope = config.rope_parameters
    if "rope_type" not in rope or rope.get("partial_rotary_factor", 1) != 1:
        raise InfcError(f"{file} should have one rotary embedding, for whole heads. Choose another drafter.")
    # Llama's code has no windows, so they go straight to the attention ops.
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    if set(kinds) - {"full_attention", "sliding_attention"}:
        raise InfcError(f"{file} should have only full and sliding attention in layer_types. Mend it.")
    window = getattr(config, "sliding_window", None) or 0
    config.layer_types, config.sliding_window = ["full_attention"] * len(kinds), None
    model = meta_model(config, IMPLEMENTATION)
    for layer, kind in zip(model.model.layers, kinds, strict=True):
        is_sliding = kind == "sliding_attention"
        attributes = {"window": window * is_sliding}
        if isinstance(settings, DFlashSettings):
            if 0 < attributes["window"] < settings.block_size:
                raise InfcError(f"{file} has a sliding_window that is shorter than its block_size. Mend it.")
            is_causal = is_sliding if settings.is_causal is None else settings.is_causal
            attributes |= {} if is_causal else {"bidirectional": True}
        layer.self_attn.register_forward_pre_hook(partial(_set_attention, attributes))
    with torch.device("meta"):
        model.model.fc = Linear(taps * tap_width, config.hidden_size, bias=False)
        if isinstance(settings, Eagle3Settings):
            _make_eagle3(model, settings, taps, tap_width)
        else:
            _make_dflash(model, settings)
        if isinstance(settings, DFlash2Settings):
            _make_dflash2(model, settings, file)
    return model


def _set_attention(attributes: dict[str, int], *unused: object) -> None:
    shared = _get_current_dispatch_mode().attention_attributes
    shared.pop("bidirectional", None)
    shared.update(attributes)


def _norm(model: Any, width: int) -> Any:
    return type(model.model.norm)(width, eps=model.config.rms_norm_eps)


def _make_eagle3(model: Any, settings: Eagle3Settings, taps: int, tap_width: int) -> None:
    decoder, first, width = model.model, model.model.layers[0], model.config.hidden_size
    for name in "q_proj", "k_proj", "v_proj":
        old = getattr(first.self_attn, name)
        setattr(first.self_attn, name, Linear(2 * width, old.out_features, bias=old.bias is not None))
    first.hidden_norm = _norm(model, width)
    first.forward = partial(_eagle3_layer, first, settings.norm_before_residual)
    if settings.norm_before_fc:
        decoder.input_norm = _norm(model, taps * tap_width)
    if settings.fc_norm:
        decoder.fc_norm = ModuleList(_norm(model, tap_width) for _ in range(taps))
    model.lm_head = Linear(width, settings.draft_vocab_size or model.config.vocab_size, bias=False)
    # The marked state is what the next draft token reads, in place of the model's.
    reader = model.lm_head if settings.norm_output else decoder.norm
    reader.register_forward_pre_hook(lambda _, given: record_op("tap", given[0], layer=len(decoder.layers)))


def _eagle3_layer(layer: Any, norm_before_residual: bool, embedded: Any, **inputs: Any) -> Any:
    """Stands in for the first layer's `forward`. Attention reads a token beside the hidden state before it."""
    hidden = hidden_before(tuple(embedded.shape))
    normed = layer.hidden_norm(hidden)
    joined = torch.cat([layer.input_layernorm(embedded), normed], -1)
    hidden = (normed if norm_before_residual else hidden) + layer.self_attn(hidden_states=joined, **inputs)[0]
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def _make_dflash(model: Any, settings: DFlashSettings) -> None:
    def scaled(module: object, given: object, logits: Any) -> Any:
        logits, cap = logits * settings.output_multiplier, settings.final_logit_softcapping or 0
        return torch.tanh(logits / cap) * cap if cap > 0 else logits

    model.model.hidden_norm = _norm(model, model.config.hidden_size)
    model.model.embed_tokens.register_forward_hook(lambda _, __, rows: rows * settings.input_embedding_scale)
    model.lm_head.register_forward_hook(scaled)


def _make_dflash2(model: Any, settings: DFlash2Settings, file: str) -> None:
    width, vocabulary = model.config.hidden_size, model.config.vocab_size
    if width % settings.conv_group_size or settings.selector_top_k > vocabulary:
        raise InfcError(
            f"In {file}, conv_group_size should divide hidden_size, and selector_top_k should be within "
            "vocab_size. Mend it."
        )
    for layer in model.model.layers:
        layer.attention_conv, layer.mlp_conv = (_BlockConvolution(width, settings) for _ in range(2))
        layer.forward = partial(_dflash2_layer, layer)
    model.model.candidate_selector = selector = Module()
    selector.hidden_projection = Linear(width, settings.selector_rank, bias=False)
    selector.predecessor_codebook = Embedding(vocabulary, settings.selector_rank)
    selector.successor_codebook = Embedding(vocabulary, settings.selector_rank)


def _dflash2_layer(layer: Any, hidden: Any, **inputs: Any) -> Any:
    def attend(rows: Any) -> Any:
        return layer.self_attn(hidden_states=rows, **inputs)[0]

    hidden = hidden + layer.attention_conv(attend, layer.input_layernorm(hidden))
    return hidden + layer.mlp_conv(layer.mlp, layer.post_attention_layernorm(hidden))


class _BlockConvolution(Module):
    """Convolves a branch's input and its output along the block, with taps that partly follow the input."""

    def __init__(self, width: int, settings: DFlash2Settings) -> None:
        super().__init__()
        self._taps, self._groups = settings.conv_kernel_size, width // settings.conv_group_size
        self.base_kernel = Parameter(torch.empty(2, self._taps, width))
        self.kernel_projection = Linear(width, 2 * self._taps * self._groups, bias=False)

    def forward(self, branch: Any, normed: Any) -> Any:
        changes = self.kernel_projection(normed)
        return self._convolve(branch(self._convolve(normed, changes, 0)), changes, 1)

    def _convolve(self, rows: Any, changes: Any, side: int) -> Any:
        groups, terms = self._groups, []
        for tap in range(self._taps):
            first = (side * self._taps + tap) * groups
            weights = (
                self.base_kernel[side, tap].view(groups, -1) + changes[..., first : first + groups, None]
            )
            earlier = record_op("shift", rows, distance=tap) if tap else rows
            terms.append(weights * earlier.unflatten(-1, (groups, -1)))
        return sum(terms[1:], terms[0]).flatten(-2)
