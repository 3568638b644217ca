"""Reads an ONNX decoder, with what config.json or genai_config.json says about it."""

from pathlib import Path

from infc.compiler.frontend.common.checkpoint import Checkpoint
from infc.compiler.frontend.common.imported_model import ImportedModel, ReadOptions
from infc.compiler.frontend.onnx.files.config import OnnxConfig, read_onnx_config
from infc.compiler.frontend.onnx.files.graph import OnnxGraph, load_graph
from infc.compiler.frontend.onnx.files.locate import tokenizer_folder
from infc.compiler.frontend.onnx.ops.initializers import Initializers
from infc.compiler.frontend.onnx.trace import trace_graph
from infc.compiler.frontend.text.text_files import read_text_files
from infc.compiler.frontend.torch.builder import UnsupportedOp
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor
from infc.ir.graph import Module


def read_onnx(checkpoint: Checkpoint, reading: ReadOptions) -> ImportedModel:
    path = checkpoint.folder / checkpoint.main
    if reading.rope_scaling is not None:
        raise InfcError(
            "An ONNX graph has its rotary embedding built in. Leave out --rope-scaling, or compile the checkpoint."
        )
    settings, graph, weights = read_onnx_config(checkpoint.folder), load_graph(path), Initializers()
    _check_shared_tensors(path, graph, settings)
    try:
        module, context = trace_graph(graph, weights, settings, reading)
    except UnsupportedOp as problem:
        raise InfcError(
            f"Unsupported op in {path}: {problem}. Export a dense causal decoder with dynamic lengths, or "
            "compile the checkpoint that it came from."
        ) from None
    _check_vocabulary(path, module, settings)
    folder = tokenizer_folder(checkpoint.folder)
    names = [op["tensor"] for op in module.functions[0].ops if "tensor" in op.attributes]
    return ImportedModel(
        settings.architecture or "onnx",
        context,
        module,
        read_text_files(folder, settings.text_config(), reading, settings.generation(folder)),
        {name: weights.format(name) for name in names},
        {name: weights.recipe(name) for name in names if reading.with_weights},
    )


def _check_shared_tensors(path: Path, graph: OnnxGraph, settings: OnnxConfig) -> None:
    """genai reads these from where its config says, which in its own exports is where the graph says too."""
    for shared in settings.shared_tensors:
        own = graph.tensors.get(shared.name)
        place = (own.path.name, own.offset) if isinstance(own, StoredTensor) else None
        if own is not None and place != (shared.data_file, shared.offset):
            raise InfcError(
                f"The genai_config.json beside {path} replaces the tensor {shared.name!r} through "
                "shared_initializers, which infc does not follow. Export the model again."
            )


def _check_vocabulary(path: Path, module: Module, settings: OnnxConfig) -> None:
    """A graph that lies alone gets the files of the folder above it, which may be another model's."""
    [function] = module.functions
    tables = (op.operands[0].type.shape[0] for op in function.ops if op.attributes.get("by") == "tokens")
    if settings.vocabulary not in (None, logits := function.results[0].type.size, *tables):
        raise InfcError(
            f"{path} has {logits:,} tokens, and the config in or above its folder has a vocab_size of "
            f"{settings.vocabulary:,}. Put the model's own config and tokenizer beside it."
        )
