"""Opens a GGUF model: refuses what its headers show to be wrong, and only then hashes its files."""

import hashlib

from infc.build_cache.store import BuildCache
from infc.compiler.frontend.common.checkpoint import Checkpoint, ModelLocation
from infc.compiler.frontend.gguf.config.architectures import read_gguf_config
from infc.compiler.frontend.gguf.files.model import SHARD, GgufModel, abbreviate, read_gguf_model
from infc.compiler.frontend.gguf.vocab.vocabulary import read_vocabulary
from infc.errors import InfcError
from infc.files.records import FileDigest
from infc.utils.progress import Progress


def open_gguf(
    location: ModelLocation, with_weights: bool, store: BuildCache, progress: Progress
) -> Checkpoint:
    place = location.folder
    contents = read_gguf_model(place, location.file)
    _check_types(contents)
    # The settings include the rotary factors, which are tensors.
    shape = repr(read_gguf_config(contents)).encode() + b"".join(header.raw for header in contents.headers)
    read_vocabulary(contents)
    main = contents.files[0].name
    stem = SHARD.sub("", main)
    return Checkpoint(
        (stem[:-5] if stem.lower().endswith(".gguf") else stem) or "model",
        place.path,
        place.hub,
        {"headers": FileDigest(bytes=len(shape), sha256=hashlib.sha256(shape).hexdigest())},
        {file.name: place.describe(file.name, store, progress) for file in contents.files if with_weights},
        place.revision,
        place.subfolder,
        "gguf",
        main,
    )


def _check_types(contents: GgufModel) -> None:
    unread = [tensor for tensor in contents.tensors.values() if not tensor.is_readable]
    if unread:
        lists = (
            f"{kind} ({abbreviate(tensor.name for tensor in unread if tensor.kind == kind)})"
            for kind in dict.fromkeys(tensor.kind for tensor in unread)
        )
        raise InfcError(
            f"{unread[0].file.label} has tensors of an unknown type: {'; '.join(lists)}. Choose a file in one of "
            "llama.cpp's usual types, such as Q4_K_M."
        )
