"""The pass that adds LoRA adapters."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from infc.formats.weights import FORMATS, ROW_MULTIPLE, QuantizedFormat, round_up
from infc.ir.graph import Function, Module, Op, Value, producers
from infc.passes.options import AdapterTarget, LowRankUpdate, PassOptions
from infc.passes.rewrite import Rewriter, backward_slice, rewrite

_Read = tuple[AdapterTarget, Op]
"""What an op reads of the checkpoint, and the weight op for that."""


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
    reads = {
        op.result: (op.operands[0], *read)
        for function in module.functions
        for op, read in adapter_targets(function).items()
    }
    stacks: dict[Rewriter, dict[Value, _AdapterStack]] = defaultdict(dict)

    def pattern(rewriter: Rewriter, op: Op) -> Value | None:
        if op.result not in reads:
            return None
        (source, target, weight), own = reads[op.result], stacks[rewriter]
        if not any(target in adapter for adapter in options.adapters):
            return None
        if source not in own:
            sharers = [read[1:] for read in reads.values() if read[0] is source]
            name = f"adapters.{rewriter.function.name}.{len(own)}"
            own[source] = _AdapterStack(name, op, sharers, rewriter, options)
        update = own[source].update(target, weight, rows=op.result.type.size)
        return rewriter.emit("add", rewriter.add(op), update)

    module = rewrite(module, pattern)
    *earlier, last, head = module.functions
    return replace(module, functions=(*earlier, *_pass_gains_to_head(last, head)))


def _pass_gains_to_head(last: Function, head: Function) -> tuple[Function, Function]:
    """The head's rows are not the step's tokens, so the last layer looks up its gains for it."""
    if not (gains := [op.result for op in head.ops if op.attributes.get("by") == "adapters"]):
        return last, head
    # A result's place is its buffer, so what the embedding makes for all layers has to keep its own.
    lookups, carried = backward_slice(head.ops, gains), last.parameters[1:]
    parameters = (*head.parameters, *(Value(value.type) for value in carried), *gains)
    return (
        replace(last, ops=(*lookups, *last.ops), results=(*last.results, *carried, *gains)),
        replace(head, parameters=parameters, ops=tuple(op for op in head.ops if op not in lookups)),
    )


def adapter_targets(function: Function) -> dict[Op, _Read]:
    """The matmuls and token lookups that an adapter may update."""
    producer, found = producers(function.ops), {}
    for op in function.ops:
        if op.kind == "matmul" or op.attributes.get("by") == "tokens":
            weight = producer[op.operands[-1]]
            weight = producer[weight.operands[0]] if weight.kind == "dequantize" else weight
            if "tensor" in weight.attributes:
                found[op] = AdapterTarget(weight["tensor"], op.kind != "matmul"), weight
    return found


class _AdapterStack:
    """Every adapter's ranks for the matrices that share an input."""

    def __init__(
        self, name: str, op: Op, sharers: list[_Read], rewriter: Rewriter, options: PassOptions
    ) -> None:
        """It emits the input of the matmul `op`, or a lookup's token, in its adapter's ranks."""
        self._name, self._rewriter, self._matmuls = name, rewriter, 0
        self._members: list[tuple[int, AdapterTarget, LowRankUpdate, slice]] = []
        end = 0
        for number, adapter in enumerate(options.adapters, 1):
            for target in filter(adapter.__contains__, dict(sharers)):
                first, end = end, end + len(adapter[target].gains)
                self._members.append((number, target, adapter[target], slice(first, end)))
        # Kernels pad to this anyway, and layers whose ranks differ a little then share them.
        width = round_up(end, ROW_MULTIPLE)
        a = np.zeros((width, self._members[0][2].a.shape[1]), np.float16)
        gains = np.zeros((1 + len(options.adapters), width), np.float32)
        for number, _, update, place in self._members:
            a[place], gains[number, place] = update.a, update.gains
        if op.kind == "matmul":
            formats = (FORMATS[weight.result.type.weight_format] for _, weight in sharers)
            apart = options.low_precision and any(isinstance(each, QuantizedFormat) for each in formats)
            ranks = rewriter.emit("matmul", op.operands[0], self._matrix("a", a, apart=apart))
        else:
            ranks = rewriter.emit("gather", self._matrix("a", a.T), by="tokens")
        own_gains = rewriter.emit("gather", rewriter.new_weight(f"{name}.gains", gains), by="adapters")
        self._ranks = rewriter.emit("mul", ranks, own_gains)

    def update(self, target: AdapterTarget, weight: Op, rows: int) -> Value:
        """What to add to a matmul's result, for the rows of its tensor that the weight op has."""
        b, first = np.zeros((rows, self._ranks.type.size), np.float16), weight["first_row"]
        for _, updated, update, place in self._members:
            if updated == target:
                b[:, place] = update.b[first : first + rows]
        self._matmuls += 1
        return self._rewriter.emit("matmul", self._ranks, self._matrix(f"b{self._matmuls}", b))

    def _matrix(self, part: str, values: np.ndarray, **attributes: object) -> Value:
        packed = self._rewriter.new_weight(f"{self._name}.{part}", values, "packed.f16", **attributes)
        return self._rewriter.emit("dequantize", packed)
