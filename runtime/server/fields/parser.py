"""Parses a request's JSON body, and reads it by a table of fields, so that none is dropped unless that says so."""

import codecs
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from enum import Flag, auto
from itertools import count
from operator import or_
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from infc.errors import RequestError, explain_validation_error
from infc.runtime.requests.client_text import UnknownNameError, parse_lenient_json, refuse_misspelled
from infc.runtime.requests.conversation import Json

_MAX_VALUES = 1 << 20
"""Parsing holds the GIL, and with it the engine's thread, for a time that follows the count of values."""
WRAPPERS = "extra_body", "options"
"""Objects whose fields count as the body's own. One is the SDKs' argument, sent as it is, and one is Ollama's."""
_MAX_FIELDS = 512
"""The limit for the body together with the objects in it that the table leads into."""
_MAX_NAME_LENGTH = 64


def parse_json(body: bytes, context: int) -> Json:
    limit = max(_MAX_VALUES, 2 * context)
    if len(body) > limit and sum(map(body.count, (b",", b"[", b"{"))) > limit:
        raise RequestError(f"The body has over {limit:,} values, and the context holds {context:,} tokens.")
    try:
        value = parse_lenient_json(body[3:] if body.startswith(codecs.BOM_UTF8) else body)
    except ValueError as error:
        raise RequestError(f"The body is not JSON in UTF-8, or is nested too deeply: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.")
    return value


