"""Qwen3.8-Flash-Next: Qwen3.5's layers, with an indexer, a residual of several streams and a table of n-grams."""

from dataclasses import replace

from pydantic import Field

from infc.artifact.schema.sources import MapValues, WeightSource
from infc.compiler.frontend.gguf.families import delta_net
from infc.compiler.frontend.gguf.families.family import Tensors, layer_word
from infc.compiler.frontend.gguf.families.sparse import IndexerKeys
from infc.compiler.frontend.gguf.hyperparameters import Count, Hyperparameters, MetadataGroup, Settings, Size

_QWEN35 = delta_net.FAMILIES["qwen35moe"]
_TABLE = "per_layer_token_embd.weight"


class _Qwen4Keys(MetadataGroup):
    streams: Size = Field(alias="hyper_connection.count", le=8)
    rank: Size = Field(alias="hyper_connection.low_rank")
    ratios: list[Count] = Field(alias="attention.compress_ratios")
    ngram_layers: list[Count] = Field([], alias="ple.layers", max_length=1)


class _NgramKeys(MetadataGroup):
    ngram_size: Size = Field(alias="ple.ngram_size", le=16)
    heads_per_ngram: Size = Field(alias="ple.heads_per_ngram", le=64)
    ple_conv_kernel_size: Size = Field(alias="ple.conv_kernel")
    eos_token_id: Count = Field(alias="ple.eos_token_id")


def _qwen4(hparams: Hyperparameters, common: Settings) -> Settings:
    own, indexer, settings = (
        hparams.group(_Qwen4Keys),
        hparams.group(IndexerKeys),
        _QWEN35.configure(hparams, common),
    )
    ratios = hparams.by_layer("attention.compress_ratios", own.ratios)
    blocks = {
        ratio for ratio, kind in zip(ratios, settings["layer_types"], strict=True) if kind == "full_attention"
    }
    if len(blocks) != 1 or 0 in blocks:
        hparams.refuse(
            "has attention layers with no block size in attention.compress_ratios, or with several"
        )
    settings |= {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_count": own.streams,
        "hc_lowrank": own.rank,
        "indexer_n_heads": indexer.heads,
        "indexer_kv_heads": 1,
        "indexer_head_dim": indexer.width,
        "indexer_budget": indexer.budget,
        "indexer_compress_ratio": blocks.pop(),
    }
    return settings | (_ngrams(hparams, own.ngram_layers[0]) if own.ngram_layers else {})


def _ngrams(hparams: Hyperparameters, layer: int) -> Settings:
    own, table = hparams.group(_NgramKeys), hparams.model.tensors.get(_TABLE)
    if not table or len(table.shape) != 2:
        hparams.mismatch(f"lacks the matrix {_TABLE}")
    return own.model_dump() | {
        "ple_layer_ids": [layer + 1],
        "ple_embed_dim": (own.ngram_size - 1) * own.heads_per_ngram * table.shape[1],
        # These give the model a table of the file's size. Each head's rows then come from the metadata.
        "ngram_vocab_size_base": 2,
        "make_ngram_vocab_size_divisible_by": table.shape[0],
    }


def _restore(tensors: Tensors, name: str) -> WeightSource:
    if ".indexer.qk_proj." in name:
        shape, keys = tensors.shape(name), tensors.settings["indexer_head_dim"]
        parts = [name.replace("qk_proj", f"{part}_proj") for part in "qk"]
        return tensors.join(parts, shape, (shape[0] - keys, keys))
    source = _QWEN35.restore(tensors, name)
    return source.then(MapValues(offset=-1)) if layer_word(name).startswith("ple_norm") else source


_MIXER = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
FAMILIES = {
    "qwen4exp": replace(
        _QWEN35,
        configure=_qwen4,
        named_like="qwen35moe",
        renamed={
            **_QWEN35.renamed,
            **{
                f"model.hyper_connection_mixer.{theirs}": f"output_hc_{ours}"
                for theirs, ours in _MIXER.items()
            },
            **{
                f"{module}_hyper_connection.{theirs}": f"hc_{place}_{ours}"
                for module, place in (("attn", "attn"), ("mlp", "ffn"))
                for theirs, ours in (_MIXER | {"block_inject_weight": "inject"}).items()
            },
            **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
            "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
            **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
            **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        },
        restore=_restore,
    )
}
