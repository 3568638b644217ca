"""Traces a decoder's graph into the IR twice: at the start of a sequence, and at the end of its context.

The second trace shows sliding windows. That the two agree shows that nothing else depends on the lengths.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from infc.compiler.frontend.common.builder import TokenIds, UnsupportedOp, UntracedValue
from infc.compiler.frontend.common.imported_model import FLOAT_FORMATS, ReadOptions
from infc.compiler.frontend.onnx.files.config import OnnxConfig
from infc.compiler.frontend.onnx.files.graph import OnnxGraph, OnnxInput, OnnxNode
from infc.compiler.frontend.onnx.interpreter import GraphInterpreter
from infc.compiler.frontend.onnx.ops.initializers import Initializers
from infc.compiler.frontend.onnx.ops.symbolic import OnnxBuilder, PastCache
from infc.compiler.frontend.onnx.sliding_window import cut_context, window_sizes, with_window
from infc.ir.graph import Module
from infc.ir.printer import print_module

_AT_START, _AT_END = 37, 19
"""About how many tokens are traced: few, because a mask has a row for each."""
_WITHOUT_CACHE = 2048
"""The most tokens for the second trace of a graph with no cache, whose mask is a square."""
_FED = "input_ids", "attention_mask", "position_ids", "cache_position"
_TYPES = {"I64": np.int64, "I32": np.int32, "BOOL": np.bool_, "F32": np.float32, "F16": np.float16}


def trace_graph(
    graph: OnnxGraph, weights: Initializers, config: OnnxConfig, options: ReadOptions
) -> tuple[Module, int]:
    """Returns the IR and its context."""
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
    tokens = _prime_up_to(
        _AT_END if has_cache else max(_AT_END, min(context, _WITHOUT_CACHE)), {*widths, first}
    )
    past = max(1, context - tokens) if has_cache else 0
    end, late = walk(tokens, past, {})
    if late.tables != early.tables:
        # As for checkpoints, a table that goes by the length is chosen once, for the longest context.
        start, _ = walk(first, 0, late.tables)
    seen = min(first, tokens + past)
    if _text(start, seen) != _text(end, seen) or not all(
        np.array_equal(data, end.constants[name]) for name, data in start.constants.items()
    ):
        raise UnsupportedOp("its arithmetic depends on how many tokens there are")
    window = config.window()
    module = start if tokens + past < first else end
    if late.build.trims_cache and not window and not any(window_sizes(module)):
        raise UnsupportedOp(
            "a Slice drops old keys from the cache, but neither the mask nor a config has a window"
        )
    if not has_cache and late.build.has_masks and not config.context and context > _WITHOUT_CACHE:
        problem = (
            "The graph has no cache and no config, so its mask cannot be checked for a sliding window beyond "
            f"{_WITHOUT_CACHE} tokens"
        )
        context = cut_context(problem, "put its config.json beside it", _WITHOUT_CACHE, options)
    return with_window(module, window, config.layers, context, options)


def _with_roles(graph: OnnxGraph, config: OnnxConfig) -> tuple[OnnxGraph, dict[str, OnnxInput]]:
    """Give the inputs their usual names, and list them by their own too. A fed input overrides a default."""
    roles = {name: name for name in _FED} | {
        config.inputs[role]: role for role in _FED if role in config.inputs
    }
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
    found = [each for each in integers if each.name == "input_ids"] or [
        each for each in integers if each.name not in ("attention_mask", "position_ids")
    ]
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
    tables = (op.operands[0] for op in module.functions[0].ops if op.attributes.get("by") == "positions")
    limits = config.context, config.usual_context, *(table.type.shape[0] for table in tables)
    return options.choose_context(min(filter(None, limits), default=None), config.context)


def _text(module: Module, length: int) -> str:
    """A module's text, without the windows that are too long to show in so many tokens."""
    [function] = module.functions
    ops = [
        op.with_attributes(window=0) if op.attributes.get("window", 0) >= length else op
        for op in function.ops
    ]
    return print_module(Module((replace(function, ops=tuple(ops)),)))
