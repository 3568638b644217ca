"""The pass that makes one program for each device of a tensor-parallel stage."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from infc.artifact.schema.caches import Cut
from infc.errors import InfcError
from infc.formats.weights import ROW_MULTIPLE, round_up
from infc.ir.graph import Function, Module, Op, Value, producers, users, walk
from infc.ir.ops.attention import attention_in, cached_operands
from infc.ir.ops.base import Trait, has_trait
from infc.ir.ops.rows import sliced_range
from infc.passes.find_splits import MATMUL, SHARED, Splits, deal, split_axis
from infc.passes.fuse_matmuls import fuse_epilogues
from infc.passes.fuse_rows import fuse_rows
from infc.passes.messages import Channel
from infc.passes.options import PassOptions
from infc.passes.pipeline import LATE_PASSES
from infc.passes.rewrite import Rewriter, backward_slice, forward_slice

_LINEAR = "add", "sub", "reshape", "slice", "sum"
"""The ops that give the mean of their results when they take a mean."""


class Sharder:
    """Splits a finished module by heads, columns, experts and vocabulary.

        %1 = quantized_matmul(%0, %up)        %1 = quantized_matmul(%0, %up_rows)
        %2 = exp(%1)                     =>   %2 = exp(%1)
        %3 = quantized_matmul(%2, %down)      %3 = quantized_matmul(%2, %down_columns)
        %4 = add(%0, %3)                      %4 = add(%0, mul(%3, 2))
                                              %5 = send(%4)
                                              %6 = receive(%4) <mean=true>

    A partial sum is multiplied by the number of devices, so that the true value is the mean of theirs. Biases and
    the residual are then added as before, in the matmul's epilogue, and like devices have the same kernels.
    Only the first device has the logits, and samples.
    """

    def __init__(self, module: Module) -> None:
        self._functions = [unfuse(function) for function in module.functions]
        self._splits = list(map(Splits, self._functions))

    def shard(self, shares: Sequence[float], options: PassOptions) -> list[Module]:
        """A module for each device, whose share of every unit is about as given."""
        owners, modules = [splits.owners(shares) for splits in self._splits], []
        for rank in range(len(shares)):
            parts = zip(self._functions, self._splits, owners, strict=True)
            module = Module(tuple(_RankRewriter(*each, rank, shares).run() for each in parts))
            # Exchanges also keep a device from running ahead of the others.
            for layer in module.functions[1:-1]:
                if not any(has_trait(op, Trait.EXCHANGES) for op in layer.ops):
                    raise InfcError(
                        f"The model's {layer.name} has too few heads, columns and experts for {len(shares)} devices "
                        "to share. Join fewer with +, or use commas for a pipeline."
                    )
            for transform in fuse_epilogues, fuse_rows, *LATE_PASSES:
                module = transform(module, options)
            modules.append(module)
        return modules


def unfuse(function: Function) -> Function:
    """The primitives of a function's kernels. What several kernels compute again is there once."""
    seen: dict[tuple[object, ...], Op] = {}
    renamed: dict[Value, Value] = {}
    for op in walk(function.ops):
        operands = tuple(renamed.get(value, value) for value in op.operands)
        attributes = {name: value for name, value in op.attributes.items() if name != "buffers"}
        new = replace(op, operands=operands, attributes=attributes)
        renamed[op.result] = seen.setdefault((op.kind, operands, *attributes.items()), new).result
    results = tuple(renamed.get(value, value) for value in function.results)
    return replace(function, ops=tuple(seen.values()), results=results)


