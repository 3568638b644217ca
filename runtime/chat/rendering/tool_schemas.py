"""Adapts tools to a template that writes their schemas in a notation of its own, and knows only part of JSON Schema.

If the template fails on a tool or leaves out one of its parameters, the tool's description ends with its schema.
"""

import json
import re
from itertools import count
from typing import Any

from infc.errors import RequestError
from infc.runtime.chat.analysis.capabilities import TemplateCapabilities, probe_message
from infc.runtime.chat.schemas import properties_of, required_of
from infc.runtime.requests.client_text import paragraphs
from infc.runtime.requests.conversation import Json

_MARK = re.compile(r"mark_\d+_")
_PLAIN_TYPES = "string", "number", "integer", "boolean", "array", "object"
_MAPS_OF_SCHEMAS = "$defs", "definitions"
_SCHEMAS = "items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties"


def adapt_tools(tools: list[Json], caps: TemplateCapabilities) -> list[Json]:
    numbers = count()
    marked = [_with(tool, parameters=_marked(tool["function"]["parameters"], numbers)) for tool in tools]
    together = _marks_written(marked, caps)
    adapted = []
    for tool, probe in zip(tools, marked, strict=True):
        written = _marks_written([probe], caps) if together is None else together
        if written is None or not written.issuperset(_MARK.findall(json.dumps(probe))):
            function = tool["function"]
            schema = json.dumps(function["parameters"], ensure_ascii=False)
            tool = _with(
                tool,
                description=paragraphs(function["description"], f"Its parameters, as JSON Schema: {schema}"),
                parameters=_simplified(function["parameters"]) if written is None else function["parameters"],
            )
        adapted.append(tool)
    return adapted


def _with(tool: Json, **fields: Any) -> Json:
    return tool | {"function": tool["function"] | fields}


def _marks_written(tools: list[Json], caps: TemplateCapabilities) -> set[str] | None:
    """The marks that the template writes for these tools, or None if it fails."""
    try:
        return set(_MARK.findall(caps.render([probe_message("user", "a")], tools)))
    except RequestError:
        return None


def _marked(schema: Any, numbers: "count[int]", is_top: bool = True) -> Any:
    """A copy in which every parameter has a mark of its own.

    Templates drop a tool's own parameters by their names, so those keep them and have the mark as their description.
    """
    if isinstance(schema, list):
        return [_marked(each, numbers, False) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = schema | {key: _marked(schema[key], numbers, False) for key in _SCHEMAS if key in schema}
    for key in ("properties", *_MAPS_OF_SCHEMAS):
        if not isinstance(schema.get(key), dict):
            continue
        copy[key] = {}
        for name, own in schema[key].items():
            own, mark = _marked(own, numbers, False), f"mark_{next(numbers)}_"
            if key != "properties":
                copy[key][name] = own
            elif is_top and isinstance(own, dict) and isinstance(own.get("description", ""), str):
                copy[key][name] = own | {"description": mark}
            else:
                copy[key][mark] = own
    return copy


def _simplified(schema: Json) -> Json:
    """Only the names of the parameters, each with its type if that is a plain one."""
    properties = {}
    for name, own in properties_of(schema).items():
        is_plain = isinstance(own, dict) and own.get("type") in _PLAIN_TYPES
        properties[name] = ({"type": own["type"]} if is_plain else {}) | {"description": ""}
    required = [name for name in properties if name in required_of(schema)]
    return {"type": "object", "properties": properties, "required": required}
