"""Chooses one model among the GGUF files of a folder or a repository, by a tag and by what their headers hold."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath

from infc.compiler.frontend.gguf.files.header import UnreadableGguf
from infc.compiler.frontend.gguf.files.model import SHARD, abbreviate, read_gguf_model
from infc.compiler.frontend.gguf.files.side_files import side_file_problem
from infc.errors import InfcError
from infc.hub.folder import ModelFolder

Place = tuple[ModelFolder, str]
_TYPE = r"(?:UD-)?(?:[IT]?Q\d\w*|B?F16|FP?(?:16|32)|(?:MX|NV)FP4\w*)"
_PIECE = re.compile(r"\.gguf(\.part\d+of\d+|-split-[a-z]+)$", re.IGNORECASE)


def gguf_files(names: Iterable[str]) -> list[str]:
    """Those that may be models, with one shard for each split file. Hidden files and folders do not count."""
    files = {
        SHARD.sub(r"-of-\2", name): name
        for name in sorted(names, reverse=True)
        if name.lower().endswith(".gguf") and not re.search(r"(^|/)\.", name)
    }
    found = sorted(files.values())
    return [name for name in found if "mmproj" not in PurePosixPath(name).name.lower()] or found


def matches(files: list[str], tag: str) -> Iterator[list[str]]:
    """The groups of files that fit a tag, closest first: Q4_K means UD-Q4_K only where there is no plain one."""
    wanted = re.escape(_stem(tag).lower())
    patterns = f"^{wanted}$", f"(^|/){wanted}$", f"(?<!ud)[-_.]{wanted}$", f"(^|[-_./]){wanted}($|[-./])"
    groups = [[file for file in files if file.lower() == tag.lower()]]
    groups += [[file for file in files if re.search(pattern, _stem(file).lower())] for pattern in patterns]
    return filter(None, groups if tag else [[*files]])


def choose_model(names: list[str], source: str, tag: str, place_of: Callable[[str], Place]) -> Place:
    """`names` are all the files of `source`, and `place_of` gives the folder of one and its name there."""
    files, side_files = gguf_files(names), []
    groups = list(matches(files, tag))
    if len({file for group in groups for file in group}) == 1:
        return place_of(groups[0][0])
    for group in groups:
        models: list[str] = []
        unreadable = {}
        for file in [file for file in group if file in files]:
            try:
                problem = side_file_problem(read_gguf_model(*place_of(file)))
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
            logging.getLogger("infc").warning(
                "Using %s, and not the incomplete or damaged %s.", models[0], abbreviate(unreadable)
            )
        if models:
            return place_of(models[0])
        if unreadable:
            raise next(iter(unreadable.values()))
    if pieces := [name for name in sorted(names) if _PIECE.search(name) and tag.lower() in name.lower()]:
        raise InfcError(
            f"{source} holds a GGUF file that was cut into pieces: {abbreviate(pieces)}. Download them, join them in "
            "order with `cat`, and give the whole file."
        )
    if files:
        raise _no_single_model(source, tag, files, files, "no")
    raise InfcError(
        f"{source} has no GGUF model. "
        + (" ".join(side_files[:3]) or f"Leave out the :{tag}, or give a repository of GGUF files.")
    )


def _stem(name: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", SHARD.sub("", name))


def _no_single_model(source: str, tag: str, choices: list[str], files: list[str], count: str) -> InfcError:
    tags = []
    for file in sorted(choices, key=_stem):
        spellings = *re.findall(rf"(?<![a-z\d]){_TYPE}", _stem(file), re.IGNORECASE)[-1:], _stem(file)
        tags.append(next((each for each in spellings if next(matches(files, each), []) == [file]), file))
    problem = f"{count} GGUF models" + f" for {tag}" * bool(tag)
    return InfcError(
        f"{source} has {problem}. Name one, as in {source}:{tags[0]}. The choices: {', '.join(tags)}."
    )
