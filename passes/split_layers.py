"""The pass that cuts a model into the blocks that stages share out."""

from dataclasses import replace
from itertools import pairwise

from infc.errors import InfcError
from infc.ir.graph import TOKENS, Function, Module, Op, Value
from infc.ir.ops.base import Trait, has_trait
from infc.passes.options import PassOptions
from infc.passes.rewrite import backward_slice, clone, forward_slice


def split_layers(module: Module, options: PassOptions) -> Module:
    """Cut the model into the embedding, the layers and the head. Nothing fuses across a cut.

        func model() { ... }             =>   func embedding() { ... }
                                              func layer0(%0: f32[T,576]) { ... }
                                              func head(%0: f32[T,576]) { ... }

    A cut goes where one value carries everything: the last such place before each attention or recurrence, and the
    last residual add after the final one. So layers that share keys stay together. A value that the embedding makes
    for all layers is passed along too. What does not depend on the text is repeated in each function.
    """
    [model] = module.functions
    lookups = [op.result for op in model.ops if op.attributes.get("by") == "tokens"]
    dependent = forward_slice(model.ops, [*model.parameters, *lookups])
    chain = [op for op in model.ops if op.result in dependent]
    mixers = [index for index, op in enumerate(chain) if has_trait(op, Trait.MIXES_TOKENS)]
    if not any(op.kind == "kv_write" for op in chain):
        raise InfcError("This model has no attention layer, so it cannot read a prompt. Choose a decoder.")
    live = _live_after(chain, dependent)
    early = [value for value in live[mixers[0] - 1] if value.type.axis == TOKENS]
    cuts = max((_cuts(chain, live, mixers, carried) for carried in (None, *early)), key=len)

    names = ["embedding", *(f"layer{index}" for index in range(len(cuts) - 1)), "head"]
    functions = []
    for name, (starts, ends) in zip(names, pairwise([model.parameters, *cuts, model.results]), strict=True):
        given = {start: Value(start.type) for start in starts}
        ops, renamed = clone(backward_slice(model.ops, set(ends).difference(given), given), given)
        functions.append(
            Function(name, tuple(given.values()), tuple(ops), tuple(renamed[end] for end in ends))
        )
    return replace(module, functions=tuple(functions))


def _live_after(chain: list[Op], dependent: set[Value]) -> list[tuple[Value, ...]]:
    """For each op, the values that are still needed after it."""
    found, live = [], {chain[-1].result: None}
    for op in reversed(chain):
        found.append(tuple(live))
        live.pop(op.result, None)
        live.update(dict.fromkeys(value for value in op.operands if value in dependent))
    return found[::-1]


def _cuts(
    chain: list[Op], live: list[tuple[Value, ...]], mixers: list[int], carried: Value | None
) -> list[tuple[Value, ...]]:
    """What crosses each cut, with the carried value last."""
    bottlenecks = [place for place, values in enumerate(live) if len({*values} - {carried}) == 1]
    before = [[place for place in bottlenecks if place < mixer] for mixer in mixers]
    after = [place for place in bottlenecks if place >= mixers[-1] and len(live[place]) == 1]
    if not all(before):
        return []
    dependent = {op.result for op in chain}
    joins = [
        place for place in after if chain[place].kind == "add" and dependent.issuperset(chain[place].operands)
    ]
    # A sum of several residual streams belongs to the head.
    [residual] = {*live[before[-1][-1]]} - {carried}
    joins = [place for place in joins if chain[place].result.type.size == residual.type.size] or joins
    places = {*(each[-1] for each in before), joins[-1] if joins else after[0]}
    return [tuple(sorted(live[place], key=lambda value: value is carried)) for place in sorted(places)]
