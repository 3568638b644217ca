"""Finds the checkpoint files that weights are made from, and checks that they are the very ones."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from infc.artifact.manifest import Link
from infc.artifact.store import Store
from infc.errors import InfcError
from infc.progress import Progress

_SHARD = re.compile(r"-\d+-of-\d+\.")


def is_hub_name(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@.+)?", model))


def split_tag(model: str) -> tuple[str, str] | None:
    """The source and the tag of `name:TAG`, where the name is a folder or the hub's. `@revision` may follow either."""
    source, colon, rest = model.rpartition(":")
    tag, at, revision = rest.partition("@")
    if not Path(source).expanduser().is_dir():
        source = re.sub(r"^(https://)?(hf|huggingface)\.co/", "", source) + at + revision
    is_source = is_hub_name(source) or Path(source).expanduser().is_dir()
    return (source, tag) if source and colon and tag[:1] not in "/" and is_source else None


@contextmanager
def hub_errors(problem: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except InfcError:
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InfcError(
            f"{problem} ({cause}). Check the name and the network; a gated model needs `hf auth login` or "
            f"HF_TOKEN.{remedy}"
        ) from None


def _candidates(link: Link, name: str, place: Path) -> Iterator[Path]:
    """A file stands for its neighbours too, and one of the right size may have been renamed."""
    folder, size = place if place.is_dir() else place.parent, link.files[name].bytes
    if place.is_file() and place.stat().st_size == size:
        yield place
    if place.exists():
        yield from (folder / inner / name for inner in ("", link.subfolder, "onnx"))
        yield from (
            path for path in sorted(folder.glob("*.gguf")) if path.is_file() and path.stat().st_size == size
        )
    if len(link.files) == 1 and not _SHARD.search(name):
        yield place


def find_source(link: Link, name: str, places: Sequence[Path], store: Store, progress: Progress) -> Path:
    """In some folders or files, or with none, on the hub."""
    wanted = link.files[name]
    if places:
        paths = [path for place in places for path in _candidates(link, name, place) if path.is_file()]
        if not paths:
            raise InfcError(
                f"There is no {name} in {' or '.join(map(str, places))}. Give --weights-from the checkpoint's folder."
            )
    elif link.hub:
        from huggingface_hub import hf_hub_download

        with hub_errors(
            f"The hub did not supply {name} of {link.hub}", " Or give a copy with --weights-from."
        ):
            paths = [
                Path(
                    hf_hub_download(link.hub, name, subfolder=link.subfolder or None, revision=link.revision)
                )
            ]
    else:
        raise InfcError(
            f"The artifact links to {name} of a checkpoint that has no hub name. Give that folder with "
            "--weights-from PATH, or the file itself."
        )
    for path in paths:
        if path.stat().st_size == wanted.bytes and store.describe(path, progress=progress) == wanted:
            return path
    raise InfcError(
        f"{paths[0]} is not the file that the artifact was compiled from, which has {wanted.bytes:,} bytes and the "
        f"SHA-256 {wanted.sha256}. Download it again, or compile the artifact for these weights."
    )
