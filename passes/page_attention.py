"""The pass that gives attention its KV caches, and chooses their formats."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from infc.artifact.step import Chunk, Step
from infc.formats.kv_cache import CACHE_FORMATS
from infc.ir.evaluator import Evaluator
from infc.ir.graph import Function, Module, Op, Value, producers
from infc.ir.ops.attention import cached_operands
from infc.passes.options import PassOptions
from infc.passes.rewrite import Rewriter, backward_slice, nearest_origins, rewrite

_MAX_SCORE_ERROR = 0.15
"""The noise that a format may add to attention's scores. Keys and queries of unit size have 0.03 in fp8."""
_PROBES = 96


def page_attention(module: Module, options: PassOptions) -> Module:
    """Keep keys and values in paged caches, so that a step holds only the new tokens.

        %3 = attention(%q, %k, %v)       =>   %0 = kv_write(%k) <cache="keys.0", format="fp8">
                                              %1 = kv_gather(%0)
                                              %2 = dequantize(%1)
                                              ... and the same for %v, giving %5
                                              %6 = attend(%q, %2, %5)

    A cache belongs to a value, so layers that share keys share their pages. A layer whose keys
    the format would harm keeps f16. A cache that is read only through windows keeps no more than the longest.
    Latent and sparse attention read their caches directly, and an indexer's keys are always f16.
    """
    attentions = [op for function in module.functions for op in function.ops if cached_operands(op)]
    read = options.read_weight if options.kv != "f16" else None
    harmed = {
        op.operands[1]
        for op in attentions
        if op.kind == "select_tokens"
        or (read and _score_error(module, op, options.kv, read, options.max_context) > _MAX_SCORE_ERROR)
    }
    caches: dict[str, dict[Value, Value]] = defaultdict(dict)
    cached = {op: {op.operands[index] for index in cached_operands(op)} for op in attentions}

    def window(attention: Op) -> dict[str, int]:
        sharers = (op for op in attentions if cached[op] & cached[attention])
        longest = max(op.attributes.get("window") or options.max_context for op in sharers)
        return {"window": longest} if longest < options.max_context and options.frees_windows else {}

    # A pattern sees new operands, so this goes by results.
    storage = {
        op.result: ("f16" if op.operands[1] in harmed else options.kv, window(op)) for op in attentions
    }

    def pattern(rewriter: Rewriter, op: Op) -> Value | None:
        if op.result not in storage:
            return None
        operands, (format, kept), is_plain = list(op.operands), storage[op.result], op.kind == "attention"
        for index, role in cached_operands(op).items():
            if (value := operands[index]) not in (written := caches[role]):
                name = f"{options.prefix}{role}.{len(written)}"
                # Pooled entries outlast the window.
                own = {} if (op.kind, index) == ("pooled_attention", 3) else kept
                written[value] = rewriter.emit("kv_write", value, cache=name, format=format, role=role, **own)
            operands[index] = written[value]
            if is_plain:
                operands[index] = rewriter.emit("dequantize", rewriter.emit("kv_gather", written[value]))
        return rewriter.emit("attend" if is_plain else op.kind, *operands, **op.attributes)

    return rewrite(module, pattern)


def _score_error(
    module: Module, attention: Op, format: str, read: Callable[[Op], np.ndarray], context: int
) -> float:
    """Predicts the noise that keys in this format add to attention's scores, in the worst head.

    A head's channels share one scale, so a few that a bias or a norm's weight makes large drown the rest, or carry
    a large error themselves. The ops between the projections and the attention are run on noise of unit size.
    Keys with no such weights give 0.
    """
    [model] = module.functions
    producer, (query, keys, *_) = producers(model.ops), attention.operands
    given = dict.fromkeys(op.result for value in (query, keys) for op in nearest_origins(producer, value))
    ops = [op for op in backward_slice(model.ops, [query, keys], given) if op.result not in given]
    if not any("tensor" in op.attributes for op in backward_slice(ops, [keys])):
        return 0.0

    def weight(op: Op) -> np.ndarray:
        return read(op) if "tensor" in op.attributes else module.constants[op["name"]]

    generator, (heads, width) = np.random.default_rng(0), keys.type.shape
    noise = [generator.standard_normal((_PROBES, *value.type.shape), np.float32) for value in given]
    positions = generator.integers(0, context, _PROBES).tolist()
    step = Step([Chunk(np.zeros(1, np.int32), position, np.empty(0, np.int32)) for position in positions])
    probe = Function("probe", (*given,), (*ops,), (query, keys))
    with np.errstate(invalid="ignore"):
        queries, exact = Evaluator(weight).call(probe, noise, step)
        errors = (CACHE_FORMATS[format].rounded(exact) - exact).transpose(1, 2, 0)[:, None]
        scores = queries.reshape(_PROBES, heads, -1, width).transpose(1, 2, 0, 3) @ errors
        # The softmax ignores what all of a query's scores share.
        return attention["scale"] * float(np.sqrt(scores.var(-1).mean(-1).max()))
