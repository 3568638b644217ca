"""Tells the GGUF files that are published beside a model from the model itself."""

import re

from infc.compiler.frontend.gguf.files.model import GgufModel

_BY_TYPE = {
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "mmproj": "a multimodal projector",
}
_BY_ARCHITECTURE = {
    "clip": "a multimodal projector",
    "controlvector": "a control vector",
    "eagle3|dflash.*|dspark|.*[-_](assistant|mtp)": "a draft that works only on another model's hidden states",
}


def side_file_problem(contents: GgufModel) -> str | None:
    """A message that says what the file is, or None if it is a model. Older files have no `general.type`."""
    label, tensors = contents.label, contents.tensors
    kind, architecture = (
        str(contents.metadata.get(f"general.{key}", "")) for key in ("type", "architecture")
    )
    known = (part for pattern, part in _BY_ARCHITECTURE.items() if re.fullmatch(pattern, architecture))
    if part := _BY_TYPE.get("adapter" if "adapter.type" in contents.metadata else kind) or next(known, None):
        return f"{label} is {part}, not a language model. Give the model's own file."
    if not tensors:
        return f"{label} has no tensors. A vocabulary alone serves only `infc tokenize`."
    if contents.metadata.get(f"{architecture}.nextn_predict_layers") and not any(
        name.startswith("blk.0.") for name in tensors
    ):
        return (
            f"{label} holds only a multi-token-prediction layer. Give a file of the whole model that "
            "includes the layer, with --draft builtin."
        )
    return None
