"""The ops with which the devices of one stage send each other rows, and the memory that the runtime gives them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from infc.formats.messages import MessageLayout
from infc.ir.graph import Attributes, Op, Shape, Type, Value
from infc.ir.ops.base import EvalContext, OpDef, Trait, register, require

CONTROL = Type("i32", (4,))
_EXCHANGE = Trait.DECODES | Trait.EXCHANGES


@register("mailbox", Trait.DECLARATION, arity=[0])
@register("control", Trait.DECLARATION, arity=[0])
@register("places", Trait.DECLARATION, arity=[0])
@register("slots", Trait.DECLARATION, arity=[0])
class RuntimeMemoryOp(OpDef):
    """Memory that the runtime fills: a mailbox or its counts, the control block, or an expert cache and its table."""

    def infer_type(self, attributes: Attributes) -> Type:
        return Type(attributes["dtype"], tuple(attributes["shape"]), attributes.get("axis"))


def split_operands(op: Op) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
    """An exchange takes its own values, then the choices and places if it is `routed`, and then the rest."""
    first, end = op["values"], op["values"] + 2 * op["routed"]
    return op.operands[:first], op.operands[first:end], op.operands[end:]


def message_layout(op: Op) -> MessageLayout:
    """The layout of what a `send` writes, or of a `receive`'s first message."""
    return layouts_of(op)[0]


def layouts_of(op: Op) -> list[MessageLayout]:
    values, routing, _ = split_operands(op)
    groups = routing[0].type.size if routing else 1
    if op.kind == "send":
        return [MessageLayout(groups, sum(value.type.size for value in values) // groups)]
    return [MessageLayout(groups, width) for width in op["widths"]]


def _is_held(choices: np.ndarray, places: np.ndarray) -> np.ndarray:
    return places[choices.astype(int)] >= 0


class ExchangeOp(OpDef):
    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        """Every message has arrived, however often the kernel runs."""
        (values, routing, _), value = split_operands(op), op.operands[index]
        if value in values:
            return generator.integers(0, 1 << 20, shape) if value.type.dtype == "i32" else None
        if value in routing:
            low, high = (-1, 1) if value is routing[1] else (0, routing[1].type.size)
            return generator.integers(low, high, shape)
        if value.type == CONTROL:
            return np.array([0, 0, 1, 0])
        if len(value.type.shape) == 1:
            return generator.integers(0, 4, shape)
        mailbox = generator.standard_normal(shape, np.float32).view(np.int32)
        mailbox[..., 0] = 1 << 30
        return mailbox


@register("send", _EXCHANGE, arity=range(3, 64))
class SendOp(ExchangeOp):
    """Writes its values, joined, to each mailbox. The counts come before the mailboxes, and it gives the first one.

    If it is `routed`, a row has a group for each choice, and only those of the experts that it holds are written.
    """

    def infer_type(self, attributes: Attributes, *operands: Type) -> Type:
        counts, *mailboxes = operands[attributes["values"] + 2 * attributes["routed"] :]
        require(all(each.shape[:1] == counts.shape for each in mailboxes), "each cell has a count")
        return Type("i32", (), counts.axis)

    def updated(self, op: Op) -> Sequence[Value]:
        return split_operands(op)[2]

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        layout, first = message_layout(op), op["values"]
        counts, *mailboxes = operands[first + 2 * op["routed"] :]
        counts += 1
        words = np.concatenate([each.reshape(len(counts), -1).view(np.int32) for each in operands[:first]], 1)
        message, places = words.reshape(len(counts), layout.groups, -1), layout.places(counts)
        is_sent = _is_held(*operands[first : first + 2])[..., None] if op["routed"] else True
        for mailbox in mailboxes:
            mailbox[places] = np.where(is_sent, message, mailbox[places])
            mailbox[..., 0] = counts
        return counts[:, 0].copy()


@register("receive", _EXCHANGE, arity=range(3, 64))
class ReceiveOp(ExchangeOp):
    """Waits for a message of each of `widths`. Its last operands are the control block, the counts and the mailboxes.

    Its own value, if it has one, goes before message number `place`. It gives their `mean`, summed in that order, or
    else joins them. If it is `routed`, the message replaces its own value's groups for the experts that it lacks.
    """

    def infer_type(self, attributes: Attributes, *operands: Type) -> Type:
        own = operands[: attributes["values"]]
        control, counts, *mailboxes = operands[len(own) + 2 * attributes["routed"] :]
        require(control == CONTROL and len(mailboxes) == len(attributes["widths"]), "each has a mailbox")
        require(counts.size == max(each.shape[0] for each in mailboxes), "each cell has a count")
        if attributes["mean"] or attributes["routed"]:
            return own[0]
        size = sum(attributes["widths"]) + sum(each.size for each in own)
        return replace(counts, dtype=attributes["dtype"], shape=(size,))

    def updated(self, op: Op) -> Sequence[Value]:
        return split_operands(op)[2][1:2]

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        first, type = op["values"], op.result.type
        _, counts, *mailboxes = operands[first + 2 * op["routed"] :]
        counts += 1
        parts = []
        for layout, mailbox in zip(layouts_of(op), mailboxes, strict=True):
            require((mailbox[..., 0] >= counts[:, : layout.cells]).all(), "the message has arrived")
            parts.append(mailbox[layout.places(counts)].view(f"{type.dtype[0]}4"))
        if op["routed"]:
            is_held = _is_held(*operands[1:3])[..., None]
            return np.where(is_held, operands[0].reshape(parts[0].shape), parts[0]).reshape(-1, *type.shape)
        parts[op["place"] : op["place"]] = operands[:first]
        rows = [part.reshape(len(counts), math.prod(part.shape[1:])) for part in parts]
        joined = sum(rows[1:], rows[0]) / np.float32(len(rows)) if op["mean"] else np.concatenate(rows, 1)
        return joined.reshape(-1, *type.shape)
