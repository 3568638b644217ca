"""The one renderer of chat templates. A template is untrusted: it runs in a sandbox, against a deadline."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from types import GeneratorType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, UndefinedError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.filters import sync_do_slice
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from infc.errors import InfcError, RequestError

SECONDS_ALLOWED, _SECONDS_PER_MESSAGE = 5.0, 0.01
"""Some templates go through all messages again for each one, and an agent's history has thousands."""
_MAX_RESULT_SIZE = 1 << 20


class _RenderDeadline:
    """A time limit that counts this thread's time on a processor, so that a busy machine fails no request."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.thread_time() + seconds
        self._earliest = time.monotonic() + seconds
        """When the limit can first be reached, by the clock that is cheap to read."""

    def check(self) -> None:
        if time.monotonic() > self._earliest:
            if (left := self._end - time.thread_time()) <= 0:
                raise TimeoutError(f"it ran for more than {self._seconds:g} seconds")
            self._earliest = time.monotonic() + left


_DEADLINE: ContextVar[_RenderDeadline] = ContextVar("deadline")


@pass_context
def _checking_deadline(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    """Every loop of a template goes through this filter."""
    check = _DEADLINE.get().check
    for item in items:
        check()
        yield item


@pass_context
def _slice(context: Context, *arguments: Any, **named: Any) -> Iterator[Any]:
    """Jinja's `slice` filter under the deadline, since it loops as often as an argument says."""
    return _checking_deadline(context, sync_do_slice(*arguments, **named))


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _ReadOnlyMessages(list[Mapping[str, Any]]):
    """The list of messages. Unlike a list that a template has made, it cannot be changed."""


class _Sandbox(ImmutableSandboxedEnvironment):
    # These two can take for ever inside one operation, where the deadline cannot stop them.
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            size = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        else:
            size = math.prod(
                len(side) if isinstance(side, Sized) else side if isinstance(side, int) else 0
                for side in (left, right)
            )
        if size > _MAX_RESULT_SIZE:
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _DEADLINE.get().check()
        return super().call(context, function, *arguments, **named)

    def call_filter(self, *arguments: Any, **named: Any) -> Any:
        """`map` calls it for each item."""
        _DEADLINE.get().check()
        return super().call_filter(*arguments, **named)

    def call_test(self, *arguments: Any, **named: Any) -> Any:
        _DEADLINE.get().check()
        return super().call_test(*arguments, **named)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Templates that were written for llama.cpp keep lists of their own."""
        is_own_list = type(obj) is list and attr in ("append", "pop")
        return is_own_list or super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"access to {attribute!r} is not allowed")


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    value = list(value) if isinstance(value, GeneratorType) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _with_tool_variables(variables: dict[str, Any]) -> dict[str, Any]:
    """Adds what a template needs if it was written only for use with tools: a list of them, even an empty one.

    Firefunction's needs that as text, and the date. With the time of day, no prompt would begin like an earlier one.
    """
    tools = variables["tools"] or []
    functions = _to_json([tool.get("function", tool) for tool in tools], indent=4)
    defaults = {"functions": functions, "datetime": datetime.now().strftime("%b %d %Y")}
    return defaults | variables | {"tools": tools}


def _compile(sandbox: _Sandbox, source: str, label: str) -> Template:
    try:
        tree = sandbox.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "checking_deadline", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(sandbox)
        return sandbox.from_string(tree)
    except TemplateSyntaxError as error:
        raise InfcError(
            f"The {label} is broken at line {error.lineno}: {error.message} "
            "Give a working one with --chat-template FILE."
        ) from None


class ChatTemplate:
    """A model's template. One that also has a `tool_use` template renders with that whenever there are tools."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], tool_use: str | None = None) -> None:
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        sandbox.filters.update(tojson=_to_json, checking_deadline=_checking_deadline, slice=_slice)
        del sandbox.globals["lipsum"]
        sandbox.globals.update(
            special_tokens,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )

        self._default = _compile(sandbox, source, "chat template")
        self._tool_use = (
            self._default if tool_use is None else _compile(sandbox, tool_use, "tool_use chat template")
        )

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Renders a conversation. `variables` are such as `tools` and `enable_thinking`."""
        variables = {"tools": None, "documents": None, **(variables or {})}
        variables |= {"messages": _ReadOnlyMessages(messages), "add_generation_prompt": add_generation_prompt}
        template = self._default if variables["tools"] is None else self._tool_use
        _DEADLINE.set(_RenderDeadline(SECONDS_ALLOWED + _SECONDS_PER_MESSAGE * len(messages)))
        try:
            # Only a failure shows that a template needs more, and it may do so on just one conversation.
            with suppress(TypeError, UndefinedError):
                return template.render(variables)
            return template.render(_with_tool_variables(variables))
        except Exception as error:
            raise RequestError(f"The chat template failed on these messages: {error}") from None
