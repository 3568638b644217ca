"""The transforms that undo what llama.cpp's converter does to each architecture's tensors."""

import re

from infc.artifact.schema.sources import Concatenate, MapValues, Permute, Stack, Transpose, WeightSource
from infc.compiler.frontend.gguf.config.architectures import GgufConfig
from infc.compiler.frontend.gguf.config.qwen3_next import HYBRIDS, DeltaNetHeads
from infc.compiler.frontend.gguf.tensors.finder import TensorFinder
from infc.compiler.frontend.torch.recorder import ExpertStack
from infc.errors import InfcError
from infc.weights.transforms import permute

_ROTATED = re.compile(r"blk\.\d+\.attn_[qk]\.")
_NORMS_PLUS_ONE = "gemma2", "gemma3", *HYBRIDS


def is_transposed(architecture: str, name: str) -> bool:
    """Whether a matrix is in one of GPT-2's layers, which transformers keeps as [inputs, outputs]."""
    return (
        architecture == "gpt2" and name.startswith("blk.") and name.endswith(".weight") and "norm" not in name
    )


def find_parameter(tensors: TensorFinder, config: GgufConfig, name: str) -> WeightSource:
    """The source of transformers' parameter, given GGUF's name for it."""
    architecture, settings = config.architecture, config.settings
    word = name.split(".")[2] if name.startswith("blk.") else ""
    source = _qwen3_next(tensors, name, word, config) if architecture == "qwen3next" else tensors.find(name)
    if architecture in ("qwen35", "qwen35moe"):
        source = _with_grouped_heads(source, word, DeltaNetHeads.of(settings))
    if architecture == "llama" and _ROTATED.match(name):
        # llama.cpp rotates neighbouring pairs where transformers rotates a head's halves.
        return source.then(Permute(ranges=((0, settings["head_dim"], 2), (1, settings["head_dim"], 2))))
    if architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight") and word != "ssm_norm":
        return source.then(MapValues(offset=-1))
    if word == "ssm_a":
        return source.then(MapValues(scale=-1, log=True))
    return source.then(Transpose()) if is_transposed(architecture, name) else source


def find_experts(tensors: TensorFinder, name: str, stack: ExpertStack) -> WeightSource:
    """The source of a layer's experts. The first Mixtral files have a tensor for each."""
    separate, rows = (
        [name.replace("_exps.", f".{expert}.") for expert in range(stack.experts)],
        len(stack.rows),
    )
    if not stack.columns:
        return tensors.find(name)
    if separate[0] not in tensors.stored:
        return tensors.find(name).then(Stack(rows=rows))
    first, *others = (tensors.take(each, (rows, stack.columns)) for each in separate)
    if len(kinds := {tensors.stored[each].kind for each in separate}) > 1:
        raise InfcError(
            f"In {tensors.model.label}, {separate[0]} and the other experts of its layer are of the types "
            f"{' and '.join(sorted(kinds))}, and infc needs one. Download a file made by a current llama.cpp."
        )
    return first.then(Stack(rows=rows, others=tuple(others)))


def _qwen3_next(tensors: TensorFinder, name: str, word: str, config: GgufConfig) -> WeightSource:
    heads, width = DeltaNetHeads.of(config.settings), config.settings["hidden_size"]
    if word == "ssm_in" and name not in tensors.stored:
        qkv = tensors.take(name.replace(word, "attn_qkv"), (rows := 2 * heads.keys + heads.values, width))
        gate = tensors.take(name.replace(word, "attn_gate"), (heads.values, width))
        return qkv.then(Concatenate(rows=rows, other=gate)).then(permute(heads.by_key_head()))
    if word in ("ssm_beta", "ssm_alpha"):
        both = tensors.take(name.replace(word, "ssm_ba"), (2 * heads.value_heads, width))
        return both.then(permute(heads.beta_or_alpha(int(word == "ssm_alpha"))))
    return tensors.find(name)


def _with_grouped_heads(source: WeightSource, word: str, heads: DeltaNetHeads) -> WeightSource:
    if heads.key_heads in (1, heads.value_heads):
        return source
    match word:
        case "attn_qkv" | "ssm_conv1d":
            return source.then(permute(heads.interleaved(heads.value_width, before=2 * heads.keys)))
        case "attn_gate" | "ssm_out":
            return source.then(permute(heads.interleaved(heads.value_width), axis=word == "ssm_out"))
        case "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt":
            return source.then(permute(heads.interleaved(1)))
    return source