class _RankRewriter(Rewriter):
    """Rebuilds one function for one device. Its methods take the old values, and give new ones."""

    def __init__(
        self,
        function: Function,
        splits: Splits,
        owners: Mapping[Value, np.ndarray],
        rank: int,
        shares: Sequence[float],
    ) -> None:
        super().__init__(function, {})
        self._starts, self._owners, self._rank, self._shares = splits.starts, owners, rank, shares
        self._others = [other for other in range(len(shares)) if other != rank]
        self._old, self._users = producers(function.ops), users(function.ops)
        self._new = {value: value for value in function.parameters}
        self._partial: set[Value] = set()

    def run(self) -> Function:
        function = self.function
        for op in function.ops:
            if op.kind == "sample":
                self._gather(op.operands[0])
            if not (self._rank and op.kind == "sample"):
                self._new[op.result] = self._rewrite(op)
        samples_elsewhere = self._rank and any(op.kind == "sample" for op in function.ops)
        results = () if samples_elsewhere else tuple(map(self._whole, function.results))
        # A draft runs on the first device, and may read a cache that the model only writes.
        kept = (
            op
            for op in self.ops
            if has_trait(op, Trait.EXCHANGES) or (op.kind == "kv_write" and not self._rank)
        )
        ops = backward_slice(self.ops, [*results, *(op.result for op in kept)])
        return replace(function, ops=tuple(ops), results=results)

    def _rewrite(self, op: Op) -> Value:
        if op.kind == "slice" and op.operands[0] in self._owners:
            return self._slice(op, op.operands[0])
        if op.result in self._owners:
            return self._split(op, self._kept(op.result))
        if op.kind in (MATMUL, "sum") and op.operands[0] in self._owners:
            columns = (self._take(matrix, 1, self._kept(op.operands[0])) for matrix in op.operands[1:])
            return self._as_partial(op, self.emit(op.kind, self._new[op.operands[0]], *columns))
        if has_trait(op, Trait.ROUTED) and op["experts"] >= len(self._shares):
            return self._experts(op)
        if op.kind in ("quantized_gather", "quantized_lookup") and len(
            rows := self._own_rows(op.operands[-1])
        ):
            operands = *map(self._whole, op.operands[:-1]), self._take(op.operands[-1], 0, rows)
            return self._as_partial(op, self.emit(op.kind, *operands, **op.attributes, first=int(rows[0])))
        if not self._stays_partial(op):
            return self.emit(op.kind, *map(self._whole, op.operands), **op.attributes)
        self._partial.add(op.result)
        return self.emit(op.kind, *map(self._new.__getitem__, op.operands), **op.attributes)

    # Values of which each device has a part.

    def _kept(self, value: Value) -> np.ndarray:
        return np.flatnonzero(np.isin(self._owners[value], (self._rank, SHARED)))

    def _split(self, op: Op, kept: np.ndarray) -> Value:
        shape, attributes, (first, *others) = op.result.type.shape, dict(op.attributes), op.operands
        axis = split_axis(shape)
        if op.kind == MATMUL:
            operands = [self._whole(first), self._take(others[0], 0, kept), *map(self._whole, others[1:])]
        elif op.kind == "quantized_grouped_matmul":
            operands = [self._new[first], self._take(others[0], 0, _blocks(kept, op["rows"]))]
        elif op.kind == "convolve":
            operands = [self._new[first], self._take(others[0], 0, kept), self._take(others[1], 1, kept)]
        elif has_trait(op, Trait.MIXES_TOKENS):
            operands = [self._by_head(op, index, kept) for index in range(len(op.operands))]
        elif has_trait(op, Trait.ELEMENTWISE) or (op.kind == "concat" and axis < len(shape) - 1):
            operands = [self._take(value, axis, kept) for value in op.operands]
        else:
            operands = list(map(self._whole, op.operands))
        if op.kind == "reshape":
            attributes["shape"] = *shape[:axis], len(kept), *shape[axis + 1 :]
        elif op.kind == "kv_write":
            attributes["cut"] = Cut.of(axis, kept)
        return self.emit(op.kind, *operands, **attributes)

    def _slice(self, op: Op, value: Value) -> Value:
        attributes = dict(op.attributes)
        if op["axis"] == split_axis(value.type.shape):
            places = np.flatnonzero(np.isin(self._kept(value), sliced_range(attributes))).tolist()
            attributes |= {"start": places[0], "stop": places[-1] + 1}
        return self.emit("slice", self._new[value], **attributes)

    def _by_head(self, mixer: Op, index: int, heads: np.ndarray) -> Value:
        """Keys that are whole serve every head, as a list of positions does. Sinks and states go with their heads."""
        value, is_attention = mixer.operands[index], attention_in(mixer)
        is_selection = is_attention and value.type.axis and len(value.type.shape) == 1 and index
        if is_selection or index in (cached_operands(mixer) if is_attention else (0, 1)):
            return self._whole(value)
        return self._take(value, 0, heads)

    def _take(self, value: Value, axis: int, kept: np.ndarray) -> Value:
        """Some places along one axis. Weights are cut, so that the device holds no more of them."""
        op, shape = self._old.get(value), value.type.shape
        if value in self._owners or not shape or shape[axis] in (1, len(kept)):
            return self._whole(value)
        cut, smaller = Cut.of(axis, kept), (*shape[:axis], len(kept), *shape[axis + 1 :])
        if op and has_trait(op, Trait.DECLARATION):
            names = {"name": f"{op['name']}[{cut}]", "whole": op["name"]} if op.kind == "weight" else {}
            return self.emit(op.kind, **{**op.attributes, "shape": smaller, "cut": cut, **names})
        if op and not value.type.axis:
            if has_trait(op, Trait.ELEMENTWISE):
                return self.emit(op.kind, *(self._take(each, axis, kept) for each in op.operands))
            if op.kind == "slice" and op["axis"] == axis:
                return self._take(op.operands[0], axis, np.array(sliced_range(op.attributes))[kept])
            if op.kind == "reshape" and len(op.operands[0].type.shape) == 1:
                flat = np.arange(value.type.size).reshape(shape).take(kept, axis).ravel()
                return self.emit("reshape", self._take(op.operands[0], 0, flat), shape=smaller)
        whole = self._whole(value)
        runs = [self.emit("slice", whole, axis=axis, start=start, stop=stop) for start, stop in cut.ranges]
        return self.emit("concat", *runs) if runs[1:] else runs[0]

    def _own_rows(self, table: Value) -> np.ndarray:
        """Its run of a vocabulary, which is the same for a tied head. Empty if there is too little to share."""
        rows = table.type.shape[0]
        if (blocks := round_up(rows, ROW_MULTIPLE) // ROW_MULTIPLE) < len(self._shares):
            return np.empty(0, int)
        return np.flatnonzero(deal(blocks, self._shares).repeat(ROW_MULTIPLE)[:rows] == self._rank)

    def _experts(self, op: Op) -> Value:
        """Each device has whole experts. What it computes for the others ends as zero, in their last matrix."""
        (inputs, choices, stack), own = op.operands, deal(op["experts"], self._shares) == self._rank
        held = np.flatnonzero(own)
        matrices = self._take(stack, 0, _blocks(held, op["rows"]))
        name, span = self.producer[matrices]["name"], (int(held[0]), int(held[-1]) + 1)
        places = self.emit("places", name=name, dtype="i32", shape=own.shape, held=span)
        product = self.emit(
            op.kind, self._whole(inputs), self._whole(choices), matrices, places, **op.attributes
        )
        return product if op in self._inner_experts else self._as_partial(op, product)

    @cached_property
    def _inner_experts(self) -> set[Op]:
        routed = [op for op in self.function.ops if has_trait(op, Trait.ROUTED)]
        inner = set()
        for op in routed:
            later = forward_slice(self.function.ops, op.results)
            if any(each.operands[1] is op.operands[1] and each.operands[0] in later for each in routed):
                inner.add(op)
        return inner

    # Values that are the mean of the devices' own.

    def _as_partial(self, op: Op, part: Value) -> Value:
        self._partial.add(op.result)
        return self.emit("mul", part, self.emit("constant", value=float(len(self._shares))))

    def _stays_partial(self, op: Op) -> bool:
        """The exchange comes as late as it can, so that one serves all that a branch adds up."""
        for value in self._partial.intersection(op.operands):
            is_only_sliced = all(user.kind == "slice" for user in self._users[value])
            if value in self.function.results or not (is_only_sliced or self._users[value] == [op]):
                self._whole(value)
        partial = [index for index, value in enumerate(op.operands) if value in self._partial]
        if op.kind == MATMUL:
            return bool(partial) and op not in self._starts
        is_linear = op.kind in _LINEAR or (op.kind, partial) in (("mul", [0]), ("mul", [1]), ("div", [0]))
        return is_linear and any(op.operands[index].type.size >= op.result.type.size for index in partial)

    def _whole(self, value: Value) -> Value:
        if value in self._partial:
            self._partial.remove(value)
            own, size = [self._new[value]], value.type.size
            channel = Channel(f"mean{size}", self._rank, value.type.axis)
            self._add_all(channel.send(own, self._others))
            self._new[value] = self._add_all(
                channel.receive(own, dict.fromkeys(self._others, size), mean=True)
            )
        return self._new[value]

    def _gather(self, logits: Value) -> None:
        if (owners := self._owners.get(logits)) is None:
            return
        channel, own = Channel("logits", self._rank, logits.type.axis), [self._new[logits]]
        if self._rank:
            self._add_all(channel.send(own, [0]))
        else:
            sizes = {other: int((owners == other).sum()) for other in self._others}
            self._new[logits] = self._add_all(channel.receive(own, sizes))

    def _add_all(self, ops: Iterable[Op]) -> Value:
        return [self.add(op) for op in ops][-1]


def _blocks(numbers: np.ndarray, rows: int) -> np.ndarray:
    """The rows of some of a stack's matrices."""
    padded = round_up(rows, ROW_MULTIPLE)
    return (numbers[:, None] * padded + np.arange(padded)).ravel()
