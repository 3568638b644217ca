"""Records some parts of a model as whole ops: attention, experts, the delta rule and position tables."""

import inspect
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map
from transformers import masking_utils
from transformers.integrations.moe import ExpertsInterface

from infc.compiler.frontend.builder import TracedTensor, UnsupportedOp, UntracedValue, first_untraced
from infc.compiler.frontend.torch.aten import FusedGateUp, MultiAxisPositions, RepeatedHeads
from infc.compiler.frontend.torch.recorder import ExpertStack, TorchRecorder, untraced
from infc.formats.weights import ROW_MULTIPLE, round_up
from infc.ir.graph import Value

IMPLEMENTATION = "infc"
_MAX_STATE_WIDTH = 256
_MAX_EXPERTS, _MAX_TOP_K = 1024, 16


@contextmanager
def custom_ops(model: Any) -> Iterator[None]:
    """Put this file's functions in the place of the model's own while it is traced."""
    transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    ExpertsInterface.register(IMPLEMENTATION, _experts)
    with ExitStack() as undo:
        # The search for packed sequences reads data, and the attention op does that job anyway.
        undo.enter_context(patch.object(masking_utils, "find_packed_sequence_indices", return_value=None))
        # Its advice to install faster kernels is not for infc's users.
        logger = logging.getLogger("transformers.integrations.hub_kernels")
        undo.enter_context(patch.object(logger, "disabled", True))
        modules = list(model.modules())
        # The delta rule has no interface. It is a function of the model's file, which older layers keep a copy of.
        files = {sys.modules[type(module).__module__] for module in modules}
        for owners, name in (files, "torch_chunk_gated_delta_rule"), (modules, "chunk_gated_delta_rule"):
            for owner in owners:
                if name in vars(owner):
                    undo.enter_context(patch.object(owner, name, _delta_rule))
        for module in modules:
            has_weights = bool(list(module.parameters()))
            if not has_weights and "position_ids" in inspect.signature(module.forward).parameters:
                undo.enter_context(module.register_forward_hook(_tabulate, with_kwargs=True))
        yield


@dataclass(frozen=True)
class CausalMask:
    """What a layer gets in place of a mask tensor. A window of 0 means no limit."""

    window: int

    def __getitem__(self, index: tuple[slice, ...]) -> "CausalMask":
        if any(part.start or part.stop for part in index):
            raise UnsupportedOp("takes a part of the attention mask")
        return self


def _mask(mask_function: Any, local_size: int | None = None, **unused: object) -> CausalMask | UntracedValue:
    """Probe a mask function for its window, which some models state nowhere else."""
    window = local_size or 0
    query = (window or 4096) + 1
    keys = torch.arange(query + 2)
    with _disable_current_modes():
        visible = mask_function(torch.tensor(0), torch.tensor(0), torch.tensor(query), keys)
        if not torch.equal(visible, (keys <= query) & (query - keys < (window or query + 1))):
            return untraced("the attention mask", "is neither causal nor a sliding window")
    return CausalMask(window)


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    """Record attention. It takes [1, heads, tokens, width], and returns [1, tokens, heads, width]."""
    recorder = _get_current_dispatch_mode()
    build, (_, heads, tokens, width) = recorder.build, query.shape
    shape, sinks = (1, tokens, heads, value.shape[-1]), options.pop("s_aux", None)
    operands = [recorder.symbolic(tensor) for tensor in (query, key, value, sinks) if tensor is not None]
    tensors = [name for name, option in options.items() if isinstance(option, torch.Tensor)]
    extras = [name for name in tensors if name not in ("position_ids", "cache_position")]
    if failure := first_untraced([*operands, attention_mask]):
        result: TracedTensor | UntracedValue = failure
    elif extras:
        result = untraced("attention", f"with {extras[0]} has no kernel")
    elif not isinstance(attention_mask, CausalMask):
        result = untraced("attention", "is not causal")
    elif value.shape[-1] != width or width % 8 or width > 512:
        result = untraced("attention", "needs heads of one width, a multiple of 8 up to 512")
    else:
        values = [build.reshape(build.traced(part), (part.shape[1], width)) for part in operands[:3]]
        values += [build.reshape(build.traced(part), (heads,)) for part in operands[3:]]
        settings = {"scale": float(options.get("scaling") or width**-0.5), "window": attention_mask.window}
        settings |= {"cap": float(cap)} if (cap := options.get("softcap")) else {}
        settings |= recorder.attention_attributes
        result = TracedTensor(build.emit("attention", *values, **settings), shape)
    return recorder.new_tensor(result, *shape), None


