"""The pass that lets a card and the CPU share each layer's experts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from infc.ir.graph import TOKENS, Function, Module, Op, Value, make_group, producers, users, walk
from infc.ir.ops.base import Trait, has_trait, make_op
from infc.ir.ops.matmul import matrix_of
from infc.passes.messages import Channel
from infc.passes.options import PassOptions
from infc.passes.plan_buffers import plan_buffers
from infc.passes.rewrite import backward_slice, forward_slice

CARD, HOST = 0, 1


def offload_experts(module: Module, options: PassOptions) -> tuple[Module, Module]:
    """Makes the card's module and the CPU's, of a finished one. Each computes the experts that its tables list.

        on the card                           on the CPU
        %2 = send(%0, %choices)               %0, %choices = receive()
        %3 = linear { ... %slots ... }        %3 = linear { ... %stack ... }
        %4 = receive(%3) <routed=true>        %4 = send(%3) <routed=true>

    The card's receive writes in place, so a step that has all its experts on the card just leaves both out.
    The CPU also makes every lookup in a table of which a token reads a few rows.
    """
    buffers: dict[Value, str] = {}
    functions = map(_with_own_choices, module.functions)
    pairs = [_Offloader(function, index, buffers).run() for index, function in enumerate(functions)]
    card, host = map(Module, zip(*pairs, strict=True))
    return plan_buffers(card, options, buffers), plan_buffers(host, options)


def _choices_of(kernel: Op) -> set[Value]:
    return {op.operands[1] for op in kernel.body if has_trait(op, Trait.ROUTED)}


def _between(ops: Sequence[Op], kernels: Sequence[Op]) -> list[Op]:
    """Those kernels, and all that lie on a path from one to another."""
    later = forward_slice(ops, producers(kernels))
    return [op for op in backward_slice(ops, producers(kernels)) if op.results[0] in later]


def _with_own_choices(function: Function) -> Function:
    """Gives each layer of experts a copy of choices that an earlier one follows too, as where token ids decide them."""
    ops: list[Op] = []
    current: dict[Value, tuple[Value, list[Op]]] = {}
    for op in function.ops:
        for choices in _choices_of(op):
            own, kernels = current.get(choices, (choices, []))
            # Within one layer, every value has a row for each choice.
            inside = producers(_between([*ops, op], [*kernels, op]))
            if (choices in function.parameters and not kernels) or any(
                value.type.shape[:-1] != choices.type.shape for value in inside if kernels
            ):
                copy = make_op("reshape", choices, shape=choices.type.shape)
                ops.append(make_group("rows", [copy], [copy.result]))
                own, kernels = copy.result, []
            if own is not choices:
                body = (
                    replace(
                        each, operands=tuple(own if value is choices else value for value in each.operands)
                    )
                    for each in op.body
                )
                op = make_group(op.kind, body, op.results)
            current[choices] = own, [*kernels, op]
        ops.append(op)
    return replace(function, ops=tuple(ops))


def _runs(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """The kernels from the first to the last that follow one routing, and each lookup."""
    routed: dict[Value, list[Op]] = {}
    for op in ops:
        for choices in _choices_of(op):
            routed.setdefault(choices, []).append(op)
        if has_trait(op, Trait.READS_FEW_ROWS):
            yield [op]
    yield from (_between(ops, kernels) for kernels in routed.values())


class _Offloader:
    def __init__(self, function: Function, index: int, buffers: dict[Value, str]) -> None:
        """It adds to `buffers` the card's values that need one of their own."""
        self._function, self._index, self._buffers = function, index, buffers
        self._card, self._host = list(function.ops), list[Op]()

    def run(self) -> tuple[Function, Function]:
        function = self._function
        for number, run in enumerate(
            sorted(_runs(function.ops), key=lambda run: function.ops.index(run[-1]))
        ):
            self._offload(run, f"{self._index}.{number}")
        read = {*users(self._card), *function.results}
        kept = (op for op in self._card if not has_trait(op, Trait.DECLARATION) or op.result in read)
        return replace(function, ops=tuple(kept)), Function(function.name, (), tuple(self._host), ())

    def _offload(self, run: list[Op], name: str) -> None:
        inside, matmuls = producers(run), [op for op in walk(run) if has_trait(op, Trait.ROUTED)]
        inputs = [value for value in users(run) if value.type.axis and value not in inside]
        outside = users(op for op in self._function.ops if op not in run)
        [output] = (value for value in inside if value in outside or value in self._function.results)
        # The CPU declares, or computes, the tables that the run reads.
        tables = backward_slice(self._function.ops, [value for value in users(run) if not value.type.axis])
        shapes = "x".join(map(str, (sum(value.type.size for value in inputs), *output.type.shape)))
        card, host = (Channel(shapes, rank, TOKENS, bool(matmuls)) for rank in (CARD, HOST))
        self._host += [*(op for op in tables if op not in self._host), *_receive_all(host, inputs)]
        sizes, at = {HOST: output.type.size}, self._card.index(run[-1]) + 1
        if matmuls:
            choices, own = matmuls[0].operands[1], Value(output.type)
            stacks, choices_buffer = list(dict.fromkeys(map(matrix_of, matmuls))), f"T.choices.{name}"
            places = {stack: self._places(stack, matmuls[0]["experts"], choices_buffer) for stack in stacks}
            routing = choices, places[stacks[0]].result
            self._host += [*places.values(), *(_placed(op, places) for op in run)]
            self._host += host.send([output], [CARD], routing)
            on_card = [*places.values(), *(_placed(op, places, {output: own}) for op in run)]
            *memory, receive = card.receive([own], sizes, routing)
            self._buffers |= {choices: choices_buffer, own: "T.experts", output: "T.experts"}
            self._card = [_as_slots(op) if op.results[0] in places else op for op in self._card]
        else:
            self._host += [*run, *host.send([output], [CARD])]
            on_card, (*memory, receive) = [], card.receive([], sizes)
        before, after = [op for op in self._card[:at] if op not in run], self._card[at:]
        # The card goes on with all that it can do without the answer, such as a shared expert.
        due = next((index for index, op in enumerate(after) if output in op.operands), len(after))
        answer = [*memory, replace(receive, results=(output,))]
        self._card = [*before, *card.send(inputs, [HOST]), *on_card, *after[:due], *answer, *after[due:]]

    def _places(self, stack: Value, experts: int, choices: str) -> Op:
        name = producers(self._function.ops)[stack]["name"]
        return make_op("places", name=name, dtype="i32", shape=(experts,), held=(0, experts), choices=choices)


