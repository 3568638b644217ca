"""OLMo 2, OLMo 3 and OLMoE."""

from infc.compiler.frontend.gguf.families.family import WINDOW, Family
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, Settings
from infc.compiler.frontend.gguf.rope import by_layer_type


def _olmo2(hparams: Hyperparameters, common: Settings) -> Settings:
    """A file with a window is OLMo 3."""
    if not hparams.window:
        return {"model_type": "olmo2"}
    own = {
        "model_type": "olmo3",
        "sliding_window": hparams.window,
        "layer_types": hparams.windows(4, hparams.window),
    }
    return own | by_layer_type(hparams, common["rope_parameters"], hparams.theta)


def _olmoe(hparams: Hyperparameters, common: Settings) -> Settings:
    experts = {"num_experts": hparams.experts, "num_experts_per_tok": hparams.experts_used}
    return experts | {"model_type": "olmoe", "norm_topk_prob": False}


FAMILIES = {"olmo2": Family(_olmo2, applied=(WINDOW,)), "olmoe": Family(_olmoe, experts="always")}
