"""Imports an ONNX decoder, with what config.json or genai_config.json says about it.

The graph is traced twice: at the start of a sequence, and at the end of its context. The second trace shows sliding
windows. That the two agree shows that nothing else depends on the lengths.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from infc.compiler.frontend.builder import TokenIds, UnsupportedOp, UntracedValue
from infc.compiler.frontend.interface import FLOAT_FORMATS, Checkpoint, ImportedModel, ReadOptions
from infc.compiler.frontend.onnx.config import OnnxConfig, SlidingWindow, read_onnx_config
from infc.compiler.frontend.onnx.files import tokenizer_folder
from infc.compiler.frontend.onnx.graph import OnnxGraph, OnnxInput, OnnxNode, load_graph
from infc.compiler.frontend.onnx.interpreter import GraphInterpreter
from infc.compiler.frontend.onnx.ops.initializers import Initializers
from infc.compiler.frontend.onnx.ops.symbolic import OnnxBuilder, PastCache
from infc.compiler.frontend.text_files import read_text_files
from infc.errors import InfcError, warn
from infc.files.safetensors import StoredTensor
from infc.ir.graph import Module, Op
from infc.ir.printer import print_module

_AT_START, _AT_END = 37, 19
"""About how many tokens are traced: few, because a mask has a row for each."""
_WITHOUT_CACHE = 2048
"""The most tokens for the second trace of a graph with no cache, whose mask is a square."""
_FED = "input_ids", "attention_mask", "position_ids", "cache_position"
_TYPES = {"I64": np.int64, "I32": np.int32, "BOOL": np.bool_, "F32": np.float32, "F16": np.float16}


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
        module, context = _trace_graph(graph, weights, config, options)
    except UnsupportedOp as problem:
        raise InfcError(
            f"Unsupported op in {path}: {problem}. Export a dense causal decoder with dynamic lengths, or "
            "compile the checkpoint that it came from."
        ) from None
    _check_vocabulary(path, module, config)
    folder = tokenizer_folder(checkpoint.folder.path)
    text = read_text_files(folder, config.text_config(), options, config.generation(folder))
    names = [op["tensor"] for op in _model_ops(module, "weight") if "tensor" in op.attributes]
    formats = {name: weights.format(name) for name in names}
    sources = {name: weights.source(name) for name in names if options.with_weights}
    return ImportedModel(config.architecture or "onnx", context, module, text, formats, sources)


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
    tables = (op.operands[0].type.shape[0] for op in _model_ops(module, "gather") if op["by"] == "tokens")
    if config.vocabulary not in (None, logits := module.functions[0].results[0].type.size, *tables):
        raise InfcError(
            f"{path} has {logits:,} tokens, and the config in or above its folder has a vocab_size of "
            f"{config.vocabulary:,}. Put the model's own config and tokenizer beside it."
        )


def _trace_graph(
    graph: OnnxGraph, weights: Initializers, config: OnnxConfig, options: ReadOptions
) -> tuple[Module, int]:
    """Trace the graph twice, and return the IR and its context."""
    graph, fed = _with_roles(graph, config)

    def walk(tokens: int, past: int, tables: dict[OnnxNode, bool]) -> tuple[Module, GraphInterpreter]:
        interpreter = GraphInterpreter(OnnxBuilder(tokens, past, weights), tables)
        inputs = {name: _input(each, token_ids, tokens, past, config) for name, each in fed.items()}
        return interpreter.module(graph, inputs), interpreter

    token_ids = _token_ids(graph)
    widths = {size for tensor in graph.tensors.values() for size in tensor.shape}
    first = _prime_up_to(_AT_START, widths)
    start, early = walk(first, 0, {})
    context = _choose_context(config, start, options)
    has_cache = any(map(_is_cache, graph.inputs))
    wanted = _AT_END if has_cache else max(_AT_END, min(context, _WITHOUT_CACHE))
    tokens = _prime_up_to(wanted, {*widths, first})
    past = max(1, context - tokens) if has_cache else 0
    end, late = walk(tokens, past, {})
    if late.tables != early.tables:
        # As for checkpoints, a table that goes by the length is chosen once, for the longest context.
        start, _ = walk(first, 0, late.tables)
    seen = min(first, tokens + past)
    same_constants = (np.array_equal(data, end.constants[name]) for name, data in start.constants.items())
    if _text(start, seen) != _text(end, seen) or not all(same_constants):
        raise UnsupportedOp("its arithmetic depends on how many tokens there are")
    window = config.window()
    module = start if tokens + past < first else end
    has_window = window or any(op["window"] for op in _model_ops(module, "attention"))
    if late.build.trims_cache and not has_window:
        raise UnsupportedOp(
            "a Slice drops old keys from the cache, but neither the mask nor a config has a window"
        )
    if not has_cache and late.build.has_masks and not config.context and context > _WITHOUT_CACHE:
        problem = (
            "The graph has no cache and no config, so its mask cannot be checked for a sliding window beyond "
            f"{_WITHOUT_CACHE} tokens"
        )
        context = _cut_context(problem, "put its config.json beside it", _WITHOUT_CACHE, options)
    return _with_window(module, window, config.layers, context, options)


def _with_roles(graph: OnnxGraph, config: OnnxConfig) -> tuple[OnnxGraph, dict[str, OnnxInput]]:
    """Give the inputs their usual names, and list them by their own too. A fed input overrides a default."""
    roles = {name: name for name in _FED}
    roles |= {config.inputs[role]: role for role in _FED if role in config.inputs}
    fed = {
        each.name: replace(each, name=roles.get(each.name, each.name))
        for each in graph.inputs
        if each.name in roles or each.name not in graph.tensors
    }
    tensors = {name: tensor for name, tensor in graph.tensors.items() if name not in fed}
    logits = config.logits if config.logits in graph.outputs else graph.outputs[0]
    return replace(graph, inputs=tuple(fed.values()), tensors=tensors, outputs=(logits,)), fed


def _prime_up_to(limit: int, widths: set[int]) -> int:
    """A token count near the limit that is no tensor's width, since the builder knows the token axis by size."""
    for count in (*range(limit, 10, -1), *range(limit, 2 * limit + len(widths))):
        if count not in widths and all(count % divisor for divisor in range(2, count)):
            break
    return count


