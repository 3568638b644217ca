"""Records a PyTorch forward pass on meta tensors as IR."""

import inspect
import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from infc.compiler.frontend.builder import (
    MIXES_TOKENS,
    IRBuilder,
    Operand,
    Rule,
    Shape,
    UnsupportedOp,
    UntracedValue,
    first_untraced,
)
from infc.compiler.frontend.torch.aten import RULES, complex_numbers, entries, indexer, scores
from infc.compiler.frontend.torch.aten.lookups import LOOKUPS
from infc.compiler.frontend.torch.aten.selection import ON_BOOLEANS
from infc.compiler.frontend.torch.aten.views import FILLS, view
from infc.compiler.frontend.torch.tensor_table import TensorTable
from infc.ir.graph import IRError

_NAMES = {*RULES, *complex_numbers.RULES, *scores.RULES, *indexer.RULES, *ON_BOOLEANS, "_to_copy"}
_MAX_FAILURES = 5000
"""So many ops fail for one reason only in a loop over the tokens, or in all the layers after one that failed."""


class TracingStopped(Exception):
    """Gives the reason why the rest of a trace would be in vain."""


@dataclass(frozen=True)
class ExpertStack:
    """One matrix or bias of every expert in a layer. It stands for a tensor, though files store it in many ways."""

    module: str
    part: Literal["gate", "up", "down"]
    parameter: str
    """The traced model's parameter that holds it."""
    experts: int
    rows: range
    """Its rows among those that the parameter has for each expert."""
    columns: int | None
    """None for a bias."""
    transposed: bool

    @property
    def name(self) -> str:
        return f"{self.module}.{self.part}_proj.{'weight' if self.columns else 'bias'}"


def untraced(what: str, problem: str) -> UntracedValue:
    """A value with no IR, whose reason names the module that is running."""

    def is_layer(owner: object) -> bool:
        """transformers also wraps plain functions in modules, which it defines on the spot."""
        return isinstance(owner, torch.nn.Module) and "<locals>" not in type(owner).__qualname__

    frame = inspect.currentframe()
    while frame and not is_layer(frame.f_locals.get("self")):
        frame = frame.f_back
    place = f" in {type(frame.f_locals['self']).__name__}" if frame else ""
    return UntracedValue(f"{what}{place} {problem}")


class RealLiterals(TorchFunctionMode):
    """Keeps literals on the CPU, since `torch.tensor(data, device="meta")` would drop its data unrecorded."""

    def __torch_function__(
        self, function: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        is_literal = function in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor)
        return function(*args, **(kwargs or {}) | ({"device": "cpu"} if is_literal else {}))


