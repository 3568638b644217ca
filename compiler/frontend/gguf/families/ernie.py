"""ERNIE 4.5, dense or with experts."""

from infc.compiler.frontend.gguf.families.family import GATING, SOFTMAX, Family
from infc.compiler.frontend.gguf.families.routers import RouterKeys
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, Settings


def _ernie(hparams: Hyperparameters, common: Settings) -> Settings:
    return {"model_type": "ernie4_5", "use_bias": hparams.has_query_bias}


def _ernie_moe(hparams: Hyperparameters, common: Settings) -> Settings:
    own, length = (
        hparams.group(RouterKeys),
        hparams.required("expert_feed_forward_length", hparams.expert_length),
    )
    return {
        "model_type": "ernie4_5_moe",
        "use_bias": hparams.has_query_bias,
        "moe_num_experts": hparams.experts,
        "moe_k": hparams.experts_used,
        "moe_intermediate_size": length,
        "moe_num_shared_experts": own.shared or hparams.shared_expert_length // length,
        "moe_layer_start_index": own.dense_layers,
        "moe_layer_end_index": hparams.layers - 1,
        "moe_layer_interval": hparams.required("interleave_moe_layer_step", own.step),
    }


FAMILIES = {
    "ernie4_5": Family(_ernie),
    # A bias is added to the softmax before the choice, so that cannot come after.
    "ernie4_5-moe": Family(_ernie_moe, experts="always", harmless={GATING: (0, SOFTMAX)}),
}
