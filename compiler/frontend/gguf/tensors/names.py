"""GGUF's name for each of a traced model's parameters."""

import re

import gguf

from infc.compiler.frontend.torch.recorder import ExpertStack

_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
# What the converter renames by itself, before it asks the gguf package.
_RENAMED = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.in_proj_qkvz.weight": "ssm_in.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
DRAFT_INPUT = "nextn.eh_proj.weight"
DRAFT_NORM = "nextn.shared_head_norm.weight"
_OF_DRAFT = {
    "mtp.fc.weight": DRAFT_INPUT,
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "model.norm.weight": DRAFT_NORM,
}


class TensorNameMap:
    def __init__(self, architecture: str, layers: int, draft_head: bool) -> None:
        """A draft head's one layer is the block after the model's last."""
        [known] = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._usual = gguf.get_tensor_name_map(known, layers + 1)
        self._first = layers if draft_head else 0

    def of_parameter(self, name: str) -> str:
        if self._first and name in _OF_DRAFT:
            return f"blk.{self._first}.{_OF_DRAFT[name]}"
        if match := _IN_LAYER.fullmatch(name):
            layer = self._first + int(match[1])
            if match[2] in _RENAMED:
                return f"blk.{layer}.{_RENAMED[match[2]]}"
            name = f"model.layers.{layer}.{match[2]}"
        return self._usual.get_name(name, (".weight", ".bias")) or name

    def of_stack(self, stack: ExpertStack) -> str:
        layer = self._first + int(stack.module.split(".")[2])
        return f"blk.{layer}.ffn_{stack.part}_exps.{'weight' if stack.columns else 'bias'}"
