"""Records a PyTorch forward pass on meta tensors as IR."""

import inspect
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from infc.compiler.frontend.builder import IRBuilder, Operand, UnsupportedOp, UntracedValue, first_untraced
from infc.compiler.frontend.torch.aten import RULES, to_copy, view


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
    """Translates each PyTorch op on meta tensors. Tensors with data are constants, and ops on them simply run."""

    def __init__(self, tokens: int, max_context: int) -> None:
        super().__init__()
        self.build = IRBuilder(tokens)
        self.max_context = max_context
        self.last_op = ""
        self.attention_attributes: dict[str, object] = {}
        self.stacks: dict[str, ExpertStack] = {}
        # Tensors hash by identity, and holding them stops an identity from being reused.
        self._symbolics: dict[Any, tuple[Operand | UntracedValue, int]] = {}
        self._writes: Counter[int] = Counter()

    def bind(self, tensor: Any, symbolic: Operand | UntracedValue) -> Any:
        self._symbolics[tensor] = symbolic, self._writes[tensor.untyped_storage()._cdata]
        return tensor

    def new_tensor(self, symbolic: Operand | UntracedValue, *shape: int) -> Any:
        """A tensor for the result of an op that is not recorded from the inside."""
        with _disable_current_modes():
            return self.bind(torch.empty(shape, device="meta"), symbolic)

    def symbolic(self, argument: Any) -> Any:
        """What a tensor stands for in the IR. Any other argument stays as it is."""
        if not isinstance(argument, torch.Tensor):
            return argument
        if not argument.is_meta:
            with _disable_current_modes():
                return argument.float().numpy().copy()
        symbolic, writes = self._symbolics.get(argument, (untraced("a tensor", "has no known source"), 0))
        if writes != self._writes[argument.untyped_storage()._cdata]:
            return untraced("an in-place op", "writes through a view")
        return symbolic

    def __torch_dispatch__(self, op: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__.removesuffix("_")
        self.last_op = str(op.overloadpacket)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            args, kwargs = tree_map(_on_cpu, (args, kwargs))
            return op(*args, **kwargs)
        if name == "max" and len(args) == 1 and self.build.is_positions(self.symbolic(args[0])):
            # Rope types that choose their table by the largest position choose it once, for the longest context.
            return torch.tensor(self.max_context - 1)
        if name not in RULES:
            with self:
                if (decomposed := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return decomposed
        operands = tree_map(self.symbolic, (args, kwargs))
        if op._schema.is_mutable and not args[0].is_meta:
            raise UnsupportedOp("writes activations into a constant")
        meta_args, meta_kwargs = tree_map(_on_meta, (args, kwargs))
        outputs = op(*meta_args, **meta_kwargs)
        if op._schema.is_mutable:
            self._writes[args[0].untyped_storage()._cdata] += 1
        results = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
        symbolics = self._translate(name, outputs, *operands)
        is_merged = any(len(self.build.unflattened(tensor.shape)) > tensor.ndim for tensor in tensors)
        if is_merged and not _works_along_rows(op, name, args):
            symbolics = untraced(self.last_op, "works on tokens that are merged with another dimension")
        for index, tensor in enumerate(results):
            self.bind(tensor, symbolics[index] if isinstance(symbolics, list) else symbolics)
        return outputs

    def _translate(self, name: str, outputs: Any, args: tuple, kwargs: dict) -> Any:
        if failure := first_untraced(tree_leaves((args, kwargs))):
            return failure
        if name not in RULES:
            return untraced(self.last_op, "has no kernel")
        several = isinstance(outputs, list | tuple)
        unflattened = self.build.unflattened
        shape = [unflattened(output.shape) for output in outputs] if several else unflattened(outputs.shape)
        try:
            return RULES[name](self.build, shape, *args, **kwargs)
        except UnsupportedOp as problem:
            return untraced(self.last_op, str(problem))
        except TypeError:
            return untraced(self.last_op, "has arguments that no kernel takes")


def _works_along_rows(op: Any, name: str, args: tuple) -> bool:
    if name in ("sum", "mean"):
        return list(args[1:2]) == [[-1]]
    is_view = RULES.get(name) in (view, to_copy)
    return is_view or torch.Tag.pointwise in op.tags or name in ("silu", "rms_norm")


def _on_cpu(leaf: Any) -> Any:
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, torch.device):
        return torch.device("meta")
    return leaf.to("meta") if isinstance(leaf, torch.Tensor) else leaf
