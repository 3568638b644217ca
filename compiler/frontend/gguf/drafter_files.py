"""Reads the GGUF files of llama.cpp's architectures `dflash` and `eagle3`."""

import re

import numpy as np
from pydantic import Field

from infc.artifact.schema.sources import Permute
from infc.compiler.frontend.drafters.importer import FoundTensors
from infc.compiler.frontend.drafters.settings import KNOWN_DRAFTERS, read_settings
from infc.compiler.frontend.gguf.checks import refuse_unapplied_keys
from infc.compiler.frontend.gguf.config import GgufConfig
from infc.compiler.frontend.gguf.families.family import WINDOW, Family, layer_word
from infc.compiler.frontend.gguf.families.llama import biases, qwen_windows
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, MetadataGroup, Settings
from infc.compiler.frontend.gguf.model import DRAFT_TOKENS, RECONVERT, abbreviate, read_gguf_model
from infc.compiler.frontend.gguf.rope import ROPE_TENSORS, whole_rope
from infc.compiler.frontend.gguf.tensors import TensorFinder
from infc.compiler.frontend.interface import FLOAT_FORMATS, Checkpoint
from infc.compiler.frontend.torch.trace import TracedModel
from infc.errors import InfcError

_NAMES = {
    r"^model\.embed_tokens": "token_embd",
    r"^model\.fc": "fc",
    r"^model\.hidden_norm": "enc.output_norm",
    r"^model\.norm": "output_norm",
    r"^lm_head": "output",
    r"^model\.candidate_selector\.([a-z]+)_\w+": r"selector_\1",
    r"^model\.layers": "blk",
    r"\.input_layernorm": ".attn_norm",
    r"\.hidden_norm": ".attn_norm_2",
    r"\.post_attention_layernorm": ".ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.([qkv])(?:_proj|(_norm))": r"attn_\1\2",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"attention_conv": "attn_conv",
    r"mlp_conv": "ffn_conv",
    r"\.base_kernel": "_base",
    r"\.kernel_projection": "_proj",
}
"""From the names of a drafter's parameters to GGUF's, in turn."""
_SCALES = "embedding_scale", "logit_scale", "final_logit_softcapping"


class _Eagle3Keys(MetadataGroup):
    eagle_aux_hidden_state_layer_ids: list[int] = Field(alias="target_layers", min_length=1)
    target_hidden_size: int | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


class _DFlashKeys(MetadataGroup):
    target_layers: list[int] = Field(min_length=1, exclude=True)
    """Those whose inputs it reads."""
    sample_from_anchor: bool = Field(False, exclude=True)
    block_size: int | None = None
    input_embedding_scale: float | None = Field(None, alias="embedding_scale")
    output_multiplier: float | None = Field(None, alias="logit_scale")
    final_logit_softcapping: float | None = None
    is_causal: bool | None = Field(None, alias="attention.causal")
    conv_kernel_size: int | None = None
    conv_group_size: int | None = None
    selector_rank: int | None = None
    selector_top_k: int | None = None


