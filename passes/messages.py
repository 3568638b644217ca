"""Builds the ops with which one device of a stage sends rows to the others, and receives theirs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from infc.formats.messages import MessageLayout
from infc.ir.graph import Op, Value
from infc.ir.ops.base import make_op
from infc.ir.ops.exchange import CONTROL


@dataclass(frozen=True)
class Channel:
    """One device's end of some exchanges. All that have one name and one shape share their mailboxes."""

    name: str
    rank: int
    axis: str | None
    for_experts: bool = False

    def send(
        self, values: Sequence[Value], targets: Sequence[int], routing: Sequence[Value] = ()
    ) -> list[Op]:
        """The declarations that a send needs, and then the send. `routing` is some choices and their places."""
        groups = routing[0].type.size if routing else 1
        layout = MessageLayout(groups, sum(value.type.size for value in values) // groups)
        memory = [self._counts("sent", layout), *(self._mailbox(self.rank, each, layout) for each in targets)]
        operands = *values, *routing, *(op.result for op in memory)
        return [*memory, make_op("send", *operands, values=len(values), routed=bool(routing))]

    def receive(
        self,
        own: Sequence[Value],
        sizes: Mapping[int, int],
        routing: Sequence[Value] = (),
        mean: bool = False,
        dtype: str = "f32",
    ) -> list[Op]:
        """The same for a receive. `sizes` are the words in a row from each of the other ranks."""
        groups = routing[0].type.size if routing else 1
        layouts = {source: MessageLayout(groups, size // groups) for source, size in sorted(sizes.items())}
        memory = [
            make_op("control", dtype=CONTROL.dtype, shape=CONTROL.shape),
            self._counts("received", max(layouts.values(), key=lambda layout: layout.cells)),
            *(self._mailbox(source, self.rank, layout) for source, layout in layouts.items()),
        ]
        # Two numbers have the same sum in either order, so a pair of like cards shares one kernel.
        place = 0 if routing or (mean and len(sizes) == 1) else sum(source < self.rank for source in sizes)
        widths = tuple(layout.width for layout in layouts.values())
        settings = {"routed": bool(routing), "widths": widths, "place": place, "mean": mean, "dtype": dtype}
        operands = *own, *routing, *(op.result for op in memory)
        return [*memory, make_op("receive", *operands, values=len(own), **settings)]

    def _counts(self, what: str, layout: MessageLayout) -> Op:
        return self._memory(f"{what}{self.rank}", (layout.cells,), self.rank, self.rank)

    def _mailbox(self, source: int, target: int, layout: MessageLayout) -> Op:
        return self._memory(f"{source}to{target}", (layout.cells, layout.cell_words), source, target)

    def _memory(self, what: str, shape: tuple[int, ...], source: int, target: int) -> Op:
        ends = {"source": source, "target": target, "for_experts": self.for_experts}
        name = f"{self.axis}.{self.name}.{what}"
        return make_op("mailbox", name=name, dtype="i32", shape=shape, axis=self.axis, **ends)
