"""Parses request bodies, and checks them."""

import codecs
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from infc.errors import RequestError, explain_validation_error
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.json_input import parse_lenient_json

_MOST_VALUES = 1 << 20
"""Parsing holds the GIL, and with it the engine's thread, for a time that follows the count of values."""


def parse_json(body: bytes, context: int) -> Json:
    most = max(_MOST_VALUES, 2 * context)
    if len(body) > most and sum(map(body.count, (b",", b"[", b"{"))) > most:
        raise RequestError(f"The body has over {most:,} values, and the context holds {context:,} tokens.")
    try:
        value = parse_lenient_json(body[3:] if body.startswith(codecs.BOM_UTF8) else body)
    except ValueError as error:
        raise RequestError(f"The body is not JSON in UTF-8, or is nested too deeply: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.")
    return value


class BodyModel(BaseModel):
    """Clients send many fields of other servers, so unknown ones are ignored. Null means the default."""

    model_config = ConfigDict(strict=True, defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return without_nulls(fields) if isinstance(fields, dict) else fields

    @classmethod
    def parse(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise RequestError(f"Invalid request: {explain_validation_error(error)}.") from None


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
