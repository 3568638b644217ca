"""The pass that adds LoRA adapters."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from infc.formats.weights import FORMATS, ROW_MULTIPLE, QuantizedFormat, round_up
from infc.ir.graph import Function, Module, Op, Value, producers
from infc.passes.options import AdapterTarget, AdapterUpdates, LowRankUpdate, PassOptions
from infc.passes.rewrite import Rewriter, backward_slice, rewrite_function


def attach_adapters(module: Module, options: PassOptions) -> Module:
    """Add to each matmul and token lookup the low-rank update of each token's own adapter.

        %1 = matmul(%0, %q)                   %1 = matmul(%0, %a)
        %2 = matmul(%0, %v)              =>   %2 = gather(%gains) <by="adapters">
                                              %3 = mul(%1, %2)
                                              %4 = matmul(%3, %b.q)
                                              %5 = matmul(%0, %q)
                                              %6 = add(%5, %4)
                                              ... and the same for %v

    The matmuls of one input share %a, which stacks the ranks of every adapter. A token's gains are zero but for
    its own adapter's ranks, so the base's sums gain an exact zero.

    It follows the passes that read the graph's structure, so formats and cuts are those of the base alone.
    """
    if not options.adapters:
        return module
    constants = dict(module.constants)
    *earlier, last, head = (_adapted(each, options, constants) for each in module.functions)
    return Module((*earlier, *_pass_gains_to_head(last, head)), constants)


def _pass_gains_to_head(last: Function, head: Function) -> tuple[Function, Function]:
    """The head's rows are not the step's tokens, so the last layer looks up its gains for it."""
    if not (gains := [op.result for op in head.ops if op.attributes.get("by") == "adapters"]):
        return last, head
    # A result's place is its buffer, so what the embedding producer for all layers has to keep its own.
    lookups, carried = backward_slice(head.ops, gains), last.parameters[1:]
    parameters = (*head.parameters, *(Value(value.type) for value in carried), *gains)
    return (
        replace(last, ops=(*lookups, *last.ops), results=(*last.results, *carried, *gains)),
        replace(head, parameters=parameters, ops=tuple(op for op in head.ops if op not in lookups)),
    )


def adapter_targets(function: Function) -> dict[Op, tuple[AdapterTarget, Op]]:
    """The matmuls and token lookups, each with what it reads of the checkpoint and the weight op for that."""
    producer, found = producers(function.ops), {}
    for op in function.ops:
        if op.kind == "matmul" or op.attributes.get("by") == "tokens":
            weight = producer[op.operands[-1]]
            weight = producer[weight.operands[0]] if weight.kind == "dequantize" else weight
            if "tensor" in weight.attributes:
                found[op] = AdapterTarget(weight["tensor"], op.kind != "matmul"), weight
    return found


def _adapted(function: Function, options: PassOptions, constants: dict[str, np.ndarray]) -> Function:
    reads = {op.result: (op.operands[0], *read) for op, read in adapter_targets(function).items()}
    stacks: dict[Value, tuple[_AdapterStack, Value]] = {}

    def pattern(rewriter: Rewriter, op: Op) -> Value | None:
        if op.result not in reads:
            return None
        source, target, weight = reads[op.result]
        if not any(target in adapter for adapter in options.adapters):
            return None
        if source not in stacks:
            targets, weights = zip(*(read[1:] for read in reads.values() if read[0] is source), strict=True)
            name = f"adapters.{function.name}.{len(stacks)}"
            stack = _AdapterStack(name, options.adapters, targets, rewriter, constants)
            quantized = any(
                isinstance(FORMATS[each.result.type.weight_format], QuantizedFormat) for each in weights
            )
            stacks[source] = stack, stack.ranks_of(op, apart=options.low_precision and quantized)
        stack, ranks = stacks[source]
        update = stack.update(ranks, target, weight, rows=op.result.type.size)
        return rewriter.emit("add", rewriter.add(op), update)

    return rewrite_function(function, pattern)


class _AdapterStack:
    """Every adapter's ranks for the matrices that share an input."""

    def __init__(
        self,
        name: str,
        adapters: Sequence[AdapterUpdates],
        shared: Sequence[AdapterTarget],
        rewriter: Rewriter,
        constants: dict[str, np.ndarray],
    ) -> None:
        self._name, self._rewriter, self._constants = name, rewriter, constants
        self._adapters, self._matmuls = len(adapters), 0
        self._members: list[tuple[int, AdapterTarget, LowRankUpdate, slice]] = []
        end = 0
        for number, adapter in enumerate(adapters, 1):
            for target in filter(adapter.__contains__, dict.fromkeys(shared)):
                first, end = end, end + len(adapter[target].gains)
                self._members.append((number, target, adapter[target], slice(first, end)))
        # Kernels pad to this anyway, and layers whose ranks differ a little then share them.
        self._width = round_up(end, ROW_MULTIPLE)

    def ranks_of(self, op: Op, apart: bool) -> Value:
        """The input of a matmul, or a lookup's token, in its adapter's ranks."""
        a = np.zeros((self._width, self._members[0][2].a.shape[1]), np.float16)
        gains = np.zeros((1 + self._adapters, self._width), np.float32)
        for number, _, update, place in self._members:
            a[place], gains[number, place] = update.a, update.gains
        emit = self._rewriter.emit
        if op.kind == "matmul":
            ranks = emit("matmul", op.operands[0], self._matrix("a", a, apart=apart))
        else:
            ranks = emit("gather", self._matrix("a", a.T), by="tokens")
        return emit("mul", ranks, emit("gather", self._weight("gains", gains, "f32"), by="adapters"))

    def update(self, ranks: Value, target: AdapterTarget, weight: Op, rows: int) -> Value:
        """What to add to a matmul's result, for the rows of its tensor that the weight op has."""
        b, first = np.zeros((rows, self._width), np.float16), weight["first_row"]
        for _, updated, update, place in self._members:
            if updated == target:
                b[:, place] = update.b[first : first + rows]
        self._matmuls += 1
        return self._rewriter.emit("matmul", ranks, self._matrix(f"b{self._matmuls}", b))

    def _matrix(self, part: str, values: np.ndarray, **attributes: object) -> Value:
        return self._rewriter.emit("dequantize", self._weight(part, values, "packed.f16", **attributes))

    def _weight(self, part: str, values: np.ndarray, dtype: str, **attributes: object) -> Value:
        self._constants[name := f"{self._name}.{part}"] = values
        return self._rewriter.emit("weight", name=name, dtype=dtype, shape=values.shape, **attributes)
