from dataclasses import replace

from infc.artifact.manifest import Cache, Weight
from infc.artifact.pages import PAGE_TOKENS
from infc.ir.graph import Function, Module, walk
from infc.passes.settings import Settings
from infc.targets.placement import Footprint, place


def assign_stages(module: Module, settings: Settings) -> Module:
    """Give each function to a device. The embedding goes with the first layer, and the head with the last.

    func layer7(...) { ... }         =>   func layer7(...) <stage=1> { ... }
    """
    embedding, *others = map(_footprint, module.functions)
    counts = place([embedding + settings.draft, *others], settings.slots, settings.split)
    layers = [stage for stage, count in enumerate(counts) for _ in range(count)]
    functions = (
        replace(function, attributes={**function.attributes, "stage": stage})
        for function, stage in zip(module.functions, [0, *layers, layers[-1]], strict=True)
    )
    return replace(module, functions=tuple(functions))


def _footprint(function: Function) -> Footprint:
    weights, page_bytes = {}, 0
    for op in walk(function.ops):
        result = op.result.type
        if op.kind == "weight":
            weights[op["name"]] = Weight(format=result.weight_format, shape=result.shape, file=None).bytes
        elif op.kind == "kv_write":
            page_bytes += Cache(format=result.dtype, heads=result.shape[0], width=result.shape[1]).page_bytes
    return Footprint(weights, page_bytes // PAGE_TOKENS)
