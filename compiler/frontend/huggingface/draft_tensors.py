"""Finds a multi-token-prediction layer among a checkpoint's tensors."""

import re
from collections.abc import Mapping

from infc.compiler.frontend.torch.draft_head import no_draft_head
from infc.files.safetensors import StoredTensor

_LAYER = r"(?:mtp\.layers\.0|mtp\.0|model\.layers\.{after})\."
"""Qwen's and Nemotron's layer, DeepSeek-V4's, and that of DeepSeek-V3 and GLM, which follows the model's last."""
_PLACES = {
    rf"{_LAYER}eh_proj\.|model\.mtp_linear_proj\.0\.": "mtp.fc.",
    rf"{_LAYER}enorm\.|model\.mtp_emb_norm\.0\.": "mtp.pre_fc_norm_embedding.",
    rf"{_LAYER}hnorm\.|model\.mtp_hidden_norm\.0\.": "mtp.pre_fc_norm_hidden.",
    rf"{_LAYER}e_proj\.": "mtp.fc_embedding.",
    rf"{_LAYER}h_proj\.": "mtp.fc_hidden.",
    rf"(?:mtp\.|mtp\.0\.|{_LAYER}shared_head\.)norm\.": "{base}norm.",
    r"mtp\.layers\.\d+\.final_layernorm\.": "{base}norm_f.",
    r"mtp\.(?:0\.)?(?=hc_head|hyper_connection_mixer)": "{base}",
    rf"{_LAYER}|model\.mtp_block\.0\.": "{base}layers.0.",
    r"mtp\.(?=layers\.)": "{base}",
    r"mtp\.": "mtp.",
}
"""The first pattern that matches the start of a name gives its place."""


def as_draft_head(
    stored: Mapping[str, StoredTensor], layers: int, model_name: str
) -> dict[str, StoredTensor]:
    """A checkpoint's tensors, with those of its draft head in the places of the model's own."""
    stored = {name.replace("language_model.", "", 1): tensor for name, tensor in stored.items()}
    firsts = (re.match(r"(model\.|backbone\.|)layers\.0\.", name) for name in stored)
    base, head = next((match[1] for match in firsts if match), ""), {}
    places = {re.compile(pattern.format(after=layers)): place for pattern, place in _PLACES.items()}
    for name, tensor in stored.items():
        for pattern, place in places.items():
            if match := pattern.match(name):
                head[place.format(base=base) + name[match.end() :]] = tensor
                break
    if not any(name.startswith(("mtp.fc.", "mtp.fc_hidden.")) for name in head):
        raise no_draft_head(model_name)
    # ERNIE's has no last norm of its own.
    return {name: tensor for name, tensor in stored.items() if not name.startswith(f"{base}layers.")} | head
