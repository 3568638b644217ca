"""Regular expressions for JSON Schema's formats of strings, for models that do not write arguments as JSON.

These are the formats that OpenAI's strict tools take. Each expression matches only valid texts, but leaves out rare
spellings, such as a leap second or a quoted mailbox.
"""

from infc.runtime.requests.conversation import Json

_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAYS})|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_YEARS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+=?^_`{|}~-]+"
_BYTE, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(low: int, high: int) -> str:
    """A pattern for this many groups of an IPv6 address."""
    return f"({_GROUP}(:{_GROUP}){{{max(0, low - 1)},{high - 1}}}){'' if low else '?'}" if high else ""


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_YEARS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def format_pattern(schema: Json) -> str | None:
    """The pattern for a schema's format. It is None if the schema has none, or one that is not known here."""
    return _PATTERNS.get(name) if isinstance(name := schema.get("format"), str) else None
