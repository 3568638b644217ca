"""Makes a transformers config, applies `--rope-scaling` to it, and builds its model with no weights."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from infc.compiler.frontend.interface import ReadOptions
from infc.compiler.frontend.torch.text_models import causal_model, generates_text
from infc.errors import InfcError

_NOT_SCALING = (
    *("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    *("llama_4_scaling_beta", "mscale", "mscale_all_dim"),
)
"""The rope parameters that belong to the model, and so outlast `--rope-scaling`."""
_MAX_BUFFER = 1 << 24
"""The most numbers in a blank tensor that a model's code may go on to fill, as with a table of positions."""


def scale_rope(config: Any, rope_scaling: Mapping[str, Any] | None) -> Any:
    if rope_scaling is None:
        return config
    kind, old = config.model_type, getattr(config, "rope_parameters", None)
    if not old:
        raise InfcError(f"A {kind} model has no rotary embedding to scale. Leave out --rope-scaling.")
    # Where kinds of layer differ, those with a window never see far.
    by_layer, old = old if "full_attention" in old else None, old.get("full_attention", old)
    old = old.get("compress", old)
    new = {name: old[name] for name in _NOT_SCALING if name in old}
    new |= rope_scaling
    new["rope_type"] = new.pop("type", new.get("rope_type"))
    if new["rope_type"] not in (known := ["default", *ROPE_INIT_FUNCTIONS]):
        raise InfcError(f'--rope-scaling needs a "rope_type" among {", ".join(known)}.')
    if not isinstance(factor := new.get("factor", 1), int | float) or not factor >= 1:
        raise InfcError(f'The "factor" of --rope-scaling must be a number of at least 1, not {factor!r}.')
    trained = old.get("original_max_position_embeddings", config.max_position_embeddings)
    if new["rope_type"] in ("yarn", "llama3", "longrope"):
        trained = new.setdefault("original_max_position_embeddings", trained)
    if old.get("rope_type") == "proportional":
        raise InfcError(
            f"A {kind} model's proportional rotary embedding cannot be scaled. Leave out --rope-scaling."
        )
    settings = config.to_dict() | {"rope_parameters": by_layer | {"full_attention": new} if by_layer else new}
    # Dynamic scaling reads the trained length from this field.
    if new["rope_type"] != "dynamic":
        settings["max_position_embeddings"] = int(trained * factor)
    return construct_config(kind, settings, "--rope-scaling")


def construct_config(kind: str, settings: dict[str, Any], origin: str) -> Any:
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(dict(settings))
    except Exception as error:
        cause = " ".join(str(error).split())
        raise InfcError(f"transformers rejects {origin}: {cause}. Mend that setting.") from None


def choose_context(config: Any, options: ReadOptions) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    usual = limit = getattr(config, "max_position_embeddings", None)
    if rope.get("rope_type") == "dynamic":
        limit = int(config.max_position_embeddings * rope["factor"])
    if rope.get("rope_type") == "longrope":
        # The long table serves every position once it is chosen, so it is used only when asked for.
        usual = rope["original_max_position_embeddings"]
    return options.choose_context(usual, limit, ", or extend the model with --rope-scaling" if rope else "")


class _LargeTensorsOnMeta(TorchFunctionMode):
    """A parameter moves to the meta device only once it has been made, and a layer's experts can be 30 GB."""

    def __torch_function__(
        self, function: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.ones, torch.full, torch.randn, torch.rand):
            tensor = function(*args, **kwargs | {"device": "meta"})
            if tensor.numel() > _MAX_BUFFER:
                return tensor
        return function(*args, **kwargs)


def meta_model(config: Any, attention: str) -> Any:
    """Build a model with meta tensors for all that a checkpoint holds. Buffers that its code computes stay real."""

    def to_meta(module: object, name: str, parameter: Any) -> Any:
        return (
            parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
        )

    if not generates_text(config):
        raise InfcError(
            f"A {config.model_type} model does not generate text. Give a decoder-only language model."
        )
    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta), _LargeTensorsOnMeta():
        try:
            model = causal_model(
                config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
            )
        except Exception as error:
            raise InfcError(f"transformers cannot build this model: {error}. Check config.json.") from None
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers()):
        if name in stored and buffer.is_floating_point():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer.to("meta"))
    model.config._attn_implementation = model.config._experts_implementation = attention
    return model.eval()
