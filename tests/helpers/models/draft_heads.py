"""Small random models with multi-token-prediction layers, saved as their families publish them.

transformers' `MtpModel` is the reference where it has the family's head. The other references are the models' own
layers, joined as DeepSeek's published code, vLLM and SGLang join them.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

import support

# A draft head sees every token, which is what an indexer chooses while the context is within its budget.
_ROOMY = {"deepseek_v32": "index_topk", "glm5_next": "index_topk"} | dict.fromkeys(
    ["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"], "indexer_budget"
)


@dataclass(frozen=True)
class Reference:
    model: torch.nn.Module
    head: Callable
    """Takes hidden states and the tokens after them, and gives its own hidden states and the input of `lm_head`."""
    reads_streams: bool = False

    @torch.no_grad()
    def drafts(self, known, count):
        """Each token is read with the hidden state before it, and each draft token with the head's own."""
        tokens, decoder, streams = torch.tensor([known]), self.model.get_decoder(), []
        with decoder.layers[-1].register_forward_hook(lambda _, given, result: streams.append(result)):
            hidden = decoder(tokens[:, :-1], use_cache=False).last_hidden_state
        hidden = streams[0] if self.reads_streams else hidden
        for _ in range(count):
            own, last = self.head(hidden, tokens[:, 1:])
            hidden = torch.cat([hidden, own[:, -1:]], 1)
            tokens = torch.cat([tokens, self.model.lm_head(last[:, -1:]).argmax(-1)], 1)
        return tokens[0, len(known) :].tolist()


def _model(family, **changes):
    roomy = {_ROOMY[family]: 64} if family in _ROOMY else {}
    return support.family_model(family, **roomy, **changes)


def _save(model, folder, parts):
    """Makes each module of `parts` random, and adds it to the checkpoint under its prefix."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for prefix, module in parts.items():
        for name, tensor in module.state_dict().items():
            tensors[f"{prefix}.{name}"] = tensor.normal_(float(tensor.ndim == 1), 0.15)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _positions(tokens):
    return torch.arange(1, tokens.shape[1] + 1)[None]


def _run(head, hidden, tokens):
    return (head.forward_layer(0, hidden, _positions(tokens), None, input_ids=tokens),) * 2


def _after_the_last_layer(family, folder):
    model = _model(family, num_nextn_predict_layers=1)
    if family == "deepseek_v32":
        model.config.num_mtp_layers = 1
        model.config.mtp_layer_types, model.config.mtp_mlp_layer_types = ["indexed_attention"], ["sparse"]
    [layer], last = (
        (head := MtpModel(model, 1).eval()).layers,
        f"model.layers.{model.config.num_hidden_layers}",
    )
    parts = {f"{last}.{part}": getattr(layer, part) for part in ("eh_proj", "enorm", "hnorm")}
    _save(model, folder, parts | {last: layer.mtp_block, f"{last}.shared_head.norm": layer.post_norm})
    return Reference(model, partial(_run, head))


def _ernie(family, folder):
    model = _model(family, num_nextn_predict_layers=1)
    [layer] = (head := MtpModel(model, 1).eval()).layers
    layer.post_norm = model.model.norm
    names = {"mtp_block": "block", "eh_proj": "linear_proj", "enorm": "emb_norm", "hnorm": "hidden_norm"}
    _save(model, folder, {f"model.mtp_{name}.0": getattr(layer, part) for part, name in names.items()})
    return Reference(model, partial(_run, head))


def _qwen4(family, folder):
    model = _model(family)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["indexed_attention"]
    [layer], streams = (head := MtpModel(model, 1).eval()).layers, []
    names = {"e_proj": "fc_embedding", "h_proj": "fc_hidden", "mtp_block": "layers.0"}
    names |= {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    _save(model, folder, {f"mtp.{names.get(name, name)}": part for name, part in layer.named_children()})
    layer.mtp_block.register_forward_hook(lambda _, given, result: streams.append(result))

    def run(hidden, tokens):
        _, last = _run(head, hidden, tokens)
        return streams.pop(), last

    return Reference(model, run, reads_streams=True)


def _inputs(norm, width, *projections):
    """The two norms before a head's layer, and its projections."""
    linears = {name: torch.nn.Linear(width * (len(name) - 5), width, bias=False) for name in projections}
    return torch.nn.ModuleDict({"enorm": copy.deepcopy(norm), "hnorm": copy.deepcopy(norm)} | linears)


