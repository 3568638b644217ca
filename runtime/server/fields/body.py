"""Parses a request's JSON body, and validates the objects in it."""

import codecs
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from infc.errors import RequestError, explain_validation_error
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.json_input import parse_lenient_json, refuse_misspelled

_MAX_VALUES = 1 << 20
"""Parsing holds the GIL, and with it the engine's thread, for a time that follows the count of values."""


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
