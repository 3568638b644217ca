"""Prints row expressions as Triton statements over whole tiles."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from infc.templates.expressions import (
    Address,
    Apply,
    Constant,
    Expression,
    Load,
    Product,
    Row,
    Sum,
    address,
    varies,
)
from infc.templates.kernels import RowOutput
from infc.templates.render import field_address, power_of_two

_MAX_PROGRAM_VALUES = 2048
"""A lone token waits for its slowest program, so longer rows are shared out."""
_MAX_PRELOADED = 128
"""The numbers that a thread may load ahead. With more, each load stays beside its use."""


@dataclass(frozen=True)
class PrintedTile:
    """The names of one span's values, of its column numbers and of the mask of its real columns."""

    start: int
    value: str
    columns: str
    mask: str


@dataclass(frozen=True)
class RowPartition:
    """The part of a row that one of several programs computes: some of its groups, or of its only group's columns."""

    groups: int
    columns: int
    parts: int = 1


def partition_of(output: RowOutput) -> RowPartition:
    row = output.row
    groups, columns = power_of_two(row.groups), power_of_two(row.width)
    if groups * columns > _MAX_PROGRAM_VALUES and row.groups > 1:
        groups = max(1, _MAX_PROGRAM_VALUES // columns)
        return RowPartition(groups, columns, -(-row.groups // groups))
    # A norm would have every program read the whole row.
    is_plain = len(row.spans) == 1 and not (output.cache or output.top) and row.summed_width <= 64
    if columns > _MAX_PROGRAM_VALUES and is_plain:
        return RowPartition(1, _MAX_PROGRAM_VALUES // 2, -(-row.width // (_MAX_PROGRAM_VALUES // 2)))
    return RowPartition(groups, columns)


class TritonPrinter:
    """Gives each distinct expression one statement. Templates read its `statements` and their `tiles`."""

    def __init__(self, row_mask: str | None, prefix: str = "v") -> None:
        self.row_mask, self.prefix = row_mask, prefix
        self.lines: list[str] = []
        self.tiles: list[PrintedTile] = []
        self.known: dict[object, str] = {}

    @property
    def statements(self) -> str:
        return "\n".join(self.lines)

    def assign(self, text: str) -> str:
        name = f"{self.prefix}{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def columns(self, width: int, limit: float = math.inf) -> str:
        if width not in self.known:
            name = self.known[width] = f"columns{width}"
            skipped = f"tl.program_id(2) * {limit} + " * (limit < width)
            self.lines += [
                f"{name} = {skipped}tl.arange(0, {min(limit, power_of_two(width))})[None, :]",
                f"{name}_mask = {name} < {width}",
            ]
        return self.known[width]

    def name(self, expression: Expression, columns: str) -> str:
        key = expression, varies(expression) and columns
        if key in self.known:
            return self.known[key]
        match expression:
            case Constant(value):
                return repr(value) if math.isfinite(value) else f'float("{value}")'
            case Product(index):
                return f"product{index}"
            case Load():
                text = self.load(expression, columns)
            case Address(load):
                text = f"tl.zeros((1, 1), tl.float32) + ({self.place(load, columns)})"
            case Apply(_, operands):
                names = [self.name(operand, columns) for operand in operands]
                if all(isinstance(operand, Constant) for operand in operands):
                    names[0] = f"tl.full((1, 1), {names[0]}, tl.float32)"
                text = expression.format("triton", names)
            case Sum(spans, largest):
                inner = [(self.columns(span.width), span.value) for span in spans]
                padding = 'float("-inf")' if largest else "0.0"
                terms = [f"tl.where({own}_mask, {self.name(value, own)}, {padding})" for own, value in inner]
                reduction, joined = ("max", "tl.maximum({}, {})") if largest else ("sum", "{} + {}")
                text = reduce(joined.format, (f"tl.{reduction}({term}, 1)[:, None]" for term in terms))
        self.known[key] = self.assign(text)
        return self.known[key]

    def load(self, load: Load, columns: str) -> str:
        used = (
            (self.row_mask, load.row_stride),
            ("group_mask", load.group_stride),
            (f"{columns}_mask", load.column_stride),
        )
        mask = " & ".join(name for name, stride in used if name and stride)
        return f"tl.load({load.pointer} + {self.place(load, columns)}{f', {mask}, 0.0' if mask else ''})"

    def place(self, load: Load, columns: str, row: str | None = None) -> str:
        """A load's offset from its pointer. `row` names its row, if that is already read from the step table."""
        if load.through and not row:
            guard = f", {self.row_mask}, 0" if self.row_mask else ""
            row = f"tl.load({field_address(load.through.upper(), 'row')}{guard}).to(tl.int64)"
        pick = f"{self.name(load.pick, columns)}.to(tl.int32)" if load.pick else ""
        return address(load, row or "row", "group", columns, pick)


def print_row(row: Row, partition: RowPartition | None = None) -> TritonPrinter:
    """A row, or a program's part of it, as one [groups, width] tile for each span. `row` and `step` are in scope."""
    printer = TritonPrinter(row_mask=None)
    partition = partition or RowPartition(power_of_two(row.groups), power_of_two(row.width))
    skipped = f"tl.program_id(2) * {partition.groups} + " * (partition.groups < row.groups)
    printer.lines.append(f"group = {skipped}tl.arange(0, {partition.groups})[:, None]")
    printer.lines.append(f"group_mask = group < {row.groups}")
    for span in row.spans:
        columns = printer.columns(span.width, partition.columns)
        value = printer.name(span.value, columns)
        shape = f"({partition.groups}, {min(partition.columns, power_of_two(span.width))})"
        mask = f"group_mask & {columns}_mask"
        tile = printer.assign(f"tl.where({mask}, {value}, tl.zeros({shape}, tl.float32))")
        printer.tiles.append(PrintedTile(span.start, tile, columns, mask))
    return printer


def print_columns(*rows: Row, row_mask: str | None = None) -> TritonPrinter:
    """Any columns of rows with one group, a tile for each. `row`, `step`, `columns` and its mask are in scope."""
    printer = TritonPrinter(row_mask)
    printer.lines.append("group, group_mask = tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1)")
    for row in rows:
        tile = f"tl.zeros((columns + {row_mask or 0}).shape, tl.float32)"
        for span in row.spans:
            own = f"from{span.start}_to{span.start + span.width}" if span.width < row.width else "columns"
            if own != "columns":
                printer.lines += [
                    f"{own} = columns - {span.start}",
                    f"{own}_mask = columns_mask & ({own} >= 0) & ({own} < {span.width})",
                ]
            tile = printer.assign(f"tl.where({own}_mask, {printer.name(span.value, own)}, {tile})")
        printer.tiles.append(PrintedTile(0, tile, "columns", "columns_mask"))
    return printer


def print_value(value: Expression, sums: Iterable[Sum] = (), in_branch: bool = False) -> tuple[str, str]:
    """The statements of a matmul's epilogue, or of its fused prologue's factor, and the name of their result.

    `row`, `columns`, their masks, the products and the total of each sum are in scope.
    Triton refuses a branch that gives a name from before it another shape, so a branch has names of its own.
    """
    printer = TritonPrinter(row_mask="row_mask", prefix="e" if in_branch else "v")
    printer.known = {(each, False): f"total{index}" for index, each in enumerate(sums)}
    name = printer.name(value, "columns")
    return printer.statements, name


class HeadPrinter(TritonPrinter):
    """Prints each row as one whole tile, whose `height` goes over tokens or over groups.

    Its statements are in three runs, so that all loads are in flight before the first is needed: `tables`, which
    read only weights, `loads` and `arithmetic`. `row`, `position` and `group` are in scope, and are all in range.
    `group_mask` is for the stores.
    """

    def __init__(self, rows: Sequence[Row], height: int, min_columns: int, warps: int) -> None:
        super().__init__(row_mask=None)
        self.height = height
        self.indices: list[str] = []
        self.tables: list[str] = []
        self.loads: list[str] = []
        tiles = {row: self.tile(row, min_columns) for row in dict.fromkeys(rows)}
        self.tiles = [tiles[row] for row in rows]
        if (len(self.tables) + len(self.loads)) * height * min_columns > 32 * warps * _MAX_PRELOADED:
            self.tables, self.loads = [], []
        self.arithmetic = [line for line in self.lines if line not in self.tables + self.loads]
        self.tables = self.indices + self.tables

    def tile(self, row: Row, min_columns: int) -> PrintedTile:
        size = max(min_columns, power_of_two(row.width))
        value = f"tl.zeros(({self.height}, {size}), tl.float32)"
        for span in row.spans:
            columns = self.placed(span.start, span.width, size)
            value = self.assign(f"tl.where({columns}_mask, {self.name(span.value, columns)}, {value})")
        columns = self.placed(0, row.width, size)
        return PrintedTile(0, value, columns, f"group_mask & {columns}_mask")

    def placed(self, start: int, width: int, size: int) -> str:
        """A span's column numbers, at its place in a tile. Loads of one shape get one layout, and need no exchange."""
        if (key := (start, width, size)) not in self.known:
            name = self.known[key] = f"columns{start}_{start + width}_of_{size}"
            self.indices += [
                f"{name} = (tl.arange(0, {size})[None, :] - {start}).broadcast_to({self.height}, {size})",
                f"{name}_mask = ({name} >= 0) & ({name} < {width})",
            ]
        return self.known[key]

    def columns(self, width: int, limit: float = math.inf) -> str:
        return self.placed(0, width, power_of_two(width))

    def name(self, expression: Expression, columns: str) -> str:
        before, name = len(self.lines), super().name(expression, columns)
        if isinstance(expression, Load) and len(self.lines) > before:
            is_table = not expression.pick and bool(expression.through or not expression.row_stride)
            (self.tables if is_table else self.loads).append(self.lines[-1])
        return name

    def load(self, load: Load, columns: str) -> str:
        place = self.place(load, columns, "position" if load.through == "positions" else None)
        mask = f", {columns}_mask, 0.0" if load.column_stride else ""
        return f"tl.load({load.pointer} + ({place}){mask})"
