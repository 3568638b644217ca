"""Lowers the ops that send and receive rows."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from infc.formats.messages import MessageLayout
from infc.ir.graph import Op, Value
from infc.ir.ops.exchange import layouts_of, message_layout, split_operands
from infc.templates.exchange import HeldExperts, MessagePart, Receive, Send
from infc.templates.kernels import Kernel


def lower_exchange(kernel: Kernel, op: Op, pointers: Mapping[Value, str]) -> Send | Receive:
    """`kernel` has the fields that all kernels have."""
    (values, routing, rest), signature = split_operands(op), (kernel.name, kernel.axis, kernel.pointers)
    held = HeldExperts(*(pointers[value] for value in routing)) if routing else None
    layout, names = message_layout(op), [pointers[value] for value in rest]
    own = [
        (pointers[each], MessageLayout(layout.groups, each.type.size // layout.groups), False)
        for each in values
    ]
    if op.kind == "send":
        return Send(*signature, layout, _parts(own, is_joined=True), names[0], held, tuple(names[1:]))
    sources = [(name, each, True) for name, each in zip(names[2:], layouts_of(op), strict=True)]
    sources[op["place"] : op["place"]] = own
    parts = _parts(sources, is_joined=not (op["mean"] or held))
    longest, width = max(layouts_of(op), key=lambda each: each.width), op.result.type.size // layout.groups
    return Receive(*signature, longest, parts, names[1], held, names[0], op["mean"], width)


def _parts(sources: Sequence[tuple[str, MessageLayout, bool]], is_joined: bool) -> tuple[MessagePart, ...]:
    starts = accumulate((layout.width * is_joined for _, layout, _ in sources), initial=0)
    return tuple(
        MessagePart(pointer, start, layout, is_mailbox)
        for (pointer, layout, is_mailbox), start in zip(sources, starts, strict=False)
    )
