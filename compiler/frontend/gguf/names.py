"""Gives GGUF's names to a traced model's weights. The gguf package knows most, and each family has the rest."""

import re
from collections.abc import Mapping

import gguf

from infc.compiler.frontend.gguf.config import GgufConfig
from infc.compiler.frontend.gguf.model import GgufModel
from infc.compiler.frontend.torch.trace import TracedModel

_IN_LAYER = re.compile(r"(\w+\.layers)\.(\d+)\.(.+)")
DRAFT_INPUT = "nextn.eh_proj.weight"
_OF_DRAFT = {
    "mtp.fc.weight": DRAFT_INPUT,
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.fc_embedding.weight": "nextn.eh_proj.0.weight",
    "mtp.fc_hidden.weight": "nextn.eh_proj.1.weight",
    "model.norm.weight": "nextn.shared_head_norm.weight",
    "model.hyper_connection_mixer.hc_norm.weight": "nextn.hc_head_norm.weight",
    "model.hyper_connection_mixer.input_mix_weight_down.weight": "nextn.hc_head_down.weight",
    "model.hyper_connection_mixer.input_mix_weight_up.weight": "nextn.hc_head_up.weight",
}
_OUTSIDE_LAYERS = {"lm_head.weight": "output.weight", "model.norm_f.weight": "output_norm.weight"}


def gguf_names(
    model: GgufModel, config: GgufConfig, traced: TracedModel, is_draft_head: bool
) -> dict[str, list[str]]:
    """GGUF's names for each of a traced model's weights. A tied one has several, and is stored under the last."""
    renamed, architecture = config.family.renamed, config.family.named_like or model.architecture
    [known] = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    layers = config.settings["num_hidden_layers"]
    usual = gguf.get_tensor_name_map(known, layers + 1)
    # A draft head's one layer is the block after the model's last.
    first = layers if is_draft_head else 0

    def translate(name: str) -> str:
        if is_draft_head and name in _OF_DRAFT:
            return f"blk.{first}.{_OF_DRAFT[name]}"
        if name.endswith(".ngram_embedding.weight"):
            return "per_layer_token_embd.weight"
        if match := _IN_LAYER.fullmatch(name):
            layer = first + int(match[2])
            if own := _renamed(match[3], renamed):
                return f"blk.{layer}.{own}"
            name = f"{match[1]}.{layer}.{match[3]}"
        own = _OUTSIDE_LAYERS.get(name) or _renamed(name, renamed)
        return own or usual.get_name(name, (".weight", ".bias")) or name

    def block(name: str) -> str:
        return f"blk.{first + int(name.split('.')[2])}"

    names = {own[0]: [translate(each) for each in own[::-1]] for own, _ in traced.parameters}
    for stack in traced.stacks:
        names[stack.name] = [
            f"{block(stack.name)}.ffn_{stack.part}_exps.{'weight' if stack.columns else 'bias'}"
        ]
    for heads in traced.head_stacks:
        part = f"{block(heads.name)}.attn_{'k' if heads.transposed else 'v'}_b.weight"
        names[heads.name] = names[heads.parameter] if heads.is_whole else [part]
    if is_draft_head and any(each not in model.tensors for each in names.get("model.norm.weight", ())):
        names["model.norm.weight"] = ["output_norm.weight"]
    return names


def _renamed(name: str, renamed: Mapping[str, str]) -> str | None:
    module, _, suffix = name.rpartition(".")
    if suffix == "e_score_correction_bias":
        return "exp_probs_b.bias"
    return f"{renamed[module]}.{suffix}" if module in renamed else renamed.get(name)