def _as_slots(weight: Op) -> Op:
    return replace(weight, kind="slots", attributes={key: weight[key] for key in ("name", "dtype", "shape")})


def _placed(kernel: Op, places: dict[Value, Op], renamed: dict[Value, Value] | None = None) -> Op:
    """The kernel with a table for each of its stacks, and with other values for some of its results."""
    renamed = renamed or {}

    def changed(op: Op) -> Op:
        table = [places[matrix_of(op)].result] if has_trait(op, Trait.ROUTED) else []
        return replace(op, operands=(*op.operands, *table), results=(renamed.get(op.result, op.result),))

    results = (renamed.get(value, value) for value in kernel.results)
    return make_group(kernel.kind, map(changed, kernel.body), results)


def _receive_all(channel: Channel, values: Sequence[Value]) -> list[Op]:
    """The ops that receive the card's message, and give its parts as these values."""
    sizes = [value.type.size for value in values]
    *memory, message = channel.receive([], {CARD: sum(sizes)}, dtype=values[0].type.dtype)
    if len(values) == 1:
        return [*memory, replace(message, results=tuple(values))]
    body = []
    for value, end in zip(values, accumulate(sizes), strict=True):
        part = make_op("slice", message.result, axis=0, start=end - value.type.size, stop=end)
        body += [part, replace(make_op("reshape", part.result, shape=value.type.shape), results=(value,))]
    return [*memory, message, make_group("rows", body, values)]
