"""Recipes that undo what llama.cpp's converter does to each architecture's tensors."""

import re
from typing import Any

import numpy as np

from infc.artifact.schema.sources import TensorRef, WeightSource
from infc.compiler.frontend.common.imported_model import ExpertStack
from infc.compiler.frontend.gguf.config.architectures import GgufConfig
from infc.compiler.frontend.gguf.config.qwen3_next import HYBRIDS, DeltaNetHeads
from infc.compiler.frontend.gguf.tensors.finder import TensorFinder
from infc.errors import InfcError
from infc.weights.checkpoint_reader import as_runs

_ROTATED = re.compile(r"blk\.\d+\.attn_[qk]\.")
_NORMS_PLUS_ONE = "gemma2", "gemma3", *HYBRIDS


def is_transposed(architecture: str, name: str) -> bool:
    """GPT-2's layers keep [inputs, outputs] in transformers, and GGUF has every matrix the other way."""
    return (
        architecture == "gpt2" and name.startswith("blk.") and name.endswith(".weight") and "norm" not in name
    )


def find_parameter(tensors: TensorFinder, described: GgufConfig, name: str) -> WeightSource:
    architecture, settings = described.architecture, described.settings
    word = name.split(".")[2] if name.startswith("blk.") else ""
    is_next = architecture == "qwen3next"
    recipe = _of_qwen3_next(tensors, name, word, settings) if is_next else tensors.find(name)
    if architecture in ("qwen35", "qwen35moe"):
        recipe = _with_grouped_heads(recipe, word, DeltaNetHeads.of(settings))
    if architecture == "llama" and _ROTATED.match(name):
        # llama.cpp rotates neighbouring pairs where transformers rotates a head's halves.
        return _having(recipe, rotary_heads=tensors.stored[recipe.tensor].shape[0] // settings["head_dim"])
    if architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight") and word != "ssm_norm":
        return _having(recipe, stored_as="plus_one")
    if word == "ssm_a":
        return _having(recipe, stored_as="minus_exp")
    return _having(recipe, transposed=is_transposed(architecture, name))


def find_experts(tensors: TensorFinder, name: str, stack: ExpertStack) -> WeightSource:
    """The first Mixtral files have a tensor for each expert."""
    apart = [name.replace("_exps.", f".{expert}.") for expert in range(stack.experts)]
    if not stack.columns or apart[0] not in tensors.stored:
        return _having(tensors.find(name), expert_rows=stack.rows)
    members = tuple(tensors.take(each, (stack.rows, stack.columns)) for each in apart)
    if len(kinds := {tensors.stored[each].kind for each in apart}) > 1:
        raise InfcError(
            f"In {tensors.label}, {apart[0]} and the other experts of its layer are of the types "
            f"{' and '.join(sorted(kinds))}, and infc needs one. Download a file made by a current llama.cpp."
        )
    return _having(members[0], expert_rows=stack.rows, members=members)


def _of_qwen3_next(tensors: TensorFinder, name: str, word: str, settings: dict[str, Any]) -> WeightSource:
    heads, width = DeltaNetHeads.of(settings), settings["hidden_size"]
    if word == "ssm_in" and name not in tensors.stored:
        first = tensors.take(name.replace(word, "attn_qkv"), (2 * heads.keys + heads.values, width))
        gate = tensors.take(name.replace(word, "attn_gate"), (heads.values, width))
        rest = TensorRef(file=gate.file, tensor=gate.tensor, extent=gate.extent)
        return _reordered(_having(first, continued=rest), heads.by_key_head())
    if word in ("ssm_beta", "ssm_alpha"):
        both = tensors.take(name.replace(word, "ssm_ba"), (2 * heads.value_heads, width))
        return _reordered(both, heads.half(int(word == "ssm_alpha")))
    return tensors.find(name)


def _with_grouped_heads(recipe: WeightSource, word: str, heads: DeltaNetHeads) -> WeightSource:
    if heads.key_heads in (1, heads.value_heads):
        return recipe
    match word:
        case "attn_qkv" | "ssm_conv1d":
            return _reordered(recipe, heads.dealt(heads.value_width, before=2 * heads.keys))
        case "attn_gate":
            return _reordered(recipe, heads.dealt(heads.value_width))
        case "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt":
            return _reordered(recipe, heads.dealt(1))
        case "ssm_out":
            return _having(recipe, column_runs=as_runs(heads.dealt(heads.value_width)))
    return recipe


def _reordered(recipe: WeightSource, rows: np.ndarray) -> WeightSource:
    return _having(recipe, row_runs=as_runs(recipe.first_row + rows), first_row=0)


def _having(recipe: WeightSource, **fields: object) -> WeightSource:
    return recipe.model_copy(update=fields)
