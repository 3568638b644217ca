"""Opens a GGUF model: refuses what its headers show to be wrong, and only then hashes its files."""

import hashlib
from typing import Any

from infc.build_cache.store import BuildCache
from infc.compiler.frontend.common.checkpoint import Checkpoint, Frontend, ModelLocation
from infc.compiler.frontend.common.imported_model import ImportedModel, ReadOptions
from infc.compiler.frontend.gguf.config.architectures import read_gguf_config
from infc.compiler.frontend.gguf.files.locate import locate_gguf, locate_gguf_on_hub, stem
from infc.compiler.frontend.gguf.files.model import GgufModel, abbreviate, read_gguf_model
from infc.compiler.frontend.gguf.vocab.vocabulary import read_vocabulary
from infc.errors import InfcError
from infc.files.records import FileDigest
from infc.utils.progress import Progress


class GgufFrontend(Frontend):
    locate = staticmethod(locate_gguf)
    locate_on_hub = staticmethod(locate_gguf_on_hub)

    def open(
        self, at: ModelLocation, with_weights: bool, store: BuildCache, progress: Progress
    ) -> Checkpoint:
        _check_types(model := read_gguf_model(*at))
        # The settings include the rotary factors, which are tensors.
        shape = repr(read_gguf_config(model)).encode() + b"".join(header.raw for header in model.headers)
        read_vocabulary(model)
        names = [header.file.name for header in model.headers]
        small_files = {"headers": FileDigest(bytes=len(shape), sha256=hashlib.sha256(shape).hexdigest())}
        weight_files = {name: at.folder.describe(name, store, progress) for name in names if with_weights}
        return Checkpoint(self, stem(names[0]) or "model", at.folder, names[0], small_files, weight_files)

    def read(self, checkpoint: Checkpoint, options: ReadOptions) -> ImportedModel:
        from infc.compiler.frontend.gguf.importer import import_gguf

        return import_gguf(checkpoint, options)

    def read_tokenizer(self, at: ModelLocation) -> Any:
        """This imports neither torch nor transformers."""
        from infc.compiler.frontend.gguf.vocab.tokenizer import build_tokenizer

        vocabulary = read_vocabulary(read_gguf_model(*at, first_only=True))
        return vocabulary and build_tokenizer(vocabulary)


def _check_types(model: GgufModel) -> None:
    if unread := [tensor for tensor in model.tensors.values() if not tensor.is_readable]:
        lists = (
            f"{kind} ({abbreviate(tensor.name for tensor in unread if tensor.kind == kind)})"
            for kind in dict.fromkeys(tensor.kind for tensor in unread)
        )
        raise InfcError(
            f"{unread[0].file.label} has tensors of an unknown type: {'; '.join(lists)}. Choose a file in one of "
            "llama.cpp's usual types, such as Q4_K_M."
        )
