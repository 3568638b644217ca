"""The names of the files in an artifact's folder, and how to tell such a folder from a model's."""

import os
from pathlib import Path

from infc.errors import InfcError

KERNEL_IR, MODEL_IR = "kernels/kernels.ir", "model.ir"
TOKENIZER, RESPONSE_TEMPLATE = "tokenizer.json", "response_template.json"
CHAT_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "chat_template.tool_use.jinja"}
"""The file of each template that a request can select, by transformers' name for it."""


def program_ir(name: str) -> str:
    """The file with a program's final IR, from which all its kernels can be made again."""
    return f"{name}.ir"


def refuse_archive(path: Path) -> None:
    """Artifacts travel as tar files, as the example workflow publishes them."""
    if path.name.endswith((".tar", ".tar.gz", ".tgz")) and path.is_file():
        raise InfcError(f"{path} is an archive. Unpack it with `tar -xf`, and give the folder.")


def is_artifact(path: Path) -> bool:
    """Whether a folder is an artifact, and not a model that has a manifest.json of its own."""
    names = "manifest.json", "config.json", MODEL_IR, "kernels"
    manifest, config, ir, kernels = (os.access(path / name, os.F_OK) for name in names)
    return manifest and not config and (ir or kernels)
