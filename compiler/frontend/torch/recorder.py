"""Records a PyTorch forward pass on meta tensors as IR."""

import inspect
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from infc.compiler.frontend.common.imported_model import ExpertStack
from infc.compiler.frontend.torch.aten import RULES, convert, view
from infc.compiler.frontend.torch.builder import IRBuilder, Operand, UnsupportedOp


@dataclass(frozen=True)
class UntracedValue:
    """Stands for a tensor that has no IR. It is an error only if the logits depend on it."""

    reason: str


def untraced(what: str, problem: str) -> UntracedValue:
    def is_layer(owner: object) -> bool:
        """transformers also wraps plain functions in modules, which it defines on the spot."""
        return isinstance(owner, torch.nn.Module) and "<locals>" not in type(owner).__qualname__

    frame = inspect.currentframe()
    while frame and not is_layer(frame.f_locals.get("self")):
        frame = frame.f_back
    place = f" in {type(frame.f_locals['self']).__name__}" if frame else ""
    return UntracedValue(f"{what}{place} {problem}")


class RealLiterals(TorchFunctionMode):
    """`torch.tensor(data, device="meta")` would drop its data before any op reached the recorder."""

    def __torch_function__(
        self, function: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        is_literal = function in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor)
        return function(*args, **(kwargs or {}) | ({"device": "cpu"} if is_literal else {}))


class TorchRecorder(TorchDispatchMode):
    """Meta tensors are traced. Tensors with data are constants, and ops on them simply run."""

    def __init__(self, tokens: int, max_context: int) -> None:
        super().__init__()
        self.build = IRBuilder(tokens)
        self.max_context = max_context
        self.last_op = ""
        self.stacks: dict[str, ExpertStack] = {}
        # Tensors hash by identity, and holding them stops an identity from being reused.
        self._meanings: dict[Any, tuple[Operand | UntracedValue, int]] = {}
        self._writes: Counter[int] = Counter()

    def bind(self, tensor: Any, meaning: Operand | UntracedValue) -> Any:
        self._meanings[tensor] = meaning, self._writes[tensor.untyped_storage()._cdata]
        return tensor

    def fresh(self, meaning: Operand | UntracedValue, *shape: int) -> Any:
        """A tensor for the result of an op that is not recorded from the inside."""
        with _disable_current_modes():
            return self.bind(torch.empty(shape, device="meta"), meaning)

    def meaning(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        if not argument.is_meta:
            with _disable_current_modes():
                return argument.float().numpy().copy()
        meaning, writes = self._meanings.get(argument, (untraced("a tensor", "has no known source"), 0))
        if writes != self._writes[argument.untyped_storage()._cdata]:
            return untraced("an in-place op", "writes through a view")
        return meaning

    def __torch_dispatch__(self, op: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__.removesuffix("_")
        self.last_op = str(op.overloadpacket)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return self._run_constant(op, args, kwargs)
        if (
            name == "max"
            and len(args) == 1
            and getattr(self.meaning(args[0]), "value", None) is self.build.positions
        ):
            # Rope types that choose their table by the largest position choose it once, for the longest context.
            return torch.tensor(self.max_context - 1)
        if name not in RULES:
            with self:
                if (decomposed := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return decomposed
        operands = tree_map(self.meaning, (args, kwargs))
        if op._schema.is_mutable and not args[0].is_meta:
            raise UnsupportedOp("writes activations into a constant")
        meta_args, meta_kwargs = tree_map(_on_meta, (args, kwargs))
        outputs = op(*meta_args, **meta_kwargs)
        if op._schema.is_mutable:
            self._writes[args[0].untyped_storage()._cdata] += 1
        results = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
        meanings = self._translate(name, outputs, *operands)
        if any(map(self._is_merged, tensors)) and not _works_along_rows(op, name, args):
            meanings = untraced(self.last_op, "works on tokens that are merged with another dimension")
        for index, tensor in enumerate(results):
            self.bind(tensor, meanings[index] if isinstance(meanings, list) else meanings)
        return outputs

    def _is_merged(self, tensor: Any) -> bool:
        return len(self.build.unmerged(tensor.shape)) > tensor.ndim

    def _run_constant(self, op: Any, args: tuple, kwargs: dict) -> Any:
        args, kwargs = tree_map(
            lambda leaf: torch.device("cpu") if isinstance(leaf, torch.device) else leaf, (args, kwargs)
        )
        return op(*args, **kwargs)

    def _translate(self, name: str, outputs: Any, args: tuple, kwargs: dict) -> Any:
        for operand in tree_leaves((args, kwargs)):
            if isinstance(operand, UntracedValue):
                return operand
        if name not in RULES:
            return untraced(self.last_op, "has no kernel")
        several = isinstance(outputs, list | tuple)
        unmerged = self.build.unmerged
        shape = [unmerged(output.shape) for output in outputs] if several else unmerged(outputs.shape)
        try:
            return RULES[name](self.build, shape, *args, **kwargs)
        except UnsupportedOp as problem:
            return untraced(self.last_op, str(problem))
        except TypeError:
            return untraced(self.last_op, "has arguments that no kernel takes")


def _works_along_rows(op: Any, name: str, args: tuple) -> bool:
    if name in ("sum", "mean"):
        return list(args[1:2]) == [[-1]]
    return (
        torch.Tag.pointwise in op.tags or RULES.get(name) in (view, convert) or name in ("silu", "rms_norm")
    )


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, torch.device):
        return torch.device("meta")
    return leaf.to("meta") if isinstance(leaf, torch.Tensor) else leaf
