"""Finds the GGUF file that a name stands for, on a disk or on the hub."""

from infc.compiler.frontend.gguf.files.header import MAGIC
from infc.compiler.frontend.gguf.files.selection import Place, choose_model, gguf_files, matches
from infc.errors import InfcError
from infc.hub.folder import ModelFolder
from infc.hub.names import split_tag
from infc.utils.paths import user_path


def is_gguf(model: str) -> bool:
    path = user_path(model)
    if path.is_dir():
        is_checkpoint = (path / "config.json").is_file() and any(path.glob("*.safetensors"))
        return not is_checkpoint and bool(gguf_files(ModelFolder(path).glob("*", "*/*")))
    if path.suffix.lower() == ".gguf":
        return True
    # Ollama names its files by their hashes.
    return (
        ModelFolder(path.parent).read(path.name, 0, 4) == MAGIC
        if path.is_file()
        else split_tag(model) is not None
    )


def locate(model: str) -> Place:
    """The folder and the name of a file on disk, or of one of its shards."""
    path = user_path(model)
    if path.is_file():
        return ModelFolder(path.parent), path.name
    if not (found := (path, "") if path.is_dir() else split_tag(model)):
        raise InfcError(
            f"There is no file {model}. Give a GGUF file's path, or a hub name such as OWNER/NAME:Q4_K_M."
        )
    folder = ModelFolder(found[0])
    return _choose(folder, folder.glob("*", "*/*"), found[1])


def locate_on_hub(folder: ModelFolder, tag: str) -> Place:
    names = folder.glob("*", "*/*", "*/*/*")
    if folder.is_offline and not all(map(folder.is_remote, next(matches(gguf_files(names), tag), []))):
        # A closest match has been downloaded, and the headers of the others are out of reach.
        names = [name for name in names if not folder.is_remote(name)]
    return _choose(folder, names, tag)


def _choose(folder: ModelFolder, names: list[str], tag: str) -> Place:
    def place_of(name: str) -> Place:
        subfolder, _, file = name.rpartition("/")
        return folder.inner(subfolder), file

    return choose_model(names, str(folder), tag, place_of)
