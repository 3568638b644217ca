"""Reads a `response_template`, with which a model tells transformers how to parse its answers.

It is run backwards here: `CallWriter` writes calls that the template would parse, and their format is then derived
like a chat template's.
"""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import regex

from infc.errors import RequestError
from infc.runtime.chat.regexes import example
from infc.runtime.requests.conversation import Json

_NAME, _KEY, _VALUE, _ARGUMENTS = (f"\0{word}\0" for word in ("name", "key", "value", "arguments"))
_MALFORMED = AttributeError, LookupError, TypeError, ValueError, TimeoutError, regex.error, RequestError
_json = partial(json.dumps, ensure_ascii=False)
_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")


def _delimiters(field: Json, side: str, **groups: str) -> list[str]:
    """Texts that `open` or `close` a field."""
    if pattern := field.get(f"{side}_pattern"):
        return [example(pattern, groups)]
    texts = field.get(side) or [""]
    return [texts] if isinstance(texts, str) else list(texts)


@dataclass(frozen=True)
class CallWriter:
    """Writes tool calls as text, in a format that a response template describes."""

    opener: str
    closer: str
    content: str = "json"
    options: str = "{}"
    """The field's `content_args`, as JSON."""
    layout: str = json.dumps({"name": _NAME, "arguments": _ARGUMENTS})
    """For JSON, where a call's name and arguments are in it."""
    is_list: bool = False
    """Whether one opener and closer are around all calls."""
    strips_strings: bool = False

    @property
    def is_python(self) -> bool:
        return self.content == "python-call-list"

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        if self.is_list:
            return f"{self.opener}[{', '.join(self._body(*call) for call in calls)}]{self.closer}"
        return "\n".join(
            self.opener.replace(_NAME, name) + self._body(name, arguments) + self.closer.replace(_NAME, name)
            for name, arguments in calls
        )

    def _body(self, name: str, arguments: Json) -> str:
        options = json.loads(self.options)
        match self.content:
            case "json":
                return _literal(_filled(json.loads(self.layout), name, arguments), options)
            case "python-call-list":
                return f"{name}({', '.join(f'{key}={_python(value)}' for key, value in arguments.items())})"
            case "kv-lines":
                between, after = options.get("kv_sep", ":"), options.get("line_sep", "\n")
                return "".join(f"{key}{between} {_bare(value)}" + after for key, value in arguments.items())
            case "xml-inline":
                return "".join(_tag(options, key, value) + "\n" for key, value in arguments.items())
        raise ValueError(f"calls cannot be of the content {self.content!r}")


def _filled(layout: Any, name: str, arguments: Json) -> Any:
    if isinstance(layout, dict):
        return {key: _filled(each, name, arguments) for key, each in layout.items()}
    return name if layout == _NAME else arguments


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _python(value: Any) -> str:
    return repr(value) if isinstance(value, bool | None) else _json(value)


def _literal(value: Any, options: Json) -> str:
    quotes, has_bare_keys = options.get("string_delims"), options.get("unquoted_keys")
    if isinstance(value, str) and quotes:
        return quotes[0][0] + value + quotes[0][1]
    if isinstance(value, list) and (quotes or has_bare_keys):
        return f"[{','.join(_literal(each, options) for each in value)}]"
    if isinstance(value, dict) and (quotes or has_bare_keys):
        members = (
            f"{key if has_bare_keys else _literal(key, options)}:{_literal(each, options)}"
            for key, each in value.items()
        )
        return f"{{{','.join(members)}}}"
    return _json(value)


def _tag(options: Json, key: str, value: Any) -> str:
    groups, parser = {"key": _KEY, "value": _VALUE}, options.get("value_parser") or {}
    if by := options.get("value_parser_by"):
        wanted = "text" if isinstance(value, str) else "json"
        labels = [label for label, each in by["parsers"].items() if each.get("name", "text") == wanted]
        groups[by["group"]] = labels[0] if labels else json.dumps(wanted == "text")
        parser = {}
    is_quoted = parser.get("name") == "json" and not parser.get("args", {}).get("allow_non_json")
    text = _json(value) if is_quoted else _bare(value)
    return example(options["tag_pattern"], groups).replace(_KEY, key).replace(_VALUE, text)


