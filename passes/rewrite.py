"""The tools that passes are written with."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from heapq import heappop, heappush

from infc.ir.graph import HIDDEN, Function, Module, Op, Value, producers
from infc.ir.ops import make_op


class Rewriter:
    """Rebuilds a function op by op. A rule sees each op with its operands already rewritten."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.made: dict[Value, Op] = {}

    def add(self, op: Op) -> Value:
        self.ops.append(op)
        self.made[op.result] = op
        return op.result

    def emit(self, kind: str, *operands: Value, **attributes: object) -> Value:
        return self.add(make_op(kind, *operands, **attributes))

    def source(self, value: Value, kind: str) -> Op | None:
        """The op that made a value, if it is of this kind."""
        op = self.made.get(value)
        return op if op and op.kind == kind else None


RewritePattern = Callable[[Rewriter, Op], Value | None]
"""Returns the value that replaces an op's result, or None to keep the op."""


def map_functions(module: Module, change: Callable[[Function], Function]) -> Module:
    return replace(module, functions=tuple(map(change, module.functions)))


def rewrite(module: Module, rule: RewritePattern) -> Module:
    def rewritten(function: Function) -> Function:
        rewriter, renamed = Rewriter(), dict[Value, Value]()
        for old in function.ops:
            op = replace(old, operands=tuple(renamed.get(value, value) for value in old.operands))
            renamed[op.result] = rule(rewriter, op) or rewriter.add(op)
        results = tuple(renamed.get(value, value) for value in function.results)
        kept = (op.result for op in rewriter.ops if op.attributes.get("role") == HIDDEN)
        return replace(function, ops=tuple(backward_slice(rewriter.ops, (*results, *kept))), results=results)

    return map_functions(module, rewritten)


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
    index = {value: number for number, op in enumerate(ops) for value in op.results}
    sorter = TopologicalSorter(
        {number: [index[value] for value in op.operands if value in index] for number, op in enumerate(ops)}
    )
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heappush(ready, number)
        ordered.append(ops[number := heappop(ready)])
        sorter.done(number)
    return tuple(ordered)


def token_dependent(function: Function) -> set[Value]:
    """Values that depend on the text. The rest follow from weights and positions, and are cheap to redo."""
    lookups = [value for value, op in producers(function.ops).items() if op.attributes.get("by") == "tokens"]
    return forward_slice(function.ops, [*function.parameters, *lookups])
