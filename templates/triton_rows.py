"""Prints row expressions as Triton statements over whole tiles."""

import math
from dataclasses import dataclass
from functools import reduce

from infc.artifact.step import Table
from infc.templates.expressions import Apply, Constant, Expression, Load, Product, Row, Sum, address, varies
from infc.templates.render import power_of_two

_FORMS = {
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "rsqrt": "tl.rsqrt({})",
    "erf": "tl.erf({})",
    "cos": "tl.cos({})",
    "sin": "tl.sin({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "maximum": "tl.maximum({}, {})",
    "minimum": "tl.minimum({}, {})",
}


@dataclass(frozen=True)
class Tile:
    """The names of one span's values, of its column numbers and of the mask of its real columns."""

    start: int
    value: str
    columns: str
    mask: str


@dataclass(frozen=True)
class Printed:
    statements: str
    tiles: tuple[Tile, ...]


def print_row(row: Row) -> Printed:
    """A row as one [groups, width] tile for each span. `row` and `step` are in scope."""
    printer = _Printer(row_mask=None)
    printer.lines.append(f"group = tl.arange(0, {power_of_two(row.groups)})[:, None]")
    printer.lines.append(f"group_mask = group < {row.groups}")
    tiles = []
    for span in row.spans:
        columns = printer.columns(span.width)
        value = printer.name(span.value, columns)
        shape = f"({power_of_two(row.groups)}, {power_of_two(span.width)})"
        tile = printer.assign(
            f"tl.where(group_mask & {columns}_mask, {value}, tl.zeros({shape}, tl.float32))"
        )
        tiles.append(Tile(span.start, tile, columns, f"group_mask & {columns}_mask"))
    return Printed("\n".join(printer.lines), tuple(tiles))


def print_epilogue(value: Expression) -> Printed:
    """`row`, `columns`, their masks and the products are in scope."""
    printer = _Printer(row_mask="row_mask")
    name = printer.name(value, "columns")
    return Printed("\n".join(printer.lines), (Tile(0, name, "columns", "row_mask & columns_mask"),))


class _Printer:
    def __init__(self, row_mask: str | None) -> None:
        self.row_mask = row_mask
        self.lines: list[str] = []
        self.known: dict[object, str] = {}

    def assign(self, text: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def columns(self, width: int) -> str:
        if width not in self.known:
            name = self.known[width] = f"columns{width}"
            self.lines += [
                f"{name} = tl.arange(0, {power_of_two(width)})[None, :]",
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
            case Apply(kind, operands):
                names = [self.name(operand, columns) for operand in operands]
                if all(isinstance(operand, Constant) for operand in operands):
                    names[0] = f"tl.full((1, 1), {names[0]}, tl.float32)"
                text = _FORMS[kind].format(*names)
            case Sum(spans, True):
                inner = [(self.columns(span.width), span.value) for span in spans]
                terms = [
                    f'tl.where({own}_mask, {self.name(value, own)}, float("-inf"))' for own, value in inner
                ]
                text = reduce(_FORMS["maximum"].format, (f"tl.max({term}, 1)[:, None]" for term in terms))
            case Sum(spans):
                inner = [(self.columns(span.width), span.value) for span in spans]
                terms = [f"tl.where({own}_mask, {self.name(value, own)}, 0.0)" for own, value in inner]
                text = " + ".join(f"tl.sum({term}, 1)[:, None]" for term in terms)
        self.known[key] = self.assign(text)
        return self.known[key]

    def load(self, load: Load, columns: str) -> str:
        row = "row"
        if load.through:
            row = f"tl.load(step + {Table[load.through.upper()]:d} + row).to(tl.int64)"
        used = (
            (self.row_mask, load.row_stride),
            ("group_mask", load.group_stride),
            (f"{columns}_mask", load.column_stride),
        )
        mask = " & ".join(name for name, stride in used if name and stride)
        pick = f"{self.name(load.pick, columns)}.to(tl.int32)" if load.pick else ""
        place = address(load, row, "group", columns, pick)
        return f"tl.load({load.pointer} + {place}{f', {mask}, 0.0' if mask else ''})"
