"""The Jinja environment of all kernel templates."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from infc.artifact.step import MASKED, MAX_SEQUENCES, MAX_STEP_TOKENS, RECORD_WORDS, RecordField, TableHeader
from infc.formats.arithmetic import FP4_STEPS
from infc.formats.kv_cache import LARGEST_VALUE, PAGE_TOKENS
from infc.formats.messages import FLAG_WORDS, Control
from infc.formats.weights import ACTIVATION_SHIFT, PLACE_BYTES, DenseFormat, round_up
from infc.templates.kernels import stacked


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def field_address(name: str, record: str) -> str:
    """Triton's pointer to a field of the step table, in the record that an expression gives."""
    return f"step + {RecordField[name].at()} + {RECORD_WORDS} * {record if record.isidentifier() else f'({record})'}"


_ENVIRONMENT = Environment(
    loader=PackageLoader("infc.templates", "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.globals.update(
    TABLE={name: int(offset) for name, offset in TableHeader.__members__.items()},
    FIELDS={field.name: int(field) for field in RecordField},
    field=field_address,
    ACTIVATION_SHIFT=ACTIVATION_SHIFT,
    FP4_STEPS=FP4_STEPS,
    PAGE_TOKENS=PAGE_TOKENS,
    LARGEST_VALUE=LARGEST_VALUE,
    MAX_STEP_TOKENS=MAX_STEP_TOKENS,
    MAX_SEQUENCES=MAX_SEQUENCES,
    RECORD_WORDS=RECORD_WORDS,
    MASKED=MASKED,
    FLAG_WORDS=FLAG_WORDS,
    CONTROL={word.name: int(word) for word in Control},
    PLACE_BYTES=PLACE_BYTES,
    power_of_two=power_of_two,
    round_up=round_up,
    stacked=stacked,
    min=min,
    max=max,
)
_ENVIRONMENT.tests["dense"] = lambda format: isinstance(format, DenseFormat)
_ENVIRONMENT.filters["bytewise"] = lambda byte: f"0x{byte * 0x01010101:08X}"


def render(template: str, record: object = None, **variables: object) -> str:
    """Renders a template, whose variables are an object's public members, and the keywords."""
    members = {name: getattr(record, name) for name in dir(record) if not name.startswith("_")}
    return _ENVIRONMENT.get_template(template).render(members | variables)
