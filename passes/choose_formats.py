import hashlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from infc.formats.weights import format_for
from infc.ir.graph import Module, Op, Value, producers
from infc.passes.options import QUANT_MIXES, PassOptions
from infc.passes.rewrite import Rewriter, rewrite
from infc.passes.sensitivity import routing_products, sensitive_products


def choose_formats(module: Module, settings: PassOptions) -> Module:
    """Store the matrices of products and token lookups packed, and dequantise them before use.

    %w = weight() : f32[64,256]           %w = weight() : packed.q5_k[64,256]
    %1 = matmul(%0, %w)              =>   %d = dequantize(%w)
                                          %1 = matmul(%0, %d)
    """
    constants, formats = dict(module.constants), weight_formats(module, settings)

    def table(rewriter: Rewriter, places: np.ndarray) -> Value:
        """Equal orders share a table, so that the products of one input stay together."""
        name = f"places.{hashlib.sha256(places.tobytes()).hexdigest()[:16]}"
        constants[name] = places.astype(np.float32)
        if name not in tables:
            tables[name] = rewriter.emit("weight", name=name, dtype="f32", shape=places.shape)
        return tables[name]

    def rule(rewriter: Rewriter, op: Op) -> Value | None:
        if (weight := _matrix(op, rewriter.made)) is None:
            return None
        stored, chosen = settings.source_formats.get(weight["tensor"], "f32"), formats[weight["name"]]
        packed = rewriter.emit("weight", **weight.with_attributes(dtype=f"packed.{chosen}").attributes)
        places = settings.column_places.get(weight["tensor"]) if chosen == stored else None
        matrix = rewriter.emit("dequantize", packed, *([] if places is None else [table(rewriter, places)]))
        return rewriter.emit(op.kind, *op.operands[:-1], matrix, **op.attributes)

    tables: dict[str, Value] = {}
    return replace(rewrite(module, rule), constants=constants)


def packed_weights(module: Module) -> list[Op]:
    """The weights that are stored packed."""
    [model] = module.functions
    made = producers(model.ops)
    return [weight for op in model.ops if (weight := _matrix(op, made))]


def weight_formats(module: Module, settings: PassOptions) -> dict[str, str]:
    """By name. Weights that are the same part of one tensor, as a tied embedding and head are, have one format.

    Routers keep their file's format: they are small, and a rounding there picks another expert.
    """
    usual, wide = QUANT_MIXES.get(settings.quant or "", (settings.quant, None))
    made = producers(module.functions[0].ops)
    products = sensitive_products(module) if wide else ()
    sensitive, routers = (
        {_part(weight) for op in each if (weight := _matrix(op, made))}
        for each in (products, routing_products(module))
    )

    def chosen(weight: Op) -> str:
        stored = settings.source_formats.get(weight["tensor"], "f32")
        general = None if _part(weight) in routers else wide if _part(weight) in sensitive else usual
        wanted = settings.overrides.get(weight["tensor"]) or general
        return stored if wanted in (None, stored) else format_for(str(wanted), weight["shape"][1]).name

    return {weight["name"]: chosen(weight) for weight in packed_weights(module)}


def _matrix(op: Op, made: Mapping[Value, Op]) -> Op | None:
    if op.kind not in ("matmul", "expert_matmul") and op.attributes.get("by") != "tokens":
        return None
    weight = made.get(op.operands[-1])
    return weight if weight and weight.kind == "weight" and "tensor" in weight.attributes else None


def _part(weight: Op) -> tuple[str, int]:
    return weight["tensor"], weight.attributes.get("first_row", 0)
