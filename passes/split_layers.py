from dataclasses import replace
from itertools import pairwise

from infc.errors import InfcError
from infc.ir.graph import Function, Module, Op, Value
from infc.passes.rewrite import clone, needed, token_dependent
from infc.passes.settings import Settings


def split_layers(module: Module, settings: Settings) -> Module:
    """Cut the model into the embedding, the layers and the head. Nothing fuses across a cut.

        func model() { ... }             =>   func embedding() { ... }
                                              func layer0(%0: f32[T,576]) { ... }
                                              func head(%0: f32[T,576]) { ... }

    A cut goes where one value carries everything: the last such place before each attention, and the
    last residual add after the final one. What does not depend on the text is repeated in each function.
    """
    [model] = module.functions
    dependent = token_dependent(model)
    chain = [op for op in model.ops if op.result in dependent]
    narrow = _narrow_places(chain, dependent)
    attentions = [index for index, op in enumerate(chain) if op.kind == "attend"]
    if not attentions:
        raise InfcError("This model has no attention layer, so it cannot read a prompt. Choose a decoder.")
    cuts = {max(place for place in narrow if place < attention) for attention in attentions}
    after = [place for place in narrow if place >= attentions[-1]]
    joins = [
        place for place in after if chain[place].kind == "add" and dependent.issuperset(chain[place].operands)
    ]
    cuts.add(joins[-1] if joins else after[0])

    ends = [chain[place].result for place in sorted(cuts)] + list(model.results)
    names = ["embedding", *(f"layer{index}" for index in range(len(cuts) - 1)), "head"]
    functions = []
    for name, (start, end) in zip(names, pairwise([None, *ends]), strict=True):
        assert end is not None
        given = {start: Value(start.type)} if start else {}
        ops, renamed = clone(needed(model.ops, [end], given), given)
        functions.append(Function(name, tuple(given.values()), tuple(ops), (renamed[end],)))
    return replace(module, functions=tuple(functions))


def _narrow_places(chain: list[Op], dependent: set[Value]) -> list[int]:
    """The ops after which only their own result is still needed."""
    places, live = [], {chain[-1].result}
    for index in reversed(range(len(chain))):
        if len(live) == 1:
            places.append(index)
        live.discard(chain[index].result)
        live.update(dependent.intersection(chain[index].operands))
    return places[::-1]