def _token_ids(graph: OnnxGraph) -> OnnxInput:
    integers = [each for each in graph.inputs if each.dtype in ("I64", "I32") and len(each.shape) == 2]
    others = [each for each in integers if each.name not in ("attention_mask", "position_ids")]
    found = [each for each in integers if each.name == "input_ids"] or others
    if len(found) != 1:
        names = ", ".join(each.name for each in graph.inputs[:4])
        raise UnsupportedOp(f"it has no input_ids of [batch, tokens] among its inputs ({names})")
    fixed = [each.name for each in graph.inputs if _is_cache(each) and each.shape[2]]
    if found[0].shape[1] or fixed:
        raise UnsupportedOp(f"the token axis of {fixed[0] if fixed else found[0].name} has a fixed length")
    return found[0]


def _is_cache(value: OnnxInput) -> bool:
    return value.dtype in FLOAT_FORMATS and len(value.shape) == 4 and value.name != "attention_mask"


def _input(value: OnnxInput, token_ids: OnnxInput, tokens: int, past: int, config: OnnxConfig) -> Any:
    rank, dtype = len(value.shape), _TYPES.get(value.dtype)
    if value is token_ids:
        return TokenIds((1, tokens))
    if _is_cache(value):
        return PastCache(value.name, (1, value.shape[1] or 1, past, value.shape[3] or config.head_width or 1))
    if value.name == "attention_mask" and rank == 2 and dtype:
        return np.ones((1, past + tokens), dtype)
    if value.name in ("position_ids", "cache_position") and rank in (1, 2) and dtype:
        return np.arange(past, past + tokens).astype(dtype).reshape((1, tokens)[-rank:])
    if value.name == "use_cache_branch":
        return np.ones(1, bool)
    return UntracedValue(
        f"the input {value.name!r} is none of input_ids, attention_mask, position_ids and a cache"
    )


def _choose_context(config: OnnxConfig, module: Module, options: ReadOptions) -> int:
    """Choose the context. One that the user asks for is checked against the graph's tables later."""
    tables = (op.operands[0] for op in _model_ops(module, "gather") if op["by"] == "positions")
    usual = config.trained_context if config.rope == "longrope" else None
    limits = config.context, usual, *(table.type.shape[0] for table in tables)
    return options.choose_context(min(filter(None, limits), default=None), config.context)


def _text(module: Module, length: int) -> str:
    """A module's text, without the windows that are too long to show in so many tokens."""
    too_long = [op for op in _model_ops(module, "attention") if op["window"] >= length]
    return print_module(Module(_with_attributes(module, too_long, window=0).functions))


def _with_window(
    module: Module, window: SlidingWindow | None, layers: int | None, context: int, options: ReadOptions
) -> tuple[Module, int]:
    """Give attention the stated window, or else cut the context to it. `layers` is the stated count."""
    attention = _model_ops(module, "attention")
    sizes = [op["window"] for op in attention]
    if not window or window.size >= context or not sizes or (any(sizes) and not window.layers):
        return module, context
    marked = range(len(sizes)) if window.layers is None else window.layers
    problem = f"The model's files state a sliding window of {window.size} tokens that its graph lacks"
    if not marked or max(marked) >= len(sizes) or (window.layers and layers not in (None, len(sizes))):
        unclear = f"{problem}, and do not say which of the graph's {len(sizes)} layers have it"
        return module, _cut_context(unclear, "export it again with its window", window.size, options)
    if not (lacking := {attention[layer] for layer in marked if not sizes[layer]}):
        return module, context
    warn("%s. infc applies it in %d of %d layers.", problem, len(lacking), len(sizes))
    return _with_attributes(module, lacking, window=window.size), context


def _cut_context(problem: str, remedy: str, tokens: int, options: ReadOptions) -> int:
    if options.max_context:
        raise InfcError(f"{problem}. Use --max-context {tokens} or less, or {remedy}.")
    warn("%s. The context is cut to %d.", problem, tokens)
    return tokens


def _model_ops(module: Module, kind: str) -> list[Op]:
    return [op for op in module.functions[0].ops if op.kind == kind]


def _with_attributes(module: Module, chosen: Collection[Op], **attributes: object) -> Module:
    """Set attributes on some ops of a traced model."""
    [function] = module.functions
    ops = tuple(op.with_attributes(**attributes) if op in chosen else op for op in function.ops)
    return replace(module, functions=(replace(function, ops=ops),))
