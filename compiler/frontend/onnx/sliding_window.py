"""Gives a traced graph the sliding window that its files state and its exporter left out."""

import logging
from dataclasses import replace

from infc.compiler.frontend.common.imported_model import ReadOptions
from infc.compiler.frontend.onnx.files.config import SlidingWindow
from infc.errors import InfcError
from infc.ir.graph import Module


def window_sizes(module: Module) -> list[int]:
    """The window of each layer, or 0 if it has none."""
    return [op["window"] for op in module.functions[0].ops if op.kind == "attention"]


def with_window(
    module: Module, window: SlidingWindow | None, layers: int | None, context: int, options: ReadOptions
) -> tuple[Module, int]:
    """Give attention the stated window, or else cut the context to it. `layers` is the stated count."""
    sizes = window_sizes(module)
    if not window or window.size >= context or not sizes or (any(sizes) and not window.layers):
        return module, context
    marked = range(len(sizes)) if window.layers is None else window.layers
    problem = f"The model's files state a sliding window of {window.size} tokens that its graph lacks"
    if not marked or max(marked) >= len(sizes) or (window.layers and layers not in (None, len(sizes))):
        unclear = f"{problem}, and do not say which of the graph's {len(sizes)} layers have it"
        return module, cut_context(unclear, "export it again with its window", window.size, options)
    [function] = module.functions
    attention = [op for op in function.ops if op.kind == "attention"]
    if not (lacking := {attention[layer] for layer in marked if not sizes[layer]}):
        return module, context
    logging.getLogger("infc").warning(
        "%s. infc applies it in %d of %d layers.", problem, len(lacking), len(sizes)
    )
    ops = tuple(op.with_attributes(window=window.size) if op in lacking else op for op in function.ops)
    return replace(module, functions=(replace(function, ops=ops),)), context


def cut_context(problem: str, remedy: str, tokens: int, options: ReadOptions) -> int:
    if options.max_context:
        raise InfcError(f"{problem}. Use --max-context {tokens} or less, or {remedy}.")
    logging.getLogger("infc").warning("%s. The context is cut to %d.", problem, tokens)
    return tokens
