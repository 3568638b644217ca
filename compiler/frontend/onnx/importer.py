"""Imports an ONNX decoder, with what config.json or genai_config.json says about it."""

from pathlib import Path

from infc.compiler.frontend.common.builder import UnsupportedOp
from infc.compiler.frontend.common.checkpoint import Checkpoint
from infc.compiler.frontend.common.imported_model import ImportedModel, ReadOptions
from infc.compiler.frontend.onnx.files.config import OnnxConfig, read_onnx_config
from infc.compiler.frontend.onnx.files.graph import OnnxGraph, load_graph
from infc.compiler.frontend.onnx.files.locate import tokenizer_folder
from infc.compiler.frontend.onnx.ops.initializers import Initializers
from infc.compiler.frontend.onnx.trace import trace_graph
from infc.compiler.frontend.text.text_files import read_text_files
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor
from infc.ir.graph import Module


def import_onnx(checkpoint: Checkpoint, options: ReadOptions) -> ImportedModel:
    path = checkpoint.folder.path / checkpoint.main
    if options.draft_head:
        raise InfcError("An ONNX file has no built-in draft. Leave out --draft, or give it a smaller model.")
    if options.rope_scaling is not None:
        raise InfcError(
            "An ONNX graph has its rotary embedding built in. Leave out --rope-scaling, or compile the checkpoint."
        )
    config, graph, weights = read_onnx_config(checkpoint.folder.path), load_graph(path), Initializers()
    _check_shared_tensors(path, graph, config)
    try:
        module, context = trace_graph(graph, weights, config, options)
    except UnsupportedOp as problem:
        raise InfcError(
            f"Unsupported op in {path}: {problem}. Export a dense causal decoder with dynamic lengths, or "
            "compile the checkpoint that it came from."
        ) from None
    _check_vocabulary(path, module, config)
    folder = tokenizer_folder(checkpoint.folder.path)
    names = [op["tensor"] for op in module.functions[0].ops if "tensor" in op.attributes]
    return ImportedModel(
        config.architecture or "onnx",
        context,
        module,
        read_text_files(folder, config.text_config(), options, config.generation(folder)),
        {name: weights.format(name) for name in names},
        {name: weights.source(name) for name in names if options.with_weights},
    )


def _check_shared_tensors(path: Path, graph: OnnxGraph, config: OnnxConfig) -> None:
    """Refuse a config that replaces a tensor. In genai's own exports it names the bytes that the graph names."""
    for shared in config.shared_tensors:
        own = graph.tensors.get(shared.name)
        place = (own.path.name, own.offset) if isinstance(own, StoredTensor) else None
        if own is not None and place != (shared.data_file, shared.offset):
            raise InfcError(
                f"The genai_config.json beside {path} replaces the tensor {shared.name!r} through "
                "shared_initializers, which infc does not follow. Export the model again."
            )


def _check_vocabulary(path: Path, module: Module, config: OnnxConfig) -> None:
    """Refuse another model's config, which a graph that lies alone may get from the folder above it."""
    [function] = module.functions
    tables = (op.operands[0].type.shape[0] for op in function.ops if op.attributes.get("by") == "tokens")
    if config.vocabulary not in (None, logits := function.results[0].type.size, *tables):
        raise InfcError(
            f"{path} has {logits:,} tokens, and the config in or above its folder has a vocab_size of "
            f"{config.vocabulary:,}. Put the model's own config and tokenizer beside it."
        )
