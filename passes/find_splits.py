"""Finds which parts of a layer the devices of a tensor-parallel stage can compute apart, and gives each its own.

Every row of a matrix that starts a branch, such as a query or a gate projection, gets a label. Labels follow the
values along their first axis, and an op that mixes numbers merges their labels. What stays apart until the matmul that
ends the branch is a unit: a group of heads with their KV head, or a block of an MLP's columns. A label that reaches an
op which cannot be split is shared, so that every device computes it. No model can therefore be split wrongly.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from infc.formats.weights import ROW_MULTIPLE
from infc.ir.graph import Function, Op, Shape, Value, producers
from infc.ir.ops.attention import attention_in, cached_operands
from infc.ir.ops.base import Trait, has_trait
from infc.ir.ops.matmul import format_of
from infc.ir.ops.rows import sliced_range
from infc.passes.rewrite import nearest_origins

SHARED = -1
"""The owner of what every device computes."""
MATMUL = "quantized_matmul"


def split_axis(shape: Shape) -> int:
    """A value is split along its first axis that is longer than 1."""
    return next((axis for axis, size in enumerate(shape) if size > 1), len(shape) - 1)


def deal(units: int, shares: Sequence[float]) -> np.ndarray:
    """The owner of each of some units: a run for each device, in proportion to its share, and never an empty one."""
    ends = [0]
    for rank, total in enumerate(accumulate(shares), 1):
        ends.append(min(max(round(units * total / sum(shares)), ends[-1] + 1), units - len(shares) + rank))
    return np.repeat(np.arange(len(shares)), np.diff(ends))


def branch_starts(function: Function) -> set[Op]:
    """The matmuls whose rows may be split: those of the logits, or the last before each matmul that gives a result."""
    producer = producers(function.ops)
    if sampled := [op.operands[0] for op in function.ops if op.kind == "sample"]:
        return {op for op in nearest_origins(producer, sampled[0]) if op.kind == MATMUL}
    starts: set[Op] = set()
    for end in (op for result in function.results for op in nearest_origins(producer, result)):
        found, seen, waiting = set(), set(), [end.operands[0]] * (end.kind == MATMUL)
        while waiting:
            # What reads the residual stream itself, as a router does, ends no branch.
            if (op := producer.get(waiting.pop())) is None:
                break
            if op.kind == MATMUL:
                found.add(op)
            elif op not in seen and not has_trait(op, Trait.ROUTED):
                seen.add(op)
                waiting += op.operands
        else:
            starts |= found
    return starts


class Splits:
    """The labels of one function of primitives. They do not depend on the devices."""

    def __init__(self, function: Function) -> None:
        self.starts, self._count = branch_starts(function), 1
        """Label 0 is the shared one."""
        self._labels: dict[Value, np.ndarray] = {}
        self._merged: list[np.ndarray] = [np.zeros((2, 1), int)]
        self._ends: list[Value] = []
        """The values whose units are dealt out."""
        self._summed: list[Value] = []
        for op in function.ops:
            if (labels := self._result_labels(op)) is not None:
                self._settle(op.result, labels)
        self._share(value for value in function.results if value not in self._ends)

    def owners(self, shares: Sequence[float]) -> dict[Value, np.ndarray]:
        """For each value that is split, the owner of each place along its `split_axis`."""
        units, shared = _components(self._count, np.concatenate(self._merged, 1)), {0}
        while True:
            owner = np.full(self._count, SHARED)
            for value in self._ends:
                own = units[self._labels[value]]
                own = np.array([unit for unit in dict.fromkeys(own.tolist()) if unit not in shared], int)
                if len(own := own[owner[own] == SHARED]) >= len(shares):
                    owner[own] = deal(len(own), shares)
            owners = {value: owner[units[labels]] for value, labels in self._labels.items()}
            owners = {value: own for value, own in owners.items() if own.max() != SHARED}
            # A sum would count a shared number once for each device, and no kernel takes an empty value.
            wrong = [value for value in (*self._ends, *self._summed) if SHARED in owners.get(value, ())]
            wrong += [value for value, own in owners.items() if len({*own.tolist()} - {SHARED}) < len(shares)]
            if not wrong:
                return owners
            shared.update(unit for value in wrong for unit in units[self._labels[value]].tolist())

    def _result_labels(self, op: Op) -> np.ndarray | None:
        """A label for each number of an op's result, or an array that stretches to that. None if it is whole."""
        labelled = [value for value in op.operands if value in self._labels]
        if op in self.starts and not labelled:
            self._count += op.result.type.size
            return np.arange(self._count - op.result.type.size, self._count)
        if not labelled:
            return None
        first = op.operands[0]
        axis, last = split_axis(first.type.shape), len(first.type.shape) - 1
        if has_trait(op, Trait.ELEMENTWISE) or (
            op.kind == "concat" and split_axis(op.result.type.shape) < last
        ):
            return self._aligned(op.result, labelled)
        if op.kind == "concat":
            return np.concatenate([self._spread(value) for value in op.operands], -1)
        if attention_in(op):
            return self._attention(op)
        if op.kind in ("delta_rule", "ssm_scan"):
            return self._by_heads(op, op.operands[2:-1], op.operands[:2])
        if labelled == [first]:
            if op.kind == "reshape":
                return self._spread(first).reshape(op.result.type.shape)
            if op.kind == "slice":
                taken = sliced_range(op.attributes)
                # A device keeps what a stride skips, so that the stride stays.
                if op["axis"] == axis:
                    labels = self._labels[first][taken.start : taken.stop]
                    self._merge(labels, labels[np.arange(len(labels)) // taken.step * taken.step])
                return self._spread(first).take(taken, op["axis"])
            by_group = op.kind in ("sum", "max", "quantized_grouped_matmul") and axis < last
            within = op.kind in ("broadcast", "index_select") and axis < op["axis"]
            if by_group or within or op.kind in ("kv_write", "convolve"):
                return _along(self._labels[first], axis, op.result.type.shape)
            if op.kind == "sum":
                self._summed.append(first)
                return None
            if op.kind == "sample" or (op.kind == MATMUL and len(op.operands) == 2):
                # A matrix is cut only between the records that hold its columns.
                block, labels = format_of(op).span if op.kind == MATMUL else ROW_MULTIPLE, self._labels[first]
                self._merge(labels, labels[np.arange(len(labels)) // block * block])
                self._ends.append(first)
                return None
        self._share(labelled)
        return None

    def _aligned(self, result: Value, operands: Sequence[Value]) -> np.ndarray | None:
        """An operand that stretches along the result's split axis is needed everywhere."""
        axis = split_axis(shape := result.type.shape)
        along = [value for value in operands if value.type.shape[axis] == shape[axis]]
        self._share(value for value in operands if value not in along)
        for value in along[1:]:
            self._merge(self._labels[along[0]], self._labels[value])
        return _along(self._labels[along[0]], axis, shape) if along else None

    def _attention(self, op: Op) -> np.ndarray | None:
        caches = [op.operands[index] for index in cached_operands(op)]
        queries = op.operands[: 3 if op.kind == "latent_attention" and len(op.operands) > 3 else 1 : 2]
        self._share(value for value in op.operands if value not in (*caches, *queries))
        return self._by_heads(op, queries, caches)

    def _by_heads(self, op: Op, own: Sequence[Value], grouped: Sequence[Value]) -> np.ndarray | None:
        """`own` have a part for each head of the result, and `grouped` one for each group of heads."""
        heads = op.result.type.shape[0]
        self._share(value for value in grouped if value.type.shape[0] == 1)
        grouped = [value for value in grouped if value.type.shape[0] > 1]
        if heads == 1 or not all(value in self._labels for value in (own[0], *grouped)):
            self._share(op.operands)
            return None
        labels = self._spread(own[0]).reshape(heads, -1)[:, :1]
        for value in filter(self._labels.__contains__, own):
            self._merge(labels, self._spread(value).reshape(heads, -1))
        for value in grouped:
            self._merge(labels.reshape(value.type.shape[0], -1), self._labels[value][:, None])
        return labels

    def _spread(self, value: Value) -> np.ndarray:
        labels, shape = self._labels.get(value, np.zeros(1, int)), value.type.shape
        return np.broadcast_to(_along(labels, split_axis(shape), shape), shape)

    def _settle(self, value: Value, labels: np.ndarray) -> None:
        """Keeps one label for each place along the split axis, and merges those of the numbers behind it."""
        shape = value.type.shape or (1,)
        rows = labels.reshape(shape[split_axis(shape)], -1)
        self._merge(rows[:, :1], rows)
        if len(rows) > 1:
            self._labels[value] = rows[:, 0]
        else:
            self._merge(rows, np.zeros(1, int))

    def _share(self, values: Iterable[Value]) -> None:
        for value in filter(self._labels.__contains__, values):
            self._merge(self._labels[value], np.zeros(1, int))

    def _merge(self, left: np.ndarray, right: np.ndarray) -> None:
        pairs = np.stack(np.broadcast_arrays(left, right)).reshape(2, -1)
        self._merged.append(pairs[:, pairs[0] != pairs[1]])


def _along(labels: np.ndarray, axis: int, shape: Shape) -> np.ndarray:
    return labels.reshape([-1 if each == axis else 1 for each in range(len(shape))])


def _components(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each label, the lowest that some chain of pairs joins it to."""
    roots = np.arange(count)
    while (ends := roots[pairs]).size and (ends[0] != ends[1]).any():
        np.minimum.at(roots, ends.max(0), ends.min(0))
        while not np.array_equal(roots, jumped := roots[roots]):
            roots = jumped
    return roots