def _call_writers(field: Json) -> list[CallWriter]:
    """A writer for each pair of delimiters that the field allows. A malformed field raises whatever it may."""
    transform: Any = field.get("transform") or {"function": "{content.function}"}
    function: Any = transform if isinstance(transform, str) else transform.get("function", transform)
    if isinstance(function, str):
        function = {part: f"{function[:-1]}.{part}}}" for part in ("name", "arguments")}
    is_list = bool(field.get("transform_each"))
    captured = re.findall(r"\(\?P?<(\w+)>", field.get("open_pattern", "") + field.get("close_pattern", ""))
    groups, layout = {}, Json()
    for part, slot in ("name", _NAME), ("arguments", _ARGUMENTS):
        path = _PLACEHOLDER.findall(function[part])[0].split(".")
        if path[0] in captured:
            groups[path[0]] = slot
            continue
        place = layout
        *parents, last = ["content", *path] if is_list else path
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = slot
    options, content = field.get("content_args", {}), field.get("content", "text")
    parser = options.get("value_parser") or {}
    strips = bool(parser.get("args", {}).get("strip", True) if parser else content == "kv-lines")
    body = content, json.dumps(options), json.dumps(layout["content"])
    writers = [
        CallWriter(opener.lstrip(), closer, *body, is_list, strips)
        for opener in _delimiters(field, "open", **groups)
        for closer in _delimiters(field, "close", **groups)
    ]
    return [each for writer in writers for each in (*_with_tags_closed(writer), writer)][:8]


def _with_tags_closed(writer: CallWriter) -> list[CallWriter]:
    """transformers passes over all between the tags of arguments, so a template need not mention `</function>`."""
    tags = re.findall(r"<([\w:]+)", writer.opener)
    opened = [tag for tag in tags if f"</{tag}>" not in writer.opener + writer.closer]
    if writer.content != "xml-inline" or not opened:
        return []
    return [replace(writer, closer="".join(f"</{tag}>\n" for tag in reversed(opened)) + writer.closer)]


@dataclass(frozen=True)
class ResponseTemplate:
    """What a response template declares of a model's reasoning, text and calls."""

    reasoning: tuple[str, str] = "", ""
    """The texts that open and close it."""
    openers: Sequence[str] = ()
    closers: Sequence[str] = ()
    """The openers and closers are those of the answer's text."""
    has_calls: bool = False
    writers: Sequence[CallWriter] = ()
    """There are none if it describes calls in a way that infc cannot follow."""
    reads_sample: bool = False


def read_response_template(template: Any, sample: str) -> ResponseTemplate:
    """Reads as much of it as can be used. `sample` is a turn with a call, as the chat template writes it."""
    found = ResponseTemplate()
    try:
        fields = template["fields"] if template else {}
        found = replace(found, has_calls="tool_calls" in fields)
        thinking: Json = next((fields[name] for name in fields if re.match("think|reason", name)), {})
        openers, closers = (_delimiters(fields.get("content", {}), side) for side in ("open", "close"))
        reasoning = _delimiters(thinking, "open")[0], _delimiters(thinking, "close")[0]
        if not all(isinstance(text, str) for text in (*reasoning, *openers, *closers)):
            raise TypeError("a delimiter is not a string")
        found = replace(found, reasoning=reasoning, openers=openers, closers=closers)
        if not (calls := fields.get("tool_calls")):
            return found
        opener = calls.get("open_pattern") or "|".join(map(regex.escape, _delimiters(calls, "open")))
        found = replace(found, reads_sample=bool(regex.search(opener, sample, regex.DOTALL, timeout=1)))
        writers = _call_writers(calls)
        for writer in writers:
            # Whatever is wrong with the field's options shows here, and not in a request.
            writer.write([("f", {"a": "b", "c": 1})])
        return replace(found, writers=writers)
    except _MALFORMED as error:
        logging.getLogger("infc").warning(
            "A part of the model's response_template cannot be used: %r.", error
        )
        return found


HERMES = CallWriter("<tool_call>\n", "\n</tool_call>")
KNOWN_WRITERS = (
    (CallWriter("<|tool_call_start|>", "<|tool_call_end|>", "python-call-list", is_list=True),),
    (CallWriter("<|tool_call|>", "<|/tool_call|>", is_list=True),),
    (CallWriter("<|tool_call|>", "", is_list=True), CallWriter("<tool_call>", "", is_list=True)),
)
"""The formats of LFM2, Phi-4 and Granite 3, whose templates list tools and write no calls.

The first writer of each has the markers that show it. Granite 3.1 also writes its marker without the bars.
"""
