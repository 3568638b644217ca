"""Records some parts of a model as whole ops: attention, experts, recurrences and position tables."""

import inspect
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map
from transformers import masking_utils
from transformers.integrations.moe import ExpertsInterface

from infc.compiler.frontend.builder import TracedTensor, UnsupportedOp, UntracedValue, first_untraced
from infc.compiler.frontend.torch import pooling, recurrences, sparse
from infc.compiler.frontend.torch.aten.views import MultiAxisPositions
from infc.compiler.frontend.torch.attention import CausalMask, emit_attention
from infc.compiler.frontend.torch.experts import computes_every_expert, record_experts, record_scaled_inputs
from infc.compiler.frontend.torch.grouped import is_grouped_linear, record_grouped_linear
from infc.compiler.frontend.torch.ngrams import hashes_ngrams, record_ngrams
from infc.compiler.frontend.torch.recorder import untraced

IMPLEMENTATION = "infc"
_STAND_INS = recurrences.STAND_INS | sparse.STAND_INS


@contextmanager
def custom_ops(model: Any) -> Iterator[None]:
    """Put infc's functions in the place of the model's own while it is traced."""
    transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    ExpertsInterface.register(IMPLEMENTATION, record_experts)
    with ExitStack() as undo:
        # The search for packed sequences reads data, and the attention op does that job anyway.
        undo.enter_context(patch.object(masking_utils, "find_packed_sequence_indices", return_value=None))
        # Nothing is ever padded, and some models would search the token ids for padding.
        undo.enter_context(patch.dict(vars(model.config), pad_token_id=None))
        # Its advice to install faster kernels is not for infc's users.
        logger = logging.getLogger("transformers.integrations.hub_kernels")
        undo.enter_context(patch.object(logger, "disabled", True))
        modules = list(model.modules())
        for owner in (*{sys.modules[type(module).__module__] for module in modules}, *modules):
            stand_ins = _STAND_INS | (pooling.STAND_INS if _pools(owner) else {})
            for name in stand_ins.keys() & vars(owner):
                undo.enter_context(patch.object(owner, name, stand_ins[name]))
        for module in modules:
            has_weights = bool(list(module.parameters()))
            if not has_weights and "position_ids" in inspect.signature(module.forward).parameters:
                undo.enter_context(module.register_forward_hook(_tabulate, with_kwargs=True))
            if hasattr(module, "create_position_ids_from_input_ids"):
                undo.enter_context(module.register_forward_pre_hook(_count_from_padding, with_kwargs=True))
            if hashes_ngrams(module):
                undo.enter_context(patch.object(module, "forward", partial(record_ngrams, module)))
            if computes_every_expert(module):
                undo.enter_context(patch.object(module, "forward", partial(record_scaled_inputs, module)))
            if is_grouped_linear(module):
                undo.enter_context(patch.object(module, "forward", partial(record_grouped_linear, module)))
            if pooling.is_compressor(module) and _pools(sys.modules[type(module).__module__]):
                undo.enter_context(module.register_forward_hook(pooling.mark_entries))
        yield


def _pools(owner: object) -> bool:
    return pooling.STAND_INS.keys() <= vars(owner).keys()


def _mask(mask_function: Any, local_size: int | None = None, **unused: object) -> Any:
    """Probe a mask function for its window, which some models state nowhere else."""
    recorder, window = _get_current_dispatch_mode(), local_size or 0
    shape, size = (1, 1, recorder.build.tokens, recorder.build.tokens), window or 4096
    mask: CausalMask | UntracedValue = untraced(
        "the attention mask", "is not causal, with or without a window"
    )
    with _disable_current_modes():
        queries, keys = torch.tensor([[size - 1], [size + 1], [2 * size]]), torch.arange(2 * size + 2)
        visible = mask_function(torch.tensor(0), torch.tensor(0), queries, keys).expand(3, -1)
        for chunked, first in (True, queries // size * size), (False, queries + 1 - (window or len(keys))):
            if (window or not chunked) and torch.equal(visible, (first <= keys) & (keys <= queries)):
                mask = CausalMask(shape, window, chunked)
    return recorder.new_tensor(mask, *shape)


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    """Record attention. It takes [1, heads, tokens, width], and returns [1, tokens, heads, width]."""
    recorder, (_, heads, tokens, width) = _get_current_dispatch_mode(), query.shape
    queries, keys, values, mask, sinks = map(
        recorder.symbolic, (query, key, value, attention_mask, options.pop("s_aux", None))
    )
    if isinstance(mask, UntracedValue) or getattr(mask, "selection", None):
        # The mask was made of them.
        options.pop("indices", None)
    tensors = [name for name, option in options.items() if isinstance(option, torch.Tensor)]
    settings = (
        {"cap": float(cap)} if (cap := options.get("softcap")) else {}
    ) | recorder.attention_attributes
    try:
        if extras := [name for name in tensors if name not in ("position_ids", "cache_position")]:
            raise UnsupportedOp(f"with {extras[0]} has no kernel")
        if not isinstance(mask, CausalMask | UntracedValue):
            raise UnsupportedOp("is not causal")
        scale = options.get("scaling") or width**-0.5
        result = first_untraced([queries, keys, values, mask, sinks]) or emit_attention(
            recorder.build, queries, keys, values, cast(CausalMask, mask), scale, sinks, **settings
        )
    except UnsupportedOp as problem:
        result = untraced("attention", str(problem))
    return recorder.new_tensor(result, 1, tokens, heads, value.shape[-1]), None


def _count_from_padding(module: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """RoBERTa's kind was trained on positions that start after its padding token's id, but takes given ones as is."""
    if kwargs.get("position_ids") is not None:
        kwargs = kwargs | {"position_ids": kwargs["position_ids"] + (module.padding_idx + 1)}
    return args, kwargs


def _tabulate(module: Any, args: tuple, kwargs: dict, outputs: Any) -> Any:
    """Replace an untraceable module that reads only positions, such as a rotary embedding, by a table."""
    recorder = _get_current_dispatch_mode()
    build, context = recorder.build, recorder.max_context
    if not first_untraced(map(recorder.symbolic, tree_leaves(outputs))):
        return None

    def real(argument: Any) -> Any:
        if not (isinstance(argument, torch.Tensor) and argument.is_meta):
            return argument
        operand = recorder.symbolic(argument)
        if isinstance(operand, MultiAxisPositions) or build.is_positions(operand):
            return torch.arange(context).expand(*argument.shape[:-1], context)
        # Rotary embeddings are given the hidden states for their number type. Any use of them puts NaN in the table.
        return torch.full((1,) * argument.ndim, torch.nan)

    def looked_up(output: Any, table: Any) -> Any:
        rows = table.numpy().reshape(context, -1)
        halves = np.array_split(rows, 2, axis=1)
        doubled = np.array_equal(halves[0], halves[1])
        row = build.emit("gather", build.table(halves[0] if doubled else rows), by="positions")
        row = build.emit("concat", row, row) if doubled else row
        return recorder.new_tensor(TracedTensor(row, tuple(output.shape)), *output.shape)

    with _disable_current_modes():
        real_args, real_kwargs = tree_map(real, (args, kwargs))
        tables = module.forward(*real_args, **real_kwargs)
        for table in tree_leaves(tables):
            if table.shape[:-1] != (1, context) or not table.isfinite().all():
                return None
        return tree_map(looked_up, outputs, tables)
