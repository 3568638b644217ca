"""The tools that passes are written with."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import wraps

import numpy as np

from infc.ir.graph import Function, Module, Op, Value, producers
from infc.ir.ops.base import Trait, has_trait, make_op


class Rewriter:
    """Rebuilds a function op by op. A pattern sees each op with its operands already rewritten."""

    def __init__(self, function: Function, constants: dict[str, np.ndarray]) -> None:
        self.function, self._constants = function, constants
        self.ops: list[Op] = []
        self.producer: dict[Value, Op] = {}

    def add(self, op: Op) -> Value:
        self.ops.append(op)
        self.producer[op.result] = op
        return op.result

    def emit(self, kind: str, *operands: Value, **attributes: object) -> Value:
        return self.add(make_op(kind, *operands, **attributes))

    def new_weight(self, name: str, values: np.ndarray, dtype: str = "f32", **attributes: object) -> Value:
        """Emit a weight whose data joins the module's constants."""
        self._constants[name] = values
        return self.emit("weight", name=name, dtype=dtype, shape=values.shape, **attributes)

    def match(self, value: Value, kind: str) -> Op | None:
        """The op that produced a value, if it is of this kind."""
        op = self.producer.get(value)
        return op if op and op.kind == kind else None


RewritePattern = Callable[[Rewriter, Op], Value | None]
"""Returns the value that replaces an op's result, or None to keep the op."""


def function_pass(change: Callable[[Function], Function]) -> Callable[[Module, object], Module]:
    """A decorator that makes a pass, with no options, of a change to each function."""

    @wraps(change)
    def run(module: Module, options: object) -> Module:
        return replace(module, functions=tuple(map(change, module.functions)))

    return run


def pattern_pass(pattern: RewritePattern) -> Callable[[Module, object], Module]:
    """A decorator that makes a pass, with no options, of a pattern."""
    return wraps(pattern)(lambda module, options: rewrite(module, pattern))


def rewrite(module: Module, pattern: RewritePattern) -> Module:
    """Apply a pattern to each op in turn, and drop the ops that are then dead."""
    constants = dict(module.constants)
    return Module(tuple(_rewritten(each, pattern, constants) for each in module.functions), constants)


def _rewritten(function: Function, pattern: RewritePattern, constants: dict[str, np.ndarray]) -> Function:
    rewriter, renamed = Rewriter(function, constants), dict[Value, Value]()
    for old in function.ops:
        op = replace(old, operands=tuple(renamed.get(value, value) for value in old.operands))
        renamed[op.result] = pattern(rewriter, op) or rewriter.add(op)
    results = tuple(renamed.get(value, value) for value in function.results)
    # A cache may be written for a draft to read.
    kept = (op.result for op in rewriter.ops if op.kind == "kv_write")
    return replace(function, ops=tuple(backward_slice(rewriter.ops, (*results, *kept))), results=results)


def backward_slice(ops: Sequence[Op], results: Iterable[Value], given: Container[Value] = ()) -> list[Op]:
    """The ops that compute some results, in their order, when the `given` values are already there."""
    wanted, kept = set(results), []
    for op in reversed(ops):
        if wanted.intersection(op.results):
            kept.append(op)
            wanted.update(value for value in op.operands if value not in given)
    return kept[::-1]


def forward_slice(ops: Iterable[Op], values: Iterable[Value]) -> set[Value]:
    """Some values, and all that are computed from them."""
    found = set(values)
    for op in ops:
        if found.intersection(op.operands):
            found.update(op.results)
    return found


def clone(ops: Iterable[Op], keep: Mapping[Value, Value]) -> tuple[list[Op], dict[Value, Value]]:
    """Copies of ops with fresh results, except as `keep` maps them, and each old value's new one."""
    renamed, copies = dict(keep), []
    for op in ops:
        result = renamed.setdefault(op.result, Value(op.result.type))
        operands = tuple(renamed.get(value, value) for value in op.operands)
        copies.append(replace(op, operands=operands, results=(result,)))
    return copies, renamed


def topological_sort(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Move as little as needed for every op to follow its operands."""
    waiting, undefined, ordered = list(ops), set(producers(ops)), []
    while waiting:
        op = next(op for op in waiting if undefined.isdisjoint(op.operands))
        waiting.remove(op)
        undefined.difference_update(op.results)
        ordered.append(op)
    return tuple(ordered)


def nearest_origins(producer: Mapping[Value, Op], value: Value) -> list[Op]:
    """The nearest matmuls, token mixers and token lookups from which row-wise ops compute a value."""
    found, seen, waiting = [], {value}, [value]
    while waiting:
        if not (op := producer.get(waiting.pop())):
            continue
        if has_trait(op, Trait.ROW_WISE) and op.attributes.get("by") != "tokens":
            waiting += [operand for operand in dict.fromkeys(op.operands) if operand not in seen]
            seen.update(op.operands)
        elif op.operands:
            found.append(op)
    return found
