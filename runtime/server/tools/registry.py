"""The tools of one request. A model knows only functions with plain names, so each tool is given to it as one."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from infc.errors import RequestError
from infc.runtime.requests.client_text import paragraphs, unique_name
from infc.runtime.requests.conversation import MAX_TOOLS, SYSTEM_ROLES, Json, Tool
from infc.runtime.server.tools.builtin import RESPONSES_TOOLS
from infc.runtime.server.tools.definitions import TOP_LEVEL, ClientTool, DefinitionReader, unwrapped

_MAX_NAME_LENGTH, _MAX_NAMES_IN_NOTE = 120, 32
_CLIENTS_KINDS = "function", "custom", "tool_reference", *RESPONSES_TOOLS


class ToolRegistry:
    """Names each tool for the model, and maps that name back to the client's tool when the model calls it."""

    def __init__(self) -> None:
        self.can_defer = False
        """Whether the client can load a tool later. If not, `defer_loading` would hide that tool for good."""
        self._reader = DefinitionReader()
        self.ignored = self._reader.ignored

        # These go by the name that the model sees.
        self._tools: dict[str, ClientTool] = {}
        self._latest: dict[str, Json] = {}
        self._listed: dict[str, Json] = {}
        """The functions in the prompt's list."""
        self._shown: dict[str, Json] = {}
        """The functions that the model has been told of, in that list or in a message."""
        self._removed: set[str] = set()
        self._uses: Counter[str] = Counter()

        # These give that name.
        self._names: dict[tuple[str | None, str], str] = {}
        self._by_short_name: defaultdict[str, list[str]] = defaultdict(list)
        self._by_namespace: defaultdict[str | None, list[str]] = defaultdict(list)

    def declare(self, tools: Iterable[Json], is_late: bool = False) -> list[str]:
        """Adds tools, and returns their names. A late one stays out of the prompt's list, so that this stays cached."""
        is_late &= bool(self._listed)
        names = []
        for tool, function, is_deferred in self._reader.read(tools):
            names.append(name := self._model_name(tool.name, tool.namespace, tool.kind))
            if name not in self._tools:
                self._by_short_name[tool.name].append(name)
                self._by_namespace[tool.namespace].append(name)
            self._tools[name], self._latest[name] = tool, {"name": name, **function}
            self._removed.discard(name)
            if not (is_late or (is_deferred and self.can_defer)):
                self._listed[name] = self._shown[name] = self._latest[name]
            if len(self._tools) > MAX_TOOLS:
                raise RequestError(f"The request has over {MAX_TOOLS} tools. Send fewer.")
        return names

    def _model_name(self, name: str, namespace: str | None, kind: str = "function") -> str:
        """A name that no other tool has. Names are given in order, so a later tool never changes an earlier one's."""
        key = (f"\0{kind}" if kind in RESPONSES_TOOLS else namespace), name
        if key not in self._names:
            whole = f"{namespace.rstrip('_')}__{name}" if namespace else name
            characters = (
                each if each.isalpha() or each in "0123456789.:/@-" else "_"
                for each in whole[-_MAX_NAME_LENGTH:]
            )
            self._names[key] = unique_name("".join(characters) or "_", self._uses)
        return self._names[key]

    def name_of(self, name: str, namespace: str | None = None, kind: str = "function") -> str:
        """The model's name for a tool that a history or a choice refers to, which need not be declared."""
        namespace = None if namespace in TOP_LEVEL else namespace
        if not namespace and kind not in RESPONSES_TOOLS and (None, name) not in self._names:
            # Some clients drop a call's namespace, and `tool_choice` has no field for one.
            found = [name] if name in self._tools else self._by_short_name.get(name, [])
            if len(found) == 1:
                return found[0]
        return self._model_name(name, namespace, kind)

    def selected(self, reference: Json) -> list[str]:
        """The declared tools that a reference means: one tool, or all of a namespace."""
        kind, fields = unwrapped(reference)
        name = str(fields.get("name", kind))
        if kind == "namespace":
            return self._by_namespace.get(None if name in TOP_LEVEL else name, [])
        own = self.name_of(name, str(fields.get("namespace") or ""), kind) if kind in _CLIENTS_KINDS else None
        return [own] if own and own in self._tools else []

    def load(self, names: Iterable[str]) -> str:
        """Makes declared tools callable, and gives the text that tells the model of them."""
        functions = {name: self._latest[name] for name in dict.fromkeys(names)}
        new = {name: each for name, each in functions.items() if self._shown.get(name) != each}
        self._removed.difference_update(functions)
        self._shown |= new
        lines = (
            json.dumps(Tool.model_construct(**each).for_template(), ensure_ascii=False)
            for each in new.values()
        )
        known = [name for name in functions if name not in new]
        return paragraphs(
            "\n".join(["These functions can now be called:", "<tools>", *lines, "</tools>"]) * bool(new),
            _names_note("These functions, described earlier, can be called", known),
        )

    def remove(self, names: Iterable[str]) -> str:
        """Makes tools uncallable, and gives the text that says so."""
        gone = [name for name in dict.fromkeys(names) if name not in self._removed]
        self._removed.update(gone)
        return _names_note("These functions can no longer be called", gone)

    @property
    def names(self) -> list[str]:
        return list(self._latest)

    def __getitem__(self, name: str) -> ClientTool:
        return self._tools[name]

    def renamed(self, message: Any) -> Any:
        """A message of Chat Completions, with the model's names for the tools that it calls."""

        def rename(call: Any) -> Any:
            match call:
                case {"name": str(name)}:
                    return call | {"name": self.name_of(name)}
                case {"function": {"name": str()}} | {"custom": {"name": str()}}:
                    return call | {key: rename(call[key]) for key in ("function", "custom") if key in call}
            return call

        match message:
            case {"tool_calls": [_, *_] as calls}:
                return message | {"tool_calls": list(map(rename, calls))}
            case {"function_call": call}:
                return message | {"function_call": rename(call)}
        return message

    def request_fields(self, messages: list[Any], choice: Any) -> Json:
        """A request's `messages`, `tools` and `tool_choice`, from a choice in any of OpenAI's formats."""
        others = [
            each | {"deferred": True} for name, each in self._latest.items() if each != self._listed.get(name)
        ]
        if self.ignored and not self._tools and messages:
            # With no list of tools to see, a model would make up the search that it was asked for.
            note = _names_note("These tools were asked for, and cannot be used here", sorted(self.ignored))
            first = int(isinstance(messages[0], dict) and messages[0].get("role") in SYSTEM_ROLES)
            messages = [*messages[:first], {"role": "system", "content": f"[{note}]"}, *messages[first:]]
        tools = [*self._listed.values(), *others]
        return {"messages": messages, "tools": tools, "tool_choice": self._choice(choice)}

    def _choice(self, choice: Any) -> Any:
        names, once = self.names, False
        match choice:
            case None:
                mode = "auto"
            case str(mode) | {"type": "auto" | "none" | "required" as mode}:
                pass
            case {"allowed_tools": {"mode": mode, "tools": [*tools]}} | {"mode": mode, "tools": [*tools]}:
                if len(tools) > MAX_TOOLS or not all(isinstance(each, dict) for each in tools):
                    raise RequestError(f"Invalid request: tool_choice must list up to {MAX_TOOLS} objects.")
                usable = (each for each in tools if unwrapped(each)[0] not in self.ignored)
                names = list(dict.fromkeys(name for each in usable for name in self._chosen(each)))
            case {"type": _}:
                mode, names, once = "required", self._chosen(choice), True
            case _:
                return choice
        return {"mode": mode, "names": [name for name in names if name not in self._removed], "once": once}

    def _chosen(self, reference: Json) -> list[str]:
        if not (names := self.selected(reference)):
            kind, fields = unwrapped(reference)
            raise RequestError(
                f"Invalid request: tool_choice names {str(fields.get('name', kind))[:128]!r}, which is not among "
                "the tools that this model can call. Choose a tool that the client runs."
            )
        return names


def _names_note(label: str, names: list[str]) -> str:
    more = f", and {len(names) - _MAX_NAMES_IN_NOTE} more" * (len(names) > _MAX_NAMES_IN_NOTE)
    return f"{label}: {', '.join(names[:_MAX_NAMES_IN_NOTE])}{more}" if names else ""
