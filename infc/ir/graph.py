"""The IR's data. A module is a chain of functions, and a function is a list of ops in SSA form."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from infc.artifact.step import Step

TOKENS, SAMPLES, CONTEXT, SLOTS = "T", "S", "C", "P"
"""The leading axes whose length is known only at run time: the step's tokens, the tokens that are
sampled from, every token of the step's sequences, and the slots of the page pool."""
WINDOW, STATES = "W", "Q"
"""The leading axes of the other pools: the slots of the window layers' pages, and the recurrent states."""
PAGED = SLOTS, WINDOW
HIDDEN = "hidden"
"""The name and the role of the cache through which a model feeds its built-in draft head."""
Attributes = Mapping[str, Any]
Shape = tuple[int, ...]


class IRError(Exception):
    """Malformed IR, which is a fault of infc and not of its user."""


@dataclass(frozen=True)
class Type:
    """A value's number type, the shape of one row, and the leading axis, if it has one, that its rows lie along."""

    dtype: str
    """f32 or i32, a cache format, or `packed.FORMAT` for a weight matrix."""
    shape: Shape
    axis: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def weight_format(self) -> str:
        """The format that this type has in an artifact."""
        return self.dtype.removeprefix("packed.") if self.dtype.startswith("packed.") else "table"

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, (self.axis, *self.shape) if self.axis else self.shape))}]"


@dataclass(frozen=True, eq=False)
class Value:
    type: Type


@dataclass(frozen=True, eq=False)
class Op:
    """A primitive, or a fused group whose results are defined by ops in its body. `kind` names its OpDef."""

    kind: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attributes: Attributes = field(default_factory=dict)
    body: tuple["Op", ...] = ()

    @property
    def result(self) -> Value:
        [result] = self.results
        return result

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def with_attributes(self, **attributes: Any) -> "Op":
        return replace(self, attributes={**self.attributes, **attributes})


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[Value, ...]
    ops: tuple[Op, ...]
    results: tuple[Value, ...]
    attributes: Attributes = field(default_factory=dict)


@dataclass(frozen=True)
class Module:
    """Each function takes the results of the one before it."""

    functions: tuple[Function, ...]
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The data of weights that come from the model's code rather than its checkpoint."""


def make_group(kind: str, body: Iterable[Op], results: Iterable[Value], **attributes: Any) -> Op:
    """A fused group of ops. Its operands are what its body uses and does not define."""
    body = tuple(body)
    defined = producers(body)
    operands = dict.fromkeys(value for op in body for value in op.operands if value not in defined)
    return Op(kind, tuple(operands), tuple(results), attributes, body)


def producers(ops: Iterable[Op]) -> dict[Value, Op]:
    return {result: op for op in ops for result in op.results}


def users(ops: Iterable[Op]) -> dict[Value, list[Op]]:
    found: dict[Value, list[Op]] = {}
    for op in ops:
        for operand in dict.fromkeys(op.operands):
            found.setdefault(operand, []).append(op)
    return found


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """Every primitive, including those inside fused groups."""
    for op in ops:
        yield from op.body or (op,)


def runs_on_samples(kernel: Function) -> bool:
    """Whether a kernel's rows are the sampled tokens."""
    return any(value.type.axis == SAMPLES for op in walk(kernel.ops) for value in op.results)


def row_count(kernel: Function, step: Step) -> int:
    return len(step.samplings if runs_on_samples(kernel) else step.tokens)