def _joined(model, inputs, hidden, tokens):
    embedded = model.get_input_embeddings()(tokens)
    return inputs.eh_proj(torch.cat([inputs.enorm(embedded), inputs.hnorm(hidden)], -1))


def _nemotron(family, folder):
    model = _model(family, num_nextn_predict_layers=1)
    short = _model(family, layers_block_type=["full_attention", "moe"]).model
    inputs = _inputs(short.norm_f, model.config.hidden_size, "eh_proj")
    parts = {f"mtp.layers.0.{name}": part for name, part in inputs.items()}
    _save(model, folder, parts | {"mtp.layers": short.layers, "mtp.layers.1.final_layernorm": short.norm_f})

    def run(hidden, tokens):
        return (short(inputs_embeds=_joined(model, inputs, hidden, tokens)).last_hidden_state,) * 2

    return Reference(model, run)


class _Unmixed(torch.nn.Module):
    """In the place of a hyper-connection, it leaves a layer with one stream a plain residual."""

    def forward(self, streams):
        return streams.new_ones(1, 1, 1), streams.new_ones(1, 1, 1, 1), streams[:, :, 0]


def _glm5(family, folder):
    model = _model(family, num_nextn_predict_layers=1)
    own = {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"], "indexer_types": ["full"]}
    short = _model(family, num_hidden_layers=1, hc_mult=1, **own).get_decoder()
    [layer], inputs = short.layers, _inputs(short.norm, short.config.hidden_size, "eh_proj")
    layer.attn_hc = layer.ffn_hc = _Unmixed()
    last = f"model.language_model.layers.{model.config.text_config.num_hidden_layers}"
    parts = {f"{last}.{name}": part for name, part in inputs.items()}
    _save(model, folder, parts | {last: layer, f"{last}.shared_head.norm": short.norm})

    def run(hidden, tokens):
        return (short(inputs_embeds=_joined(model, inputs, hidden, tokens)).last_hidden_state,) * 2

    return Reference(model, run)


def _deepseek_v4(family, folder):
    model = _model(family, num_nextn_predict_layers=1)
    short = _model(family, num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["moe"])
    for tensor in short.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    decoder, inputs = short.model, _inputs(short.model.norm, short.config.hidden_size, "e_proj", "h_proj")
    _save(model, folder, {f"mtp.0.{name}": part for name, part in inputs.items()})
    # Saving gives the layer's tensors DeepSeek's names.
    short.save_pretrained(folder / "head")
    tensors, own = (load_file(each / "model.safetensors") for each in (folder, folder / "head"))
    for name, tensor in own.items():
        if (name := name.removeprefix("model.")).startswith(("layers.", "hc_head", "norm.")):
            tensors["mtp.0." + name.removeprefix("layers.0.")] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def run(hidden, tokens):
        embedded, [layer], streams = model.get_input_embeddings()(tokens), decoder.layers, []
        mixed = inputs.e_proj(inputs.enorm(embedded)).unsqueeze(2) + inputs.h_proj(inputs.hnorm(hidden))
        with (
            layer.register_forward_pre_hook(lambda _, given: (mixed,)),
            layer.register_forward_hook(lambda _, given, result: streams.append(result)),
        ):
            last = decoder(tokens, position_ids=_positions(tokens), use_cache=False).last_hidden_state
        return streams[0], last

    return Reference(model, run, reads_streams=True)


HEADS = {
    **dict.fromkeys(["deepseek_v3", "glm4_moe", "deepseek_v32"], _after_the_last_layer),
    **dict.fromkeys(["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"], _qwen4),
    "ernie4_5_moe": _ernie,
    "nemotron_h": _nemotron,
    "glm5_next": _glm5,
    "deepseek_v4": _deepseek_v4,
}
"""Each takes a family and a folder to save it in, and gives its `Reference`."""
