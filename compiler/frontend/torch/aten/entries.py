"""How a model joins pooled entries to attention's keys, and their mask to attention's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from infc.compiler.frontend.builder import IRBuilder, Operand, PartialValue, RuleTable, Shape, UnsupportedOp
from infc.compiler.frontend.torch.attention import CausalMask, KeysWithEntries, VisibleEntries
from infc.ir.graph import Value

_PROBLEM = "does something with pooled entries other than attend to them"


@dataclass(frozen=True)
class Entries(PartialValue):
    """For every token, the entry of the block that would end with it."""

    value: Value
    problem = _PROBLEM


@dataclass(frozen=True)
class EntryMask(PartialValue):
    """Says which entries each token sees: by true, by false, or by a bias that is otherwise minus infinity."""

    visible: VisibleEntries
    form: str = "true"
    problem = _PROBLEM


RULES = RuleTable()
rule = RULES.register


def applies_to(operands: Sequence[object]) -> bool:
    return any(isinstance(operand, Entries | EntryMask) for operand in operands)


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedOp(_PROBLEM)


@rule("bitwise_not", "logical_not")
def invert(build: IRBuilder, shape: Shape, mask: Any) -> Operand:
    _require(isinstance(mask, EntryMask) and mask.form == "true")
    return replace(mask, form="false")


@rule("masked_fill")
def as_bias(build: IRBuilder, shape: Shape, zeros: Operand, mask: Any, fill: Any) -> Operand:
    _require(isinstance(mask, EntryMask) and mask.form == "false" and shape == mask.shape)
    _require((build.fill_value(zeros), build.fill_value(fill)) == (0, -math.inf))
    return replace(mask, form="bias")


@rule("unsqueeze")
def unsqueeze(build: IRBuilder, shape: Shape, mask: Any, dim: int) -> Operand:
    _require(isinstance(mask, EntryMask) and shape[-2:] == mask.shape[-2:])
    return replace(mask, shape=shape)


@rule("cat")
def join(build: IRBuilder, shape: Shape, parts: Sequence[Any], dim: int = 0) -> Operand:
    _require(len(parts) == 2)
    (own, pooled), dim = parts, dim % len(parts[0].shape)
    if isinstance(pooled, Entries):
        _require(dim == 2 and own.shape == pooled.shape)
        return KeysWithEntries(shape, build.reshape(build.traced(own), own.shape[1::2]), pooled.value)
    _require(isinstance(pooled, EntryMask) and pooled.form == "bias" and dim == 3)
    _require(isinstance(own, CausalMask) and not own.entries)
    return replace(own, shape=shape, entries=pooled.visible)
