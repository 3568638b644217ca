"""Writes the tables of docs/reference/request-fields.md from the server's own. Run it as a script."""

from pathlib import Path

from infc.runtime.server.fields.parser import EVERY_API, Honoured, Ignored, Refused
from infc.runtime.server.fields.table import FIELDS, TABLE

PAGE = Path(__file__).parents[3] / "docs/reference/request-fields.md"
START = "## Honoured\n"


def _code(values):
    return ", ".join(f"`{value}`" for value in values)


def _status(row, api):
    own = FIELDS[api].row(row.names[0])
    return "ignored" if isinstance(own, Ignored) else "yes" if api in row.apis else "refused"


def _passing(row):
    return _code(str(value).replace("'", '"').lower() for value in row.neutral)


def _table(title, heads, rows):
    lines = [f"| {' | '.join(cells)} |".replace("|  |", "| |") for cells in (heads, *rows)]
    return "\n".join([f"## {title}", "", lines[0], "|" + "---|" * len(heads), *lines[1:], ""])


def tables():
    def rows(kind):
        for row in TABLE:
            if isinstance(row, kind):
                only = "" if kind is Honoured or row.apis == EVERY_API else f" in {row.apis}"
                yield _code(row.names) + only, row

    honoured = [[names, *(_status(row, api) for api in EVERY_API), row.note] for names, row in rows(Honoured)]
    refused = [[names, _passing(row), row.note] for names, row in rows(Refused)]
    return "\n".join(
        [
            _table("Honoured", ["Spellings", *map(str, EVERY_API), "Meaning"], honoured),
            _table("Refused", ["Fields", "Also pass at", "Instead"], refused),
            _table("Ignored", ["Fields", "Why"], [[names, row.note] for names, row in rows(Ignored)]),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(START)[0] + tables())