def _delta_rule(
    query: Any, key: Any, value: Any, g: Any, beta: Any, use_qk_l2norm_in_kernel: bool = False, **options: Any
) -> tuple[Any, None]:
    """Record the gated delta rule. It takes [1, tokens, heads, width], and the logarithms of the decays."""
    recorder = _get_current_dispatch_mode()
    build, width, key_width = recorder.build, value.shape[-1], key.shape[-1]
    operands = [recorder.symbolic(tensor) for tensor in (query, key, value, g, beta)]
    if all(isinstance(operand, RepeatedHeads) for operand in operands[:2]):
        operands[:2] = (operand.distinct for operand in operands[:2])
    if failure := first_untraced(operands):
        return recorder.new_tensor(failure, *value.shape), None
    if g.shape != value.shape[:3] or width % 8 or key_width % 8 or max(width, key_width) > _MAX_STATE_WIDTH:
        widths = f"widths that are multiples of 8 up to {_MAX_STATE_WIDTH}"
        failure = untraced("the delta rule", f"needs one decay for each head, and {widths}")
        return recorder.new_tensor(failure, *value.shape), None

    def normal(x: TracedTensor) -> TracedTensor:
        squares = build.add(build.reduce(build.mul(x, x), -1), 1e-6)
        return build.mul(x, build.apply("rsqrt", squares)) if use_qk_l2norm_in_kernel else x

    queries, keys = build.mul(normal(operands[0]), key_width**-0.5), normal(operands[1])
    parts = queries, keys, operands[2], build.apply("exp", operands[3]), operands[4]
    values = [build.reshape(part, part.shape[2:]) for part in parts]
    result = build.recurrent("delta_rule", *values)
    return recorder.new_tensor(TracedTensor(result, tuple(value.shape)), *value.shape), None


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


def _experts(module: Any, hidden: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Stands in for transformers' own implementations. The activation is the module's code, and is traced."""
    recorder = _get_current_dispatch_mode()
    operands = [recorder.symbolic(tensor) for tensor in (hidden, top_k_index, top_k_weights)]
    if failure := first_untraced(operands):
        result: TracedTensor | UntracedValue = failure
    elif not recorder.build.is_topk_indices(operands[1]):
        result = untraced("routing", "chooses experts by something other than topk")
    elif getattr(module, "has_post_expert_norm", False):
        result = untraced("a norm", "for each expert has no kernel")
    elif len(module.down_proj) > _MAX_EXPERTS or top_k_index.shape[-1] > _MAX_TOP_K:
        result = untraced("routing", f"has over {_MAX_EXPERTS} experts or {_MAX_TOP_K} choices")
    else:
        result = _ExpertsBuilder(recorder, module, operands[1].value).apply(operands[0], operands[2])
    return recorder.new_tensor(result, *hidden.shape)


class _ExpertsBuilder:
    """Builds the IR of one module of experts, given the experts that each token chose."""

    def __init__(self, recorder: TorchRecorder, module: Any, choices: Value) -> None:
        self.recorder, self.build, self.module, self.choices = recorder, recorder.build, module, choices

    def apply(self, hidden: TracedTensor, weights: TracedTensor) -> TracedTensor | UntracedValue:
        build, count = self.build, self.choices.type.size
        inner = self.recorder.symbolic(self._activations(build.rows(hidden)))
        if isinstance(inner, UntracedValue):
            return inner
        outputs = self._product("down", "down_proj", build.reshape(inner, inner.shape[1:])).value
        router_weights = build.reshape(weights, (count, 1))

        def choice(index: int) -> Value:
            take = partial(build.emit, "slice", axis=0, start=index, stop=index + 1)
            return build.emit("mul", take(outputs), take(router_weights))

        total = reduce(partial(build.emit, "add"), map(choice, range(count)))
        return TracedTensor(build.emit("reshape", total, shape=total.type.shape[1:]), hidden.shape)

    def _activations(self, inputs: Value) -> Any:
        module, new_tensor = self.module, self.recorder.new_tensor
        if not getattr(module, "has_gate", True):
            only = self._product("up", "up_proj", inputs)
            return module.act_fn(new_tensor(only, *only.shape))
        both = range(module.gate_up_proj.shape[2 if module.is_transposed else 1])
        gate, up = both[: len(both) // 2], both[len(both) // 2 :]
        if not getattr(module, "is_concatenated", not module.is_transposed):
            gate, up = both[::2], both[1::2]
        gates = self._product("gate", "gate_up_proj", inputs, gate)
        ups, shape = self._product("up", "gate_up_proj", inputs, up), (*gates.shape[:-1], len(both))
        return module._apply_gate(new_tensor(FusedGateUp(shape, ((gate, gates), (up, ups))), *shape))

    def _product(
        self, part: Literal["gate", "up", "down"], attribute: str, inputs: Value, rows: range | None = None
    ) -> TracedTensor:
        build, choices, transposed = self.build, self.choices, self.module.is_transposed
        parameter = self.recorder.symbolic(getattr(self.module, attribute))
        experts, columns = parameter.shape[0], inputs.type.shape[-1]
        rows = rows or range(parameter.shape[2 if transposed else 1])

        def weight(name: str, columns: int | None, shape: tuple[int, int], **attributes: float) -> Value:
            stack = ExpertStack(name.rpartition(".")[0], part, name, experts, rows, columns, transposed)
            self.recorder.stacks[stack.name] = stack
            return build.emit(
                "weight", name=stack.name, dtype="f32", shape=shape, tensor=stack.name, **attributes
            )

        shape = experts * round_up(len(rows), ROW_MULTIPLE), columns
        matrices = weight(parameter.name, columns, shape, share=choices.type.size / experts)
        product = build.emit("expert_matmul", inputs, choices, matrices, experts=experts, rows=len(rows))
        if self.module.has_bias:
            biases = weight(f"{parameter.name}_bias", None, (experts, len(rows)))
            product = build.emit("add", product, build.emit("take", biases, choices))
        return TracedTensor(product, (build.tokens, *product.type.shape))