class GgufDrafter:
    """The `DrafterFiles` of a GGUF file."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = model = read_gguf_model(checkpoint.folder, checkpoint.main)
        self._has_weights, self.label = bool(checkpoint.weight_files), model.label
        if any(name.startswith("markov_") for name in model.tensors):
            raise InfcError(f"{self.label} has a Markov head, so it is a DSpark drafter. {KNOWN_DRAFTERS}")
        hparams = model.section(model.architecture, Hyperparameters, model=model)
        is_eagle = model.architecture == "eagle3"
        family = Family(_eagle3 if is_eagle else _dflash, applied=(WINDOW, *(() if is_eagle else _SCALES)))
        config = (layers := _layer_settings(hparams)) | family.configure(hparams, layers)
        refuse_unapplied_keys(hparams, family, config)
        self.settings = read_settings(config, self.label)
        self._config = GgufConfig(family, config, (*ROPE_TENSORS, DRAFT_TOKENS), False)

    def has(self, parameter: str) -> bool:
        return _gguf_name(parameter) in self._model.tensors

    def draft_tokens(self) -> np.ndarray | None:
        if not (tensor := self._model.tensors.get(DRAFT_TOKENS)):
            return None
        if tensor.kind not in ("I32", "I64"):
            self._model.mismatch(f"has a tensor {DRAFT_TOKENS} of {tensor.kind}, and not of integers")
        return np.frombuffer(tensor.file.read(tensor.offset, tensor.bytes), f"<i{int(tensor.kind[1:]) // 8}")

    def find_all(self, traced: TracedModel) -> FoundTensors:
        finder, width = TensorFinder(self._model, self._config), self._config.settings["head_dim"]
        formats, sources = {}, {}
        for (name, *_), shape in traced.parameters:
            source = finder.take(stored := _gguf_name(name), shape)
            # As in a Llama's file, neighbours rotate together in place of a head's halves.
            if self.settings.kind == "eagle3" and layer_word(stored) in ("attn_q", "attn_k"):
                source = source.then(Permute(ranges=((0, width, 2), (1, width, 2))))
            sources[name] = source
            formats[name] = source.format or FLOAT_FORMATS[self._model.tensors[stored].kind]
        if unused := [name for name in finder.unused if name not in self._config.unused_prefixes]:
            raise InfcError(
                f"{self.label} has tensors that a {self.settings.kind} drafter does not use: {abbreviate(unused)}. "
                f"{RECONVERT}"
            )
        return FoundTensors(formats, sources if self._has_weights else {}, {})


def _gguf_name(parameter: str) -> str:
    for pattern, replacement in _NAMES.items():
        parameter = re.sub(pattern, replacement, parameter)
    return parameter


def _layer_settings(hparams: Hyperparameters) -> Settings:
    """The vocabulary is the model's, which the converter copies."""
    metadata = hparams.model.metadata
    tokens = metadata.get("tokenizer.ggml.tokens")
    vocabulary = (
        len(tokens) if isinstance(tokens, list) else metadata.get(f"{hparams.model.architecture}.vocab_size")
    )
    settings = {
        "vocab_size": hparams.required("vocab_size", vocabulary),
        "hidden_size": hparams.embedding_length,
        "intermediate_size": hparams.required("feed_forward_length", hparams.feed_forward_lengths[0]),
        "num_hidden_layers": hparams.layers,
        "num_attention_heads": hparams.heads,
        "num_key_value_heads": hparams.kv_heads[0] or hparams.heads,
        "head_dim": hparams.head_width,
        "max_position_embeddings": hparams.context_length,
        "rms_norm_eps": hparams.required("attention.layer_norm_rms_epsilon", hparams.rms_epsilon),
        "rope_parameters": whole_rope(hparams),
    }
    return (
        settings | dict.fromkeys(["bos_token_id", "eos_token_id"]) | biases(hparams) | qwen_windows(hparams)
    )


def _eagle3(hparams: Hyperparameters, layers: Settings) -> Settings:
    head = hparams.model.tensors.get("output.weight")
    own = hparams.group(_Eagle3Keys).model_dump() | {"draft_vocab_size": head and head.shape[0]}
    return {"model_type": "llama", "eagle_config": own}


def _dflash(hparams: Hyperparameters, layers: Settings) -> Settings:
    if (keys := hparams.group(_DFlashKeys)).sample_from_anchor:
        hparams.refuse("drafts from a block's first row too")
    own = keys.model_dump(exclude_none=True) | {
        "target_layer_ids": [layer - 1 for layer in keys.target_layers],
        "mask_token_id": hparams.model.metadata.get("tokenizer.ggml.mask_token_id"),
    }
    architecture = "DFlash2DraftModel" if keys.selector_rank else "DFlashDraftModel"
    return {"model_type": "qwen3", "architectures": [architecture], "dflash_config": own}
