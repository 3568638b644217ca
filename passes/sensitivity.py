"""Finds what rounding harms most, by the graph's structure."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from infc.artifact.step import Chunk, Step
from infc.formats.kv_cache import CACHE_FORMATS
from infc.ir.evaluator import Evaluator
from infc.ir.graph import Function, Module, Op, Value, producers
from infc.ir.ops import ROW_OPS
from infc.passes.rewrite import backward_slice

_PROBES = 96


def sensitive_products(module: Module) -> list[Op]:
    """The head, and the value and down projections of the layers that llama.cpp's medium mixes widen."""
    [model] = module.functions
    made = producers(model.ops)

    def is_down(product: Op) -> bool:
        """It reads only products of one input, where the others read attention or the residual stream."""
        before = _origins(made, product.operands[0])
        return all(op.kind == "matmul" for op in before) and len({op.operands[0] for op in before}) == 1

    values = [_origins(made, op.operands[2]) for op in model.ops if op.kind == "attention"]
    downs = [[op] for op in model.ops if op.kind == "matmul" and is_down(op)]
    experts = [[op] for op in model.ops if op.kind == "expert_matmul" and len(op.operands[0].type.shape) > 1]
    groups = [group for layers in (values, downs, experts) for group in _in_wide_layers(layers)]
    return [op for group in (_origins(made, model.results[0]), *groups) for op in group]


def routing_products(module: Module) -> list[Op]:
    """Those whose results choose experts."""
    [model] = module.functions
    made = producers(model.ops)
    return [origin for op in model.ops if op.kind == "top" for origin in _origins(made, op.operands[0])]


def _in_wide_layers(layers: Sequence[list[Op]]) -> Iterable[list[Op]]:
    """The first and last eighths, and every third between them."""
    first, end = len(layers) // 8, 7 * len(layers) // 8
    return *layers[:first], *layers[first + 2 : end : 3], *layers[end:]


def score_error(
    module: Module, attention: Op, format: str, read: Callable[[Op], np.ndarray], context: int
) -> float:
    """Predicts the noise that keys in this format add to attention's scores, in the worst head.

    A head's channels share one scale, so a few that a bias or a norm's weight makes large drown the rest, or carry
    a large error themselves. The ops between the projections and the attention are run on noise of unit size.
    Keys with no such weights give 0.
    """
    [model] = module.functions
    made, (query, keys, *_) = producers(model.ops), attention.operands
    given = dict.fromkeys(op.result for value in (query, keys) for op in _origins(made, value))
    ops = [op for op in backward_slice(model.ops, [query, keys], given) if op.result not in given]
    if not any("tensor" in op.attributes for op in backward_slice(ops, [keys])):
        return 0.0

    def weight(op: Op) -> np.ndarray:
        return read(op) if "tensor" in op.attributes else module.constants[op["name"]]

    generator, (heads, width) = np.random.default_rng(0), keys.type.shape
    noise = [generator.standard_normal((_PROBES, *value.type.shape), np.float32) for value in given]
    positions = generator.integers(0, context, _PROBES).tolist()
    step = Step([Chunk(np.zeros(1, np.int32), position, np.empty(0, np.int32)) for position in positions])
    with np.errstate(invalid="ignore"):
        queries, exact = Evaluator(weight).call(
            Function("probe", (*given,), (*ops,), (query, keys)), noise, step
        )
        errors = (CACHE_FORMATS[format].rounded(exact) - exact).transpose(1, 2, 0)[:, None]
        scores = queries.reshape(_PROBES, heads, -1, width).transpose(1, 2, 0, 3) @ errors
        # The softmax ignores what all of a query's scores share.
        return attention["scale"] * float(np.sqrt(scores.var(-1).mean(-1).max()))


def _origins(made: Mapping[Value, Op], value: Value) -> list[Op]:
    """The nearest products, attentions and token lookups from which row ops compute a value."""
    found, seen, waiting = [], {value}, [value]
    while waiting:
        op = made[waiting.pop()]
        if op.kind in ROW_OPS and op.attributes.get("by") != "tokens":
            waiting += [operand for operand in dict.fromkeys(op.operands) if operand not in seen]
            seen.update(op.operands)
        elif op.operands:
            found.append(op)
    return found
