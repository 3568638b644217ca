"""Prints row expressions as plain C loops, which the C compiler vectorises."""

import math
from itertools import count

from infc.templates.expressions import (
    Address,
    Apply,
    Constant,
    Expression,
    Load,
    Product,
    Span,
    Sum,
    address,
    varies,
)


def fill(target: str, spans: tuple[Span, ...]) -> str:
    """Statements that write a group of a row to an array. `row` and `group` are in scope."""
    printer = CPrinter()
    printer.fill(target, spans)
    return "\n".join(printer.lines)


def fill_tile(target: str, value: Expression) -> str:
    """Statements that write the columns from `first` to `end`, whose products start at `products[i][token]`."""
    printer = CPrinter()
    printer.loop(f"{target}[column]", "first", "end", value)
    return "\n".join(printer.lines)


class CPrinter:
    """Gives each distinct expression one variable, and hoists those that no column changes."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.numbers = count()
        self.hoisted: dict[Expression, str] = {}

    def fill(self, target: str, spans: tuple[Span, ...]) -> None:
        for span in spans:
            place = f"{span.start} + column" if span.start else "column"
            self.loop(f"{target}[{place}]", "0", str(span.width), span.value)

    def loop(self, target: str, first: str, end: str, value: Expression) -> None:
        body: list[str] = []
        body.append(f"{target} = {self.name(value, body, {})};")
        opening = f"for (int column = {first}; column < {end}; column++) {{"
        self.lines += [opening, *("  " + line for line in body), "}"]

    def name(self, expression: Expression, body: list[str], local: dict[Expression, str]) -> str:
        """A variable that holds the value. What is equal for all columns goes before the loop."""
        known, lines = (local, body) if varies(expression) else (self.hoisted, self.lines)
        if expression in known:
            return known[expression]
        match expression:
            case Constant(value):
                return f"{value}f" if math.isfinite(value) else str(value).upper().replace("INF", "INFINITY")
            case Product(index):
                return f"products[{index}][token][column - first]"
            case Load():
                text = f"{expression.pointer}[{self.place(expression, body, local)}]"
            case Address(load):
                text = self.place(load, body, local)
            case Apply(_, operands):
                text = expression.format("c", [self.name(operand, body, local) for operand in operands])
            case Sum(spans, largest):
                terms, width = f"terms{next(self.numbers)}", sum(span.width for span in spans)
                self.lines.append(f"_Alignas(64) float {terms}[{width}];")
                self.fill(terms, spans)
                text = f"{'largest' if largest else 'sum'}_of({terms}, {width})"
        known[expression] = f"v{next(self.numbers)}"
        lines.append(f"float {known[expression]} = {text};")
        return known[expression]

    def place(self, load: Load, body: list[str], local: dict[Expression, str]) -> str:
        row = f"(long)FIELD({load.through.upper()}, row)" if load.through else "row"
        pick = f"(long){self.name(load.pick, body, local)}" if load.pick else ""
        return address(load, row, "group", "column", pick)