class BodyModel(BaseModel):
    """The base of the objects in a body. Null means the default, and other servers' fields are ignored."""

    model_config = ConfigDict(strict=True, defer_build=True, allow_inf_nan=False)

    spell_checked: ClassVar[tuple[str, ...]] = ()
    """An unknown key that is nearly one of these is refused, since ignoring it would lose what it holds."""

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, fields: Any) -> Any:
        if cls.spell_checked:
            refuse_misspelled(fields, cls.spell_checked, cls.model_fields)
        return without_nulls(fields) if isinstance(fields, dict) else fields

    @classmethod
    def parse(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise RequestError(f"Invalid request: {explain_validation_error(error)}.") from None


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class Api(Flag):
    """The APIs that the table of fields tells apart. Any other takes the fields of one of these."""

    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    MESSAGES = auto()

    def __str__(self) -> str:
        return ", ".join(
            "Chat Completions" if api is Api.CHAT else (api.name or "").capitalize() for api in self
        )


EVERY_API = ~Api(0)
FieldReader = Callable[[Any], Json]
"""Turns a field's value into settings, or raises a ValueError that says what it should be."""


@dataclass(frozen=True)
class FieldSpec:
    """A row of the table: one field, under all of its names."""

    spaced_names: str
    """The field's names, with spaces between them. A dot leads into an object."""
    note: str
    apis: Api = field(default=EVERY_API, kw_only=True)
    """The other APIs refuse the field, unless it has a row for them."""
    neutral: tuple[Any, ...] = field(default=(), kw_only=True)
    """Values that ask for nothing, and so are never refused. Empty ones and, with no flag here, false pass too."""

    @property
    def names(self) -> list[str]:
        return self.spaced_names.split()

    def is_neutral(self, value: Any) -> bool:
        is_flag = isinstance(value, bool)
        alike = [each for each in self.neutral if isinstance(each, bool) == is_flag]
        return value in (alike or [False]) if is_flag else value in ("", [], {}, *alike)


@dataclass(frozen=True)
class Honoured(FieldSpec):
    """A field that has an effect."""

    read: FieldReader | None = None
    """If this is None, the API's handler reads the field itself."""


class Refused(FieldSpec):
    """A field that is an error. Its note says what to do instead."""


class Ignored(FieldSpec):
    """A field that has no effect. Its note says why."""


def _smaller(first: int | None, second: int | None) -> int | None:
    return min((limit for limit in (first, second) if limit is not None), default=None)


_COMBINED: dict[str, Callable[[Any, Any], Any]] = {
    "max_tokens": _smaller,
    "reasoning_budget": _smaller,
    "stop": lambda first, second: list(dict.fromkeys([*first, *second])),
    "variables": or_,
}
"""How two fields for one setting are both honoured. For any other setting they must agree."""


@dataclass
class ParsedFields:
    """The settings that a body's fields have given."""

    settings: Json = field(default_factory=dict)
    sent_names: dict[str, str] = field(default_factory=dict)
    """The field that gave each setting."""

    def add(self, name: str, settings: Json) -> None:
        for setting, value in settings.items():
            if setting not in self.settings:
                self.settings[setting], self.sent_names[setting] = value, name
            elif combine := _COMBINED.get(setting):
                self.settings[setting] = combine(self.settings[setting], value)
            elif self.settings[setting] != value:
                raise RequestError(f"{self.sent_names[setting]} and {name} disagree. Give one of them.")


def _normalised(name: str) -> str:
    """A name without case or separators. Clients in JavaScript often send their own spelling, such as `topK`."""
    return name.lower().replace("_", "").replace("-", "")


class FieldParser:
    """Reads bodies by one API's rows of the table."""

    def __init__(self, table: Sequence[FieldSpec], api: Api) -> None:
        self.api = api
        # Of the rows for one name, this API's counts, or else the one that says where it is honoured.
        rows = sorted(table, key=lambda row: (api in row.apis, isinstance(row, Honoured)))
        self._rows = {_normalised(name): (name, row) for row in rows for name in row.names}
        self._children: dict[str, dict[str, str | None]] = {}
        """By an object's prefix, the names in it, each with its proper spelling if it leads to what is honoured."""
        for name, row in self._rows.values():
            parts = name.split(".")
            for depth, part in enumerate(parts):
                prefix = _normalised("".join(f"{each}." for each in parts[:depth]))
                known = self._children.setdefault(prefix, {})
                proper = ".".join(parts[: depth + 1]) if isinstance(row, Honoured) else None
                known[_normalised(part)] = known.get(_normalised(part)) or proper

    def row(self, name: str) -> FieldSpec | None:
        return self._rows.get(_normalised(name), (name, None))[1]

    def read(self, body: Json) -> ParsedFields:
        parsed = ParsedFields()
        for sent, key, value in self._walk(body, "", "", count(1)):
            name, row = self._rows[key]
            if isinstance(row, Honoured) and self.api in row.apis:
                if row.read:
                    parsed.add(sent, _read(row.read, sent, value))
                elif sent != name and not row.is_neutral(value):
                    raise UnknownNameError(f"{{}} is not a field of {self.api}. Did you mean {name}?", sent)
            elif isinstance(row, Ignored) or row.is_neutral(value):
                continue
            elif isinstance(row, Honoured):
                raise RequestError(f"{sent} is not supported by {self.api}, only by {row.apis}.")
            else:
                raise RequestError(f"{sent} is not supported. {row.note}")
        return parsed

    def _walk(
        self, fields: Json, sent_prefix: str, prefix: str, numbers: Iterator[int]
    ) -> Iterator[tuple[str, str, Any]]:
        """Each known field that is not null: its name as it was sent, its key among the rows, and its value."""
        for name, value in fields.items():
            if next(numbers) > _MAX_FIELDS:
                raise RequestError(f"The request has over {_MAX_FIELDS} fields. Leave some out.")
            if value is None or len(name) > _MAX_NAME_LENGTH:
                continue
            sent, key, is_object = sent_prefix + name, prefix + _normalised(name), isinstance(value, dict)
            if is_object and sent in WRAPPERS:
                yield from self._walk(value, f"{sent}.", "", numbers)
            elif is_object and f"{key}." in self._children:
                yield from self._walk(value, f"{sent}.", f"{key}.", numbers)
            elif key in self._rows:
                yield sent, key, value
            elif f"{key}." in self._children:
                raise RequestError(f"Invalid request: {sent} must be an object.")
            elif meant := self._closest_name(_normalised(name), prefix):
                raise UnknownNameError(f"{{}} is not a field of {self.api}. Did you mean {meant}?", sent)

    def _closest_name(self, name: str, prefix: str) -> str | None:
        """The field that is honoured here, of which an unknown name is an evident misspelling."""
        known = self._children[prefix]
        return next((known[close] for close in get_close_matches(name, known, 1, 0.9)), None)


def _read(reader: FieldReader, sent: str, value: Any) -> Json:
    try:
        return reader(value)
    except ValidationError as error:
        raise RequestError(f"Invalid request: {sent}: {explain_validation_error(error)}.") from None
    except ValueError as error:
        raise RequestError(f"Invalid request: {sent} {error}.") from None
