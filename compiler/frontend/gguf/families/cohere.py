"""Command R and its successors, whose attention and MLP read one LayerNorm."""

from infc.compiler.frontend.gguf.families.family import FIXED_ROPE_PATTERN, WINDOW, Family
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, MetadataGroup, Settings


class _CohereKeys(MetadataGroup):
    logit_scale: float = 0
    """It multiplies the logits, where Granite's divides them."""


def _command_r(hparams: Hyperparameters, common: Settings) -> Settings:
    return {
        "model_type": "cohere",
        "logit_scale": hparams.group(_CohereKeys).logit_scale or 1.0,
        "use_qk_norm": hparams.has("attn_q_norm.weight"),
    }


def _cohere2(hparams: Hyperparameters, common: Settings) -> Settings:
    return {
        "model_type": "cohere2",
        "logit_scale": hparams.required("logit_scale", hparams.group(_CohereKeys).logit_scale),
        "sliding_window": hparams.required(WINDOW, hparams.window),
        "layer_types": hparams.windows(4, hparams.window),
    }


FAMILIES = {
    "command-r": Family(_command_r, norm="layer", applied=("logit_scale",)),
    "cohere2": Family(_cohere2, norm="layer", applied=("logit_scale", WINDOW), harmless=FIXED_ROPE_PATTERN),
}
