"""The pass that chooses each weight matrix's number format."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from infc.formats.weights import format_for
from infc.ir.graph import Function, Module, Op, Value, producers
from infc.ir.ops.base import OPS, Trait, has_trait
from infc.ir.ops.matmul import matrix_of
from infc.passes.options import QUANT_MIXES, PassOptions
from infc.passes.rewrite import Rewriter, nearest_origins, rewrite


def choose_formats(module: Module, options: PassOptions) -> Module:
    """Store the matrices of matmuls and token lookups packed, and dequantise them before use.

    %w = weight() : f32[64,256]           %w = weight() : packed.q5_k[64,256]
    %1 = matmul(%0, %w)              =>   %d = dequantize(%w)
                                          %1 = matmul(%0, %d)
    """
    formats = weight_formats(module, options)
    tables: dict[str, Value] = {}

    def table(rewriter: Rewriter, places: np.ndarray) -> Value:
        """Equal orders share a table, so that the matmuls of one input stay together."""
        name = f"places.{hashlib.sha256(places.tobytes()).hexdigest()[:16]}"
        if name not in tables:
            tables[name] = rewriter.new_weight(name, places.astype(np.float32))
        return tables[name]

    def pattern(rewriter: Rewriter, op: Op) -> Value | None:
        if (weight := _packable_weight(op, rewriter.producer)) is None:
            return None
        stored, chosen = options.source_formats.get(weight["tensor"], "f32"), formats[weight["name"]]
        packed = rewriter.emit("weight", **dict(weight.attributes, dtype=f"packed.{chosen}"))
        places = options.column_places.get(weight["tensor"]) if chosen == stored else None
        matrix = rewriter.emit("dequantize", packed, *([] if places is None else [table(rewriter, places)]))
        return rewriter.emit(op.kind, *op.operands[:-1], matrix, **op.attributes)

    return rewrite(module, pattern)


def packed_weights(module: Module) -> list[Op]:
    """The weight ops whose matrices are stored packed."""
    [model] = module.functions
    producer = producers(model.ops)
    return [weight for op in model.ops if (weight := _packable_weight(op, producer))]


def weight_formats(module: Module, options: PassOptions) -> dict[str, str]:
    """Each packed weight's format, by its name. A tied embedding and head are the same rows, and get one format.

    Routers keep their file's format: they are small, and a rounding there picks another expert. So do the
    small matrices that say how residual streams mix.
    """
    [model] = module.functions
    producer = producers(model.ops)
    usual, wide = QUANT_MIXES.get(options.quant or "", (options.quant, None))

    def rows_read_by(ops: Iterable[Op]) -> set[tuple[str, int]]:
        return {_rows_of(weight) for op in ops if (weight := _packable_weight(op, producer))}

    sensitive = rows_read_by(_sensitive_matmuls(model, producer) if wide else ())
    routers = rows_read_by(
        origin for op in model.ops if op.kind == "top" for origin in nearest_origins(producer, op.operands[0])
    )
    mixers = rows_read_by(
        origin
        for op in model.ops
        if op.kind == "sinkhorn"
        for origin in nearest_origins(producer, op.operands[0])
    )
    mixing = {tensor for tensor, _ in mixers}

    def chosen(weight: Op) -> str:
        stored = options.source_formats.get(weight["tensor"], "f32")
        general = None if _rows_of(weight) in routers else wide if _rows_of(weight) in sensitive else usual
        general = None if weight["tensor"] in mixing else general
        wanted = options.overrides.get(weight["tensor"]) or general or stored
        return stored if wanted == stored else format_for(wanted, weight["shape"][1]).name

    return {weight["name"]: chosen(weight) for weight in packed_weights(module)}


def _sensitive_matmuls(model: Function, producer: Mapping[Value, Op]) -> Iterator[Op]:
    """The head, and the value and down projections of the layers that llama.cpp's medium mixes widen."""

    def is_down(matmul: Op) -> bool:
        """It reads only matmuls of one input, where the others read attention or the residual stream."""
        before = nearest_origins(producer, matmul.operands[0])
        return all(op.kind == "matmul" for op in before) and len({op.operands[0] for op in before}) == 1

    values = [nearest_origins(producer, op.operands[2]) for op in model.ops if op.kind == "attention"]
    downs = [[op] for op in model.ops if op.kind == "matmul" and is_down(op)]
    experts = [[op] for op in model.ops if has_trait(op, Trait.ROUTED) and len(op.operands[0].type.shape) > 1]
    yield from nearest_origins(producer, model.results[0])
    for layers in values, downs, experts:
        # The first and last eighths, and every third layer between them.
        first, end = len(layers) // 8, 7 * len(layers) // 8
        for layer in *layers[:first], *layers[first + 2 : end : 3], *layers[end:]:
            yield from layer


def _packable_weight(op: Op, producer: Mapping[Value, Op]) -> Op | None:
    """The weight op of the checkpoint's matrix that a matmul or a token lookup reads."""
    if not OPS[op.kind].packed_form or op.attributes.get("by", "tokens") != "tokens":
        return None
    weight = producer.get(matrix_of(op))
    return weight if weight and "tensor" in weight.attributes else None


def _rows_of(weight: Op) -> tuple[str, int]:
    return weight["tensor"], weight.attributes.get("first_row", 0)
