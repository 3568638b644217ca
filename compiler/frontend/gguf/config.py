"""Turns a GGUF file's metadata into the settings of a transformers config.

transformers' own table drops rope scaling and head widths, and reads a model with experts as a dense one.
"""

from dataclasses import dataclass, field

from infc.compiler.frontend.gguf.checks import check_experts, check_sizes, refuse_unapplied_keys
from infc.compiler.frontend.gguf.families import FAMILIES
from infc.compiler.frontend.gguf.families.family import Family
from infc.compiler.frontend.gguf.hyperparameters import EMBEDDING, Hyperparameters, Settings
from infc.compiler.frontend.gguf.model import GgufModel
from infc.compiler.frontend.gguf.rope import ROPE_TENSORS
from infc.errors import InfcError


@dataclass(frozen=True)
class GgufConfig:
    family: Family = field(repr=False)
    """It stays out of the repr, which is hashed and must be the same in every process."""
    settings: Settings
    """Their model type is whichever has the file's biases and windows."""
    unused_prefixes: tuple[str, ...]
    """Of the tensors that belong in the file, and yet are no parameters of the model."""
    has_fixed_factors: bool
    """Whether a table scales the rotary frequencies, as in Llama 3, whose files omit the context before scaling."""


def read_gguf_config(model: GgufModel) -> GgufConfig:
    """Check a file's metadata, and choose the transformers model that computes what it describes."""
    family, hparams = _family(model), model.section(model.architecture, Hyperparameters, model=model)
    if "prism.hadamard.version" in model.metadata:
        hparams.refuse("has weights with a Hadamard transform folded in")
    if family.may_lack_draft and not any(".nextn." in name for name in model.tensors):
        last_is_stored = any(name.startswith(f"blk.{hparams.block_count - 1}.") for name in model.tensors)
        hparams = hparams.model_copy(update={"draft_layers": 0}) if last_is_stored else hparams
    check_sizes(hparams, family)
    check_experts(hparams, family)
    common = _common_settings(hparams, family)
    settings = common | family.configure(hparams, common)
    refuse_unapplied_keys(hparams, family, settings)
    drafts = (f"blk.{layer}." for layer in range(hparams.layers, hparams.block_count))
    has_table = common.get("rope_parameters", {}).get("rope_type") == "longrope"
    unused = *ROPE_TENSORS, *drafts, *family.ignored(settings)
    return GgufConfig(family, settings, unused, has_table and ROPE_TENSORS[0] in model.tensors)


def _family(model: GgufModel) -> Family:
    if problem := model.side_file_problem():
        raise InfcError(problem)
    if model.architecture not in FAMILIES:
        raise InfcError(
            f"{model.label} has the architecture {model.architecture[:80]!r}, which infc does not compile. From GGUF "
            f"it takes {', '.join(sorted(FAMILIES))}. For another model, give its safetensors checkpoint."
        )
    return FAMILIES[model.architecture]


def _common_settings(hparams: Hyperparameters, family: Family) -> Settings:
    tensors = hparams.model.tensors
    if family.norm == "rms":
        epsilon = hparams.required("attention.layer_norm_rms_epsilon", hparams.rms_epsilon)
    else:
        epsilon = hparams.required("attention.layer_norm_epsilon", hparams.epsilon)
    inner = next(filter(None, hparams.feed_forward_lengths), hparams.expert_length if hparams.experts else 0)
    settings = {
        "vocab_size": tensors[EMBEDDING].shape[0],
        "hidden_size": hparams.embedding_length,
        "intermediate_size": hparams.required("feed_forward_length", inner),
        "num_hidden_layers": hparams.layers,
        "num_attention_heads": hparams.heads,
        "num_key_value_heads": next(filter(None, hparams.kv_heads), hparams.heads),
        "head_dim": hparams.head_width,
        "max_position_embeddings": hparams.context_length,
        "rms_norm_eps" if family.norm == "rms" else "layer_norm_eps": epsilon,
        "tie_word_embeddings": "output.weight" not in tensors,
    } | dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    return settings | ({"rope_parameters": family.rope(hparams)} if family.rope else {})
