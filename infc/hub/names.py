"""Reads the ways in which users name a model on the Hugging Face hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from infc.errors import InfcError
from infc.utils.paths import user_path

_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<before>[^:]+))?(:(?P<inside>[^/@][^@]*)(@(?P<after>.+))?)?"
)
# `Path` turns the two slashes after a scheme into one.
_SCHEME = r"https?://?"
_PAGE = re.compile(
    r"(?P<repository>\w[\w.-]*(/\w[\w.-]*?)??)(\.git)?"
    r"(/(?P<view>tree|blob|resolve|raw|commits?)/(?P<revision>refs/\w+/[^/]+|[^/]+)(/(?P<inside>.+))?)?"
)
_MODEL_FILES = ".gguf", ".onnx", ".safetensors"


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str = "main"
    folder: str = ""
    """A subfolder of the repository."""
    file: str = ""
    """A file in that folder, or a tag such as Q4_K_M."""

    def __str__(self) -> str:
        return self.repository + f"@{self.revision}" * (self.revision != "main")

    @property
    def is_gguf(self) -> bool:
        return bool(self.file) and not self.file.lower().endswith((".onnx", ".safetensors", ".json"))


def split_tag(model: str) -> tuple[Path, str] | None:
    """The parts of `FOLDER:TAG`, where the folder exists."""
    source, _, tag = model.rpartition(":")
    folder = user_path(source)
    return (folder, tag) if source and tag[:1] not in "/" and folder.is_dir() else None


def _is_on_disk(path: Path) -> bool:
    """Whether a path may exist. A broken link or a closed folder counts, or another's model would be fetched."""
    is_closed = os.path.isdir(path.parent) and not os.access(path.parent, os.X_OK)  # noqa: PTH112  It takes long names.
    return os.path.lexists(path) or is_closed


def parse_hub_name(model: str) -> HubName | None:
    """Reads `OWNER/NAME[@REVISION][:TAG]` or a web address. None for a path, and for anything that is on disk."""
    if _is_on_disk(user_path(model)) or split_tag(model):
        return None
    mirror = re.sub(f"^{_SCHEME}", "", os.environ.get("HF_ENDPOINT", "")).rstrip("/") or "hf.co"
    hosts = rf"({_SCHEME})?((www\.)?(hf|huggingface)\.co|{re.escape(mirror)})/|hf://?"
    if host := re.match(hosts, model := model.strip(), re.IGNORECASE):
        return _from_address(model, model[host.end() :])
    if re.match(_SCHEME, model):
        raise InfcError(
            f"{model} is not an address on the Hugging Face hub. Download the model and give its path, or set "
            "HF_ENDPOINT if that site is a mirror of the hub."
        )
    found = _from_name(model)
    is_path = found and not found.file and model.lower().endswith((*_MODEL_FILES, ".infc"))
    return None if is_path else found


def _from_name(name: str) -> HubName | None:
    if not (found := _NAME.fullmatch(name)):
        return None
    # Ollama adds this tag to a name that has none.
    inside = "" if found["inside"] in (None, "latest") else found["inside"]
    return _checked(found["repository"], found["before"] or found["after"], inside)


def _from_address(address: str, after_host: str) -> HubName:
    parts = urlsplit(f"//hub/{after_host}")
    path, name = parts.path.strip("/"), None
    if re.match("(datasets|spaces|collections)/", path):
        raise InfcError(f"{address} is among the hub's {path.partition('/')[0]}. Give a model's address.")
    if page := _PAGE.fullmatch(path):
        inside = unquote(page["inside"] or "")
        if page["view"] == "tree":
            inside += "/"
        elif not inside.lower().endswith(_MODEL_FILES):
            inside = inside[: inside.rfind("/") + 1]
        # A model's page shows the details of a GGUF file under this address.
        shown = parse_qs(parts.query).get("show_file_info", [""])[0]
        inside = shown if shown.lower().endswith(".gguf") else inside
        name = _checked(page["repository"], unquote(page["revision"] or ""), inside)
    if not (name := name or _from_name(unquote(path))):
        raise InfcError(f"{address} does not name a model. Give the address of its page, or OWNER/NAME.")
    return name


def _checked(repository: str, revision: str | None, inside: str) -> HubName | None:
    """Make a name, unless its revision or its folder would lead out of the hub's cache."""
    if ".." in f"{revision}/{inside}".split("/") or (revision or "").startswith("/"):
        return None
    folder, _, file = inside.rpartition("/")
    return HubName(repository, revision or "main", folder.strip("/"), file)
