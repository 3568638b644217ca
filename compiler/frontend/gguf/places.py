"""Finds the GGUF file that a name stands for, on a disk or on the hub."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import huggingface_hub.constants

from infc.artifact.links import hub_errors, is_hub_name, split_tag
from infc.compiler.frontend.folder import Folder
from infc.compiler.frontend.gguf.header import MAGIC
from infc.errors import InfcError

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = r"(?:UD-)?(?:[IT]?Q\d\w*|B?F16|FP?(?:16|32)|(?:MX|NV)FP4\w*)"
_NOT_MODELS = re.compile(r"mmproj|^\._|^imatrix", re.IGNORECASE)


def is_gguf(model: str) -> bool:
    path = Path(model).expanduser()
    if path.is_dir():
        is_checkpoint = (path / "config.json").is_file() and any(path.glob("*.safetensors"))
        return not is_checkpoint and bool(_models(_listing(path)))
    if path.suffix.lower() == ".gguf":
        return True
    # Ollama names its files by their hashes.
    return (
        Folder(path.parent).read(path.name, 0, 4) == MAGIC if path.is_file() else split_tag(model) is not None
    )


def holds_only_gguf(model: str) -> bool:
    """Whether a hub `name[@revision]` has GGUF files and no checkpoint."""
    if Path(model).exists() or not is_hub_name(model):
        return False
    repository, _, revision = model.partition("@")
    with suppress(InfcError):
        names = _list_hub(repository, revision)[1]
        return bool(_models(names)) and not any(name.endswith(".safetensors") for name in names)
    return False


def locate(model: str) -> tuple[Folder, str]:
    """The folder and the name of the file, or of one of its shards."""
    path = Path(model).expanduser()
    if path.is_file():
        return Folder(path.parent), path.name
    source, tag = (None if path.exists() else split_tag(model)) or (model, "")
    if (folder := Path(source).expanduser()).is_dir():
        chosen = folder / _choose(_listing(folder), source, tag)
        return Folder(chosen.parent), chosen.name
    if not tag and path.suffix.lower() == ".gguf":
        raise InfcError(
            f"There is no file {model}. Give a GGUF file's path, or a hub name such as OWNER/NAME:Q4_K_M."
        )
    repository, _, revision = source.partition("@")
    snapshot, names = _list_hub(repository, revision, tag)
    inner = PurePosixPath(_choose(names, source, tag))
    return Folder(snapshot / inner.parent, repository, snapshot.name, "/".join(inner.parts[:-1])), inner.name


def _listing(folder: Path, patterns: Iterable[str] = ("*", "*/*")) -> list[str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return [path.relative_to(folder).as_posix() for path in paths]


def _list_hub(repository: str, revision: str, tag: str = "") -> tuple[Path, list[str]]:
    """The folder for the commit in the hub's cache, and its files: with no network, those that are here."""
    cache = (
        Path(huggingface_hub.constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"
    )
    reference = cache / "refs" / (revision or "main")
    with hub_errors(f"{repository} is not a folder, and the hub did not supply it"):
        try:
            found = huggingface_hub.HfApi().model_info(repository, revision=revision or None, timeout=30)
        except Exception:
            snapshot = (
                cache
                / "snapshots"
                / (reference.read_text().strip() if reference.is_file() else reference.name)
            )
            models = _models(names := _listing(snapshot, ["**/*"]))
            if _matches(models, tag) if tag else models:
                return snapshot, names
            raise
    # Files are fetched by commit, so the client would never note which one the branch stands for.
    if found.sha != revision:
        with suppress(OSError):
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(str(found.sha))
    return cache / "snapshots" / str(found.sha), [file.rfilename for file in found.siblings or ()]


def _models(names: Iterable[str]) -> dict[str, str]:
    """One file for each model, by its path with no shard number or suffix."""
    return {
        SHARD.sub("", name)[: -len(".gguf")]: name
        for name in sorted(names, reverse=True)
        if name.lower().endswith(".gguf") and not _NOT_MODELS.search(PurePosixPath(name).name)
    }


def _matches(models: Iterable[str], tag: str) -> list[str]:
    """The closest: Q4_K means neither Q4_K_M nor, where there is a plain one, UD-Q4_K."""
    wanted = re.escape(SHARD.sub("", tag).lower().removesuffix(".gguf"))
    for pattern in f"^{wanted}$", f"(^|/){wanted}$", f"(?<!ud)[-_.]{wanted}$", f"(^|[-_./]){wanted}($|[-./])":
        if found := [model for model in models if re.search(pattern, model.lower())]:
            return found
    return []


def _choose(names: Iterable[str], source: str, tag: str) -> str:
    if not (models := _models(names)):
        raise InfcError(
            f"{source} has no GGUF model. Leave out the :{tag}, or give a repository of GGUF files."
        )
    found = _matches(models, tag) if tag else list(models)
    if len(found) == 1:
        return models[found[0]]
    tags = []
    for model in sorted(found or models):
        types = re.findall(rf"(?<![a-z\d]){_TYPE}", model, re.IGNORECASE)
        tags.append(types[-1] if types and _matches(models, types[-1]) == [model] else model)
    problem = f"{len(found) or 'no'} GGUF models" + f" for {tag}" * bool(tag)
    raise InfcError(
        f"{source} has {problem}. Name one, as in {source}:{tags[0]}. The choices: {', '.join(tags)}."
    )
