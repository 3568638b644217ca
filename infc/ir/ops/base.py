"""What an op's definition holds, and the registry of definitions."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, TypeVar

import numpy as np

from infc.artifact.schema.caches import CacheKind, CacheSpec
from infc.artifact.step import Step
from infc.formats.packing import PackedMatrix
from infc.ir.graph import STATES, Attributes, IRError, Op, Shape, Type, Value
from infc.ir.rounding import Rounding

Tensor = PackedMatrix | np.ndarray
"""A value in the evaluator."""
WeightReader = Callable[[Op], Tensor]
"""Gives the data of a `weight` op."""


class Trait(Flag):
    """What the passes, the planner and the checks ask about an op, in place of its name."""

    NONE = 0
    DECLARATION = auto()  # It names memory, and computes nothing.
    GROUP = auto()  # It has a body of other ops, which give its types and values, and become one kernel.
    ROW_WISE = auto()  # Each token's row is computed alone, so any kernel can take the op in.
    ELEMENTWISE = auto()  # Each number is computed alone, so a matmul's epilogue can take the op in.
    LOOKUP = auto()  # It indexes its operands, so they have to be in memory.
    STORE = auto()  # It may end a run of row-wise ops, and its result exists only in memory.
    MIXES_TOKENS = auto()  # A token's result depends on the tokens before it.
    PACKED_MATMUL = auto()  # It multiplies by a packed matrix.
    ROUTED = auto()  # Its second operand chooses the experts whose matrices it multiplies by.
    READS_FEW_ROWS = auto()  # It reads a few rows of a table, which may stay in a mapped file on the host.
    DOT = auto()  # It runs on tensor cores where a device has them, and so in less than fp32.
    DECODES = auto()  # Its operands need not be f32.
    EXCHANGES = auto()  # It writes to another device of its stage, or waits for one.


@dataclass(frozen=True)
class EvalContext:
    """What the evaluator gives an op beside its operands."""

    step: Step
    read_weight: WeightReader | None
    cache: Callable[[Op], np.ndarray]
    """Gives the contents of the cache that an op names."""
    rounding: Rounding | None


@dataclass(frozen=True)
class OpDef:
    """The definition of one kind of op. Its lowering is registered under the same name, in `compiler/lowering/`."""

    name: str
    traits: Trait
    arity: Container[int] = (1,)
    """The numbers of operands that it may have."""
    weight_index: int = -1
    """Which operand is its matrix, if it has one that may be stored packed."""
    packed_form: str | None = None
    """The op that does the same with that matrix still packed."""
    title: str | None = None
    """What profiles call it, if not by its name."""
    kernel_prefix: str | None = None
    """What its kernels' names start with, if not its title. Artifacts and tuning records store those names."""

    def infer_type(self, attributes: Attributes, *operands: Any, **unused: Any) -> Type:
        """The result's type, from the operands' types. It raises an IRError if they do not suit the op."""
        raise IRError(f"{self.name} has no type rule")

    def evaluate(self, op: Op, context: EvalContext, *operands: Any, **unused: Any) -> Any:
        """The NumPy reference, which every kernel is checked against."""
        raise IRError(f"cannot evaluate {op.kind}")

    def cost(self, op: Op, step: Step, rows: int) -> tuple[int, int]:
        """The bytes of packed weights and of earlier tokens' pages that it must read, and its multiply-adds."""
        return 0, 0

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        """An operand for a kernel check, where normal noise would not be valid. `shape` includes the rows."""
        return None

    def updated(self, op: Op) -> Sequence[Value]:
        """The operands that it changes in place."""
        return [value for value in op.operands if value.type.axis == STATES]

    def cache_spec(self, op: Op) -> CacheSpec:
        """The shape, format and retention of the cache that is its result, for an op with a `cache` attribute."""
        type, window = op.result.type, op.attributes.get("window", 0)
        kind: CacheKind = "state" if type.axis == STATES else "window" if window else "pages"
        heads, cut = type.shape[0], op.attributes.get("cut")
        return CacheSpec(
            kind=kind, format=type.dtype, heads=heads, width=type.size // heads, window=window, cut=cut
        )


OPS: dict[str, OpDef] = {}
"""Every definition, by the op's name in the IR. Artifacts store those names."""
_Definition = TypeVar("_Definition", bound=type[OpDef])


def register(name: str, traits: Trait = Trait.NONE, **fields: Any) -> Callable[[_Definition], _Definition]:
    """A class decorator that defines an op as an instance of the class. One class may define several ops."""

    def add(cls: _Definition) -> _Definition:
        require(name not in OPS, f"the op {name} is defined twice")
        OPS[name] = cls(name, traits, **fields)
        return cls

    return add


def has_trait(op: Op, traits: Trait) -> bool:
    """Whether an op has any of some traits."""
    return op.kind in OPS and bool(OPS[op.kind].traits & traits)


def require(condition: object, expectation: str) -> None:
    if not condition:
        raise IRError(expectation)


def result_type(kind: str, operands: tuple[Value, ...], attributes: Attributes) -> Type:
    types, definition = [operand.type for operand in operands], OPS.get(kind)
    if not definition or len(types) not in definition.arity:
        raise IRError(f"there is no op {kind} with {len(types)} operands")
    if Trait.DECODES not in definition.traits:
        require(all(type.dtype == "f32" for type in types), f"{kind} takes f32")
    return definition.infer_type(attributes, *types)


def make_op(kind: str, *operands: Value, **attributes: Any) -> Op:
    return Op(kind, operands, (Value(result_type(kind, operands, attributes)),), attributes)
