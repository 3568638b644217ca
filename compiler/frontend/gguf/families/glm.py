"""GLM-4, and GLM-4.5 to 4.7 with experts. GLM-4.7-Flash is a `deepseek2`."""

import numpy as np
from pydantic import Field

from infc.artifact.schema.sources import WeightSource
from infc.compiler.frontend.gguf.families.family import Family, Tensors, layer_word
from infc.compiler.frontend.gguf.families.routers import ONLY_SIGMOID, ROUTER_KEYS, deepseek_experts
from infc.compiler.frontend.gguf.hyperparameters import Count, Hyperparameters, MetadataGroup, Settings
from infc.compiler.frontend.gguf.rope import partial_rope
from infc.weights.checkpoint_reader import permute


class _SectionKeys(MetadataGroup):
    sections: list[Count] = Field([0] * 4, alias="rope.dimension_sections", min_length=4, max_length=4)
    """How many pairs rotate by each coordinate of a picture's tokens. Text has its position in the first three."""

    @property
    def is_multimodal(self) -> bool:
        return all(self.sections[:2])


def _rope(hparams: Hyperparameters) -> Settings:
    if (own := hparams.group(_SectionKeys)).is_multimodal and own.sections[3]:
        hparams.refuse("has a fourth part in rope.dimension_sections")
    return partial_rope(hparams)


def _glm4(hparams: Hyperparameters, common: Settings) -> Settings:
    return {"model_type": "glm4", "attention_bias": hparams.has_query_bias}


def _restore_glm4(tensors: Tensors, name: str) -> WeightSource:
    """GLM-4 rotates neighbours. The file of a multimodal one has the first of every pair, and then the second."""
    source = tensors.find(name)
    if (
        layer_word(name) not in ("attn_q", "attn_k")
        or not tensors.model.section("glm4", _SectionKeys).is_multimodal
    ):
        return source
    width = tensors.settings["head_dim"]
    rotated = int(width * tensors.settings["rope_parameters"]["partial_rotary_factor"])
    return source.then(permute(np.append(np.arange(rotated).reshape(2, -1).T, np.arange(rotated, width))))


def _glm4_moe(hparams: Hyperparameters, common: Settings) -> Settings:
    return deepseek_experts(hparams) | {
        "model_type": "glm4_moe",
        "attention_bias": hparams.has_query_bias,
        "use_qk_norm": hparams.has("attn_q_norm.weight"),
    }


FAMILIES = {
    "glm4": Family(_glm4, rope=_rope, restore=_restore_glm4),
    "glm4moe": Family(
        _glm4_moe, rope=_rope, experts="always", has_draft=True, applied=ROUTER_KEYS, harmless=ONLY_SIGMOID
    ),
}
