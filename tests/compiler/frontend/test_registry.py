"""A new kind of model file needs only a `Frontend` and its place in the list."""

import numpy as np
import pytest

import support
from infc.artifact.schema.sources import Transpose, WeightSource
from infc.build_cache.store import BuildCache
from infc.compiler.frontend import registry
from infc.compiler.frontend.builder import IRBuilder, Parameter, TokenIds
from infc.compiler.frontend.interface import Checkpoint, Frontend, ImportedModel, ModelLocation, TextFiles
from infc.compiler.frontend.lora.files import open_adapter
from infc.compiler.frontend.torch import aten
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor
from infc.hub.folder import ModelFolder
from infc.ir.graph import Function, Module
from infc.utils.paths import user_path
from infc.weights.checkpoint_reader import tensor_ref

TOKENS, WIDTH = 16, 8


class RawFrontend(Frontend):
    """A `.raw` file holds one matrix of [width, tokens], which is both the embedding and the head."""

    adapter_refusal = "A raw file takes no adapters."

    def locate(self, model):
        path = user_path(model)
        return ModelLocation(ModelFolder(path.parent), path.name) if path.suffix == ".raw" else None

    def locate_on_hub(self, name, root):
        return None

    def open(self, at, with_weights, store, progress):
        return Checkpoint(self, "raw", at.folder, at.file, {}, {at.file: at.folder.describe(at.file, store)})

    def read(self, checkpoint, options):
        build, table = IRBuilder(7), Parameter("table", (TOKENS, WIDTH))
        hidden = aten.RULES["embedding"](build, (1, 7, WIDTH), table, TokenIds((1, 7)))
        logits = aten.RULES["linear"](build, (1, 7, TOKENS), hidden, table)
        module = Module((Function("model", (), tuple(build.ops), (logits.value,)),))
        stored = StoredTensor("table", checkpoint.folder.path / checkpoint.main, 0, "F32", (WIDTH, TOKENS))
        source = WeightSource(tensor=tensor_ref(stored, with_extent=True)).then(Transpose())
        context, text = options.choose_context(32, 64), TextFiles((0,), suppressed=(3,))
        return ImportedModel("raw", context, module, text, {"table": "f32"}, {"table": source})

    def read_tokenizer(self, at):
        return None


def test_a_frontend_that_is_added_to_the_list_reads_its_files(tmp_path, monkeypatch):
    matrix, path = np.arange(WIDTH * TOKENS, dtype=np.float32).reshape(WIDTH, TOKENS), tmp_path / "tiny.raw"
    matrix.tofile(path)
    with pytest.raises(InfcError, match="is a file"):
        support.read_source(path)
    monkeypatch.setattr(registry, "FRONTENDS", [RawFrontend(), *registry.FRONTENDS])
    model = support.read_source(path)
    weight = next(op for op in model.module.functions[0].ops if "tensor" in op.attributes)
    np.testing.assert_array_equal(support.source_values(tmp_path, model, weight), matrix.T)
    assert np.flatnonzero(model.module.constants["constant.suppressed"]).tolist() == [3]
    assert model.max_context == 32 and registry.open_tokenizer(str(path)) is None
    with pytest.raises(InfcError, match="takes no adapters"):
        open_adapter("any", "any", registry.open_model(str(path), True, BuildCache()), BuildCache())
