"""Traces a transformers model into the IR, at two token counts, whose traces must be equal."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from infc.compiler.frontend.builder import (
    HeadStack,
    Parameter,
    TokenIds,
    TracedTensor,
    UnsupportedOp,
    UntracedValue,
)
from infc.compiler.frontend.interface import ReadOptions
from infc.compiler.frontend.torch.custom_ops import IMPLEMENTATION, custom_ops
from infc.compiler.frontend.torch.draft_head import meta_draft_head
from infc.compiler.frontend.torch.integer_tables import TableReader, fill_integer_tables
from infc.compiler.frontend.torch.meta_model import choose_context, meta_model
from infc.compiler.frontend.torch.recorder import ExpertStack, RealLiterals, TorchRecorder, TracingStopped
from infc.compiler.frontend.torch.taps import with_taps
from infc.errors import InfcError
from infc.ir.graph import Function, Module
from infc.ir.printer import print_module
from infc.passes.rewrite import backward_slice

_TOKEN_COUNTS = (10_007, 20_011)


@dataclass(frozen=True)
class TracedModel:
    model: Any
    """The PyTorch model, on meta tensors."""
    context: int
    module: Module
    parameters: list[tuple[list[str], tuple[int, ...]]]
    """The names and shape of each parameter but the experts'. The module uses the first name of a tied one."""
    stacks: list[ExpertStack]
    head_stacks: list[HeadStack]
    """The weights that are parts of parameters."""


def trace_config(
    config: Any, options: ReadOptions, tables: Callable[[Any], TableReader] | None = None
) -> TracedModel:
    """`tables` takes the model, and gives the reader of its buffers of integers, which become constants."""
    context = choose_context(config, options)
    model = (meta_draft_head if options.draft_head else meta_model)(config, IMPLEMENTATION)
    fill_integer_tables(model, lambda name: tables(model)(name) if tables else None)
    with with_taps(model) if options.taps else nullcontext():
        traced = trace_model(model, context)
    if options.max_context:
        return traced
    # Some models count positions that they reserve, such as padding's.
    lookups = (op for op in traced.module.functions[0].ops if op.attributes.get("by") == "positions")
    return replace(traced, context=min([context, *(op.operands[0].type.shape[0] for op in lookups)]))


def trace_model(model: Any, context: int) -> TracedModel:
    """Trace a causal model whose parameters are meta tensors."""
    names: dict[Any, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_meta:
            names.setdefault(tensor, []).append(name)
    (module, recorder), (second, _) = (_trace_once(model, names, tokens, context) for tokens in _TOKEN_COUNTS)
    same_constants = all(
        np.array_equal(data, second.constants.get(name, ())) for name, data in module.constants.items()
    )
    if print_module(module) != print_module(second) or not same_constants:
        raise _refusal(model, "its arithmetic depends on how many tokens are in the batch")
    stacks = list(recorder.stacks.values())
    stacked = {stack.parameter for stack in stacks}
    parameters = [(own, tuple(tensor.shape)) for tensor, own in names.items() if own[0] not in stacked]
    return TracedModel(model, context, module, parameters, stacks, list(recorder.build.head_stacks.values()))


def _trace_once(model: Any, names: dict, tokens: int, context: int) -> tuple[Module, TorchRecorder]:
    recorder = TorchRecorder(tokens, context)
    for tensor, own in names.items():
        recorder.bind(tensor, Parameter(own[0], tuple(tensor.shape)))
    token_ids, positions = (torch.zeros(1, tokens, dtype=torch.long, device="meta") for _ in range(2))
    recorder.bind(token_ids, TokenIds((1, tokens)))
    recorder.bind(positions, TracedTensor(recorder.build.positions, (1, tokens)))
    try:
        # Inference mode keeps ops such as linear whole.
        with torch.inference_mode(), custom_ops(model), RealLiterals(), recorder:
            logits = model(input_ids=token_ids, position_ids=positions, use_cache=False).logits
    except UnsupportedOp as problem:
        raise _refusal(model, f"{recorder.last_op} {problem}") from None
    except TracingStopped as stop:
        raise _refusal(model, str(stop)) from None
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        reason = f"its code failed at {recorder.last_op} without real data ({cause})"
        raise _refusal(model, reason) from error
    result = recorder.symbolic(logits)
    if isinstance(result, UntracedValue):
        raise _refusal(model, result.reason)
    build = recorder.build
    results = (build.rows(result),)
    ops = tuple(backward_slice(build.ops, results))
    used = {op["name"] for op in ops if op.kind == "weight"}
    constants = {name: data for name, data in build.constants.items() if name in used}
    return Module((Function("model", (), ops, results),), constants), recorder


def _refusal(model: Any, reason: str) -> InfcError:
    return InfcError(
        f"Unsupported op in {type(model).__name__}: {reason}. Choose a family that docs/models.md lists."
    )