class TorchRecorder(TorchDispatchMode):
    """Translates each PyTorch op on meta tensors. Tensors with data are constants, and ops on them simply run.

    One with data and a number for each token, such as a count of the tokens, is translated too.
    """

    def __init__(self, tokens: int, max_context: int) -> None:
        super().__init__()
        self.build = IRBuilder(tokens, max_context)
        self.max_context = max_context
        self.last_op = ""
        self.attention_attributes: dict[str, object] = {}
        self.stacks: dict[str, ExpertStack] = {}
        self._tensors = TensorTable(self.build)
        self._failures: Counter[str] = Counter()

    def bind(self, tensor: Any, symbolic: Operand | UntracedValue) -> Any:
        self._tensors.bind(tensor, symbolic)
        return tensor

    def new_tensor(self, symbolic: Operand | UntracedValue, *shape: int, dtype: Any = None) -> Any:
        """A tensor for the result of an op that is not recorded from the inside."""
        with _disable_current_modes():
            return self.bind(torch.empty(shape, dtype=dtype, device="meta"), symbolic)

    def symbolic(self, argument: Any) -> Any:
        """What a tensor stands for in the IR. Any other argument stays as it is."""
        if not isinstance(argument, torch.Tensor):
            return argument
        if argument.is_meta or self._has_tokens(argument):
            try:
                return self._tensors.read(argument)
            except UnsupportedOp as problem:
                return untraced("a tensor", str(problem))
        if argument.is_complex():
            return untraced("a constant", "is complex")
        with _disable_current_modes():
            return argument.float().numpy().copy()

    def __torch_dispatch__(self, op: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__.removesuffix("_")
        self.last_op = str(op.overloadpacket)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if name == "max" and len(args) == 1 and self.build.is_positions(self.symbolic(args[0])):
            # Rope types that choose their table by the largest position choose it once, for the longest context.
            return torch.tensor(self.max_context - 1)
        has_data = not any(tensor.is_meta for tensor in tensors) and self._runs_with_data(name, args, tensors)
        if name not in _NAMES and (not has_data or any(map(self._has_tokens, tensors))):
            with self:
                if (decomposed := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return decomposed
        if op._schema.is_mutable and not has_data and not args[0].is_meta:
            raise UnsupportedOp("writes activations into a constant")
        outputs = op(*tree_map(place := _on_cpu if has_data else _on_meta, args), **tree_map(place, kwargs))
        results = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
        if not op._schema.is_mutable and not (any(map(self._has_tokens, results)) if has_data else results):
            return outputs
        if op._schema.is_mutable and not args[0].numel():
            return outputs
        if has_data and op._schema.is_mutable and not self._has_tokens(args[0]):
            self._tensors.forget(args[0])
            return outputs
        symbolics = self._translate(op, name, args, kwargs, tensors, outputs)
        if op._schema.is_mutable:
            self._tensors.write(args[0], symbolics)
        for index, tensor in enumerate(results):
            self.bind(tensor, symbolics[index] if isinstance(symbolics, list) else symbolics)
        if isinstance(symbolics, UntracedValue):
            self._failures[symbolics.reason] += 1
            if self._failures[symbolics.reason] > _MAX_FAILURES:
                raise TracingStopped(symbolics.reason)
        return outputs

    def _has_tokens(self, tensor: Any) -> bool:
        return self.build.tokens in tensor.shape

    def _runs_with_data(self, name: str, args: tuple, tensors: list[Any]) -> bool:
        """Whether an op on constants can run as it is. It must not make a row for each token, nor index by them."""
        if name in FILLS and (shape := next((each for each in args if isinstance(each, list)), None)):
            return self.build.tokens not in shape or math.prod(shape) == self.build.tokens
        return not (name in LOOKUPS and any(map(self._has_tokens, tensors)))

    def _translate(
        self, op: Any, name: str, args: tuple, kwargs: dict, tensors: list[Any], outputs: Any
    ) -> Any:
        build, results = self.build, [each for each in tree_leaves(outputs) if isinstance(each, torch.Tensor)]
        operands, options = (args, kwargs) if name in FILLS else tree_map(self.symbolic, (args, kwargs))
        if failure := first_untraced(tree_leaves((operands[name in ("copy", "fill") :], options))):
            return failure
        is_merged = any(len(build.unflattened(tensor.shape)) > tensor.ndim for tensor in tensors)
        if is_merged and not _works_along_rows(op, name, args):
            return untraced(self.last_op, "works on tokens that are merged with another dimension")
        if results[0].dtype in (torch.int32, torch.int64) and self._is_too_large(name, operands):
            return untraced(self.last_op, "has integers that fp32 does not hold exactly")
        if not (rule := self._rule(name, tensors, results, operands)):
            return untraced(self.last_op, "has no kernel")
        shapes = [build.unflattened(result.shape) for result in results]
        try:
            return rule(
                build, shapes if isinstance(outputs, list | tuple) else shapes[0], *operands, **options
            )
        except UnsupportedOp as problem:
            return untraced(self.last_op, str(problem))
        except (TypeError, IRError):
            return untraced(self.last_op, "has arguments that no kernel takes")

    def _is_too_large(self, name: str, operands: tuple) -> bool:
        """Whether a constant, or its product with a position, is past fp32's integers."""
        numbers = (each for each in operands if isinstance(each, int | np.ndarray))
        limit = (1 << 24) // (self.max_context if name == "mul" else 1)
        return name in ("add", "sub", "mul") and any(np.abs(each).max(initial=0) > limit for each in numbers)

    def _rule(self, name: str, tensors: list[Any], results: list[Any], operands: tuple) -> Rule | None:
        """An op's rule, which for a few depends on the kind of numbers."""
        if name in FILLS:
            return RULES[name]
        if entries.applies_to(tree_leaves(operands)):
            return entries.RULES.get(name)
        if any(list(each.shape).count(self.build.tokens) > 1 for each in (*tensors, *results)):
            rules = indexer.RULES if indexer.applies_to(self.build, operands) else scores.RULES
            return rules.get(name, _mixes_tokens)
        if any(each.is_complex() for each in (*tensors, *results)):
            return complex_numbers.RULES.get(name)
        if name in ("_to_copy", "copy"):
            return partial(_convert, name, tensors[-1].dtype, results[0].dtype)
        if name == "index" and any(each.dtype in (torch.bool, torch.uint8) for each in tensors[1:]):
            return None
        if name in ON_BOOLEANS and all(each.dtype == torch.bool for each in (*tensors, *results)):
            return ON_BOOLEANS[name]
        return RULES.get(name)


def _mixes_tokens(*arguments: object, **options: object) -> Operand:
    raise UnsupportedOp(MIXES_TOKENS)


def _convert(
    name: str, old: Any, new: Any, build: IRBuilder, shape: Shape, *args: Any, **unused: object
) -> Operand:
    """A copy to another number type. Floats keep their precision, and integers are floats that are whole."""
    operand = args[name == "copy"]
    if new == torch.bool != old:
        operand = RULES["ne"](build, shape, operand, 0.0)
    elif old.is_floating_point and not new.is_floating_point:
        operand = RULES["trunc"](build, shape, operand)
    return build.expanded(operand, shape) if name == "copy" else operand


def _works_along_rows(op: Any, name: str, args: tuple) -> bool:
    if name in ("sum", "mean"):
        return list(args[1:2]) == [[-1]]
    return (
        RULES.get(name) is view or torch.Tag.pointwise in op.tags or name in ("_to_copy", "silu", "rms_norm")
    )


def _on_cpu(leaf: Any) -> Any:
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, torch.device):
        return torch.device("meta")
    return leaf.to("meta") if isinstance(leaf, torch.Tensor) else leaf
