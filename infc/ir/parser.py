"""Reads the text that `printer` writes."""

import json
import re
from collections.abc import Iterator
from typing import Any

from infc.ir.graph import Function, IRError, Module, Op, Type, Value, make_group

_TYPE = r"[\w.]+\[[\w,]*\]"
_ATTRIBUTES = r"(?: <(?P<attributes>.*)>)?"
_FUNCTION = rf"func (?P<name>\w+)\((?P<parameters>[^)]*)\){_ATTRIBUTES} \{{"
_PRIMITIVE = rf"(?P<result>%\w+) = (?P<kind>\w+)\((?P<operands>[^)]*)\){_ATTRIBUTES} : (?P<type>{_TYPE})"
_GROUP = rf"(?P<results>%[%\w, ]+) = (?P<kind>\w+){_ATTRIBUTES} \{{"


def parse_module(text: str) -> Module:
    parser = _IRParser(text)
    try:
        return Module(tuple([parser.function(line) for line in parser.lines]))
    except (ValueError, StopIteration) as error:
        raise IRError(f"line {parser.number}: {str(error) or 'the text ends early'}") from None


class _IRParser:
    def __init__(self, text: str) -> None:
        self.number = 0
        self.lines = self._read(text)
        self.values: dict[str, Value] = {}

    def _read(self, text: str) -> Iterator[str]:
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            self.number = number
            if line and not line.startswith("//"):
                yield line

    def function(self, line: str) -> Function:
        header = _match(_FUNCTION, line, "a function")
        self.values = {}
        declared = re.findall(rf"(%\w+): ({_TYPE})", header["parameters"])
        parameters = tuple(self.define(name, type_text) for name, type_text in declared)
        ops = []
        while not (line := next(self.lines)).startswith("return"):
            ops.append(self.op(line))
        results = self.use(line)
        _match("}", next(self.lines), "the end of the function")
        return Function(header["name"], parameters, tuple(ops), results, _attributes(header["attributes"]))

    def op(self, line: str) -> Op:
        if group := re.fullmatch(_GROUP, line):
            body = [self.op(inner) for inner in iter(lambda: next(self.lines), "}")]
            results = self.use(group["results"])
            return make_group(group["kind"], body, results, **_attributes(group["attributes"]))
        found = _match(_PRIMITIVE, line, "an op")
        operands = self.use(found["operands"])
        result = self.define(found["result"], found["type"])
        return Op(found["kind"], operands, (result,), _attributes(found["attributes"]))

    def define(self, name: str, type_text: str) -> Value:
        if name in self.values:
            raise ValueError(f"{name} is defined twice")
        dtype, _, inside = type_text.removesuffix("]").partition("[")
        sizes = inside.split(",") if inside else []
        axis = sizes.pop(0) if sizes and sizes[0].isalpha() else None
        self.values[name] = Value(Type(dtype, tuple(map(int, sizes)), axis))
        return self.values[name]

    def use(self, text: str) -> tuple[Value, ...]:
        names = re.findall(r"%\w+", text)
        if unknown := [name for name in names if name not in self.values]:
            raise ValueError(f"{unknown[0]} is not defined")
        return tuple(self.values[name] for name in names)


def _match(pattern: str, line: str, expected: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, line):
        return found
    raise ValueError(f"expected {expected}, found {line!r}")


def _attributes(text: str | None) -> dict[str, Any]:
    attributes = {}
    while text:
        name, _, text = text.partition("=")
        value, end = json.JSONDecoder().raw_decode(text)
        attributes[name] = tuple(value) if isinstance(value, list) else value
        text = text[end:].removeprefix(", ")
    return attributes
