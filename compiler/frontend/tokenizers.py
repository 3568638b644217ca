"""Opens only the tokenizer of a model. For GGUF that imports neither torch nor transformers."""

from tokenizers import Tokenizer

from infc.build_cache.store import BuildCache
from infc.compiler.frontend.common.checkpoint import ModelLocation, open_checkpoint
from infc.compiler.frontend.gguf.files.model import read_gguf_model
from infc.compiler.frontend.gguf.vocab.tokenizer import build_tokenizer
from infc.compiler.frontend.gguf.vocab.vocabulary import read_vocabulary
from infc.compiler.frontend.onnx.files.locate import tokenizer_folder
from infc.compiler.frontend.registry import with_location
from infc.utils.progress import silent


def open_tokenizer(model: str) -> Tokenizer | None:
    return with_location(model, _open)


def _open(found: ModelLocation) -> Tokenizer | None:
    if found.kind == "gguf":
        vocabulary = read_vocabulary(read_gguf_model(found.folder, found.file, first_only=True))
        return build_tokenizer(vocabulary) if vocabulary else None
    if found.kind == "onnx":
        folder = tokenizer_folder(found.folder.path)
    else:
        folder = open_checkpoint(found, False, BuildCache(), silent).folder
    from infc.compiler.frontend.text.text_files import load_tokenizer

    loaded = load_tokenizer(folder)
    return None if loaded is None else loaded.backend_tokenizer
