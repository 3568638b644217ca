"""Finds the GGUF model that a path or a hub name stands for, checks its headers, and only then hashes its files."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from infc.build_cache.store import BuildCache
from infc.compiler.frontend.gguf.config import read_gguf_config
from infc.compiler.frontend.gguf.model import (
    DRAFTERS,
    MAGIC,
    SHARD,
    UnreadableGguf,
    abbreviate,
    read_gguf_model,
)
from infc.compiler.frontend.gguf.rope import ROPE_TENSORS
from infc.compiler.frontend.gguf.vocabulary import read_vocabulary
from infc.compiler.frontend.interface import (
    Checkpoint,
    DraftTarget,
    Frontend,
    ImportedDrafter,
    ImportedModel,
    ModelLocation,
    ReadOptions,
)
from infc.errors import InfcError, warn
from infc.files.records import FileDigest
from infc.hub.folder import ModelFolder
from infc.hub.names import HubName, split_tag
from infc.utils.paths import user_path
from infc.utils.progress import Progress

_TYPE = r"(?:UD-)?(?:[IT]?Q\d\w*|B?F16|FP?(?:16|32)|(?:MX|NV)FP4\w*)"
_PIECE = re.compile(r"\.gguf(\.part\d+of\d+|-split-[a-z]+)$", re.IGNORECASE)


class GgufFrontend(Frontend):
    def locate(self, model: str) -> ModelLocation | None:
        """Find a file, any of its shards, or the model in a folder or `FOLDER:TAG`."""
        if (path := user_path(model)).is_dir():
            names = (folder := ModelFolder(path)).glob("*", "*/*")
            is_checkpoint = folder.has("config.json") and any(path.glob("*.safetensors"))
            return _choose_model(folder, names, "") if _gguf_files(names) and not is_checkpoint else None
        is_named = path.suffix.lower() == ".gguf"
        if path.is_file():
            # Ollama names its files by their hashes.
            is_gguf = is_named or ModelFolder(path.parent).read(path.name, 0, 4) == MAGIC
            return ModelLocation(ModelFolder(path.parent), path.name) if is_gguf else None
        if tagged := split_tag(model):
            return _choose_model(folder := ModelFolder(tagged[0]), folder.glob("*", "*/*"), tagged[1])
        if is_named:
            raise InfcError(
                f"There is no file {model}. Give a GGUF file's path, or a hub name such as OWNER/NAME:Q4_K_M."
            )
        return None

    def locate_on_hub(self, name: HubName, root: ModelFolder) -> ModelLocation | None:
        folder, tag = root.inner(name.folder), name.file
        if not name.is_gguf and (
            tag or folder.glob("*.safetensors") or not _gguf_files(folder.glob("*", "*/*"))
        ):
            return None
        names = folder.glob("*", "*/*", "*/*/*")
        if folder.is_offline and not all(map(folder.is_remote, next(_matches(_gguf_files(names), tag), []))):
            # A closest match has been downloaded, and the headers of the others are out of reach.
            names = [name for name in names if not folder.is_remote(name)]
        return _choose_model(folder, names, tag)

    def open(
        self, at: ModelLocation, with_weights: bool, store: BuildCache, progress: Progress
    ) -> Checkpoint:
        model = read_gguf_model(*at)
        model.check_types()
        # The settings include the rotary factors, which are tensors.
        if model.architecture in DRAFTERS:
            shape = repr(list(map(model.vector, ROPE_TENSORS))).encode() + model.raw
        else:
            shape = repr(read_gguf_config(model)).encode() + model.raw
            read_vocabulary(model)
        names = [file.name for file in model.files]
        small_files = {"headers": FileDigest(bytes=len(shape), sha256=hashlib.sha256(shape).hexdigest())}
        weight_files = {name: at.folder.describe(name, store, progress) for name in names if with_weights}
        return Checkpoint(self, stem(names[0]) or "model", at.folder, names[0], small_files, weight_files)

    def read(self, checkpoint: Checkpoint, options: ReadOptions) -> ImportedModel:
        from infc.compiler.frontend.gguf.importer import import_gguf

        return import_gguf(checkpoint, options)

    def is_drafter(self, checkpoint: Checkpoint) -> bool:
        return read_gguf_model(checkpoint.folder, checkpoint.main, first_only=True).architecture in DRAFTERS

    def read_drafter(self, checkpoint: Checkpoint, target: DraftTarget) -> ImportedDrafter:
        from infc.compiler.frontend.drafters.importer import import_drafter
        from infc.compiler.frontend.gguf.drafter_files import GgufDrafter

        return import_drafter(checkpoint, GgufDrafter(checkpoint), target)

    def read_tokenizer(self, at: ModelLocation) -> Any:
        """This imports neither torch nor transformers."""
        from infc.compiler.frontend.gguf.tokenizer import build_tokenizer

        vocabulary = read_vocabulary(read_gguf_model(*at, first_only=True))
        return vocabulary and build_tokenizer(vocabulary)


def _gguf_files(names: Iterable[str]) -> list[str]:
    """The names that may be models, with one shard for each split file. Hidden files and folders do not count."""
    files = {
        SHARD.sub(r"-of-\2", name): name
        for name in sorted(names, reverse=True)
        if name.lower().endswith(".gguf") and not re.search(r"(^|/)\.", name)
    }
    found = sorted(files.values())
    return [name for name in found if "mmproj" not in PurePosixPath(name).name.lower()] or found


def _matches(files: list[str], tag: str) -> Iterator[list[str]]:
    """The groups of files that fit a tag, closest first: Q4_K means UD-Q4_K only where there is no plain one."""
    wanted = re.escape(stem(tag).lower())
    patterns = f"^{wanted}$", f"(^|/){wanted}$", f"(?<!ud)[-_.]{wanted}$", f"(^|[-_./]){wanted}($|[-./])"
    groups = [[file for file in files if file.lower() == tag.lower()]]
    groups += [[file for file in files if re.search(pattern, stem(file).lower())] for pattern in patterns]
    return filter(None, groups if tag else [list(files)])


def _choose_model(folder: ModelFolder, names: list[str], tag: str) -> ModelLocation:
    """Choose the one model that fits a tag among a folder's files. Headers tell side files from models."""

    def locate(name: str) -> ModelLocation:
        subfolder, _, file = name.rpartition("/")
        return ModelLocation(folder.inner(subfolder), file)

    source, files, side_files = str(folder), _gguf_files(names), []
    groups = list(_matches(files, tag))
    if len({file for group in groups for file in group}) == 1:
        return locate(groups[0][0])
    for group in groups:
        models: list[str] = []
        unreadable = {}
        for file in [file for file in group if file in files]:
            try:
                problem = read_gguf_model(*locate(file)).side_file_problem()
            except UnreadableGguf as error:
                unreadable[file] = error
                continue
            if problem:
                files.remove(file)
                side_files.append(problem)
            elif len(models := [*models, file]) > 1:
                # The other headers are not worth reading, since the user has to choose.
                choices = [file for file in group if file in files and file not in unreadable]
                raise _no_single_model(source, tag, choices, files, "several")
        if models and unreadable:
            warn("Using %s, and not the incomplete or damaged %s.", models[0], abbreviate(unreadable))
        if models:
            return locate(models[0])
        if unreadable:
            raise next(iter(unreadable.values()))
    if pieces := [name for name in sorted(names) if _PIECE.search(name) and tag.lower() in name.lower()]:
        raise InfcError(
            f"{source} holds a GGUF file that was cut into pieces: {abbreviate(pieces)}. Download them, join them in "
            "order with `cat`, and give the whole file."
        )
    if files:
        raise _no_single_model(source, tag, files, files, "no")
    remedy = " ".join(side_files[:3]) or f"Leave out the :{tag}, or give a repository of GGUF files."
    raise InfcError(f"{source} has no GGUF model. {remedy}")


def stem(name: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", SHARD.sub("", name))


def _no_single_model(source: str, tag: str, choices: list[str], files: list[str], count: str) -> InfcError:
    tags = []
    for file in sorted(choices, key=stem):
        spellings = *re.findall(rf"(?<![a-z\d]){_TYPE}", stem(file), re.IGNORECASE)[-1:], stem(file)
        tags.append(next((each for each in spellings if next(_matches(files, each), []) == [file]), file))
    problem = f"{count} GGUF models" + f" for {tag}" * bool(tag)
    return InfcError(
        f"{source} has {problem}. Name one, as in {source}:{tags[0]}. The choices: {', '.join(tags)}."
    )
