"""Weights that no one tensor of a checkpoint holds as it is: joined, divided, transposed, or stacked by head."""

from collections.abc import Callable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping

from infc.artifact.schema.sources import Concatenate, Slice, Stack, Transpose, WeightSource
from infc.compiler.frontend.builder import HeadStack, Shape
from infc.compiler.frontend.huggingface.quantization import FoundWeight, Tensors
from infc.compiler.frontend.interface import FLOAT_FORMATS


def find_converted(
    model: Any, stored: Tensors, plain: Callable[[list[str], Shape], FoundWeight], name: str, shape: Shape
) -> FoundWeight | None:
    """Find a parameter that transformers converts as it loads. `plain` finds a tensor of floats by its shape."""
    for converter in get_model_conversion_mapping(model):
        target = next((each for each in converter.target_patterns if each in name), None)
        if not target or len(operations := getattr(converter, "operations", [])) != 1:
            continue
        sources = [name.replace(target, pattern.replace("\\.", ".")) for pattern in converter.source_patterns]
        if attribute := getattr(operations[0], "num_shards_attribute", None):
            shards = range(getattr(model.config, attribute))
            sources = [sources[0].replace("*", str(shard)) for shard in shards]
        if not all(each in stored and stored[each].shape for each in sources):
            continue
        counts = [stored[each].shape[0] for each in sources]
        match type(operations[0]).__name__, getattr(operations[0], "dim", 0):
            case "Concatenate", 0 if sum(counts) == shape[0] and len(shape) > 1:
                parts = [
                    plain([each], (count, *shape[1:])) for each, count in zip(sources, counts, strict=True)
                ]
                format, *others = {part.format for part in parts}
                return FoundWeight(
                    "f32" if others else format, _joined([part.source for part in parts], counts)
                )
            case "Split" | "Chunk", 0:
                targets = converter.target_patterns
                counts = [len(model.get_parameter(name.replace(target, each))) for each in targets]
                format, source, _ = plain(sources, (sum(counts), *shape[1:]))
                return FoundWeight(format, source.then(Slice(start=sum(counts[: targets.index(target)]))))
            case "Transpose", _ if len(shape) == 2 and not getattr(operations[0], "check_dims", False):
                format, source, _ = plain(sources, shape[::-1])
                return FoundWeight(format, source.then(Transpose()))
    return None


def _joined(sources: list[WeightSource], counts: list[int]) -> WeightSource:
    """A table may have hundreds of shards, so they are joined in halves."""
    if not (half := len(sources) // 2):
        return sources[0]
    second = _joined(sources[half:], counts[half:])
    return _joined(sources[:half], counts[:half]).then(Concatenate(rows=sum(counts[:half]), other=second))


def head_format(stack: HeadStack, whole: str) -> str:
    """Quantised blocks cannot be transposed, so those matrices are kept as floats."""
    return "f16" if stack.transposed and whole not in FLOAT_FORMATS.values() else whole


def stacked_by_head(stack: HeadStack, whole: FoundWeight) -> FoundWeight:
    starts = range(stack.rows.start, stack.heads * stack.rows_per_head, stack.rows_per_head)
    parts = [whole.source.then(Slice(start=start)) for start in starts]
    first, *others = [part.then(Transpose()) for part in parts] if stack.transposed else parts
    joined = Stack(rows=stack.columns if stack.transposed else len(stack.rows), others=tuple(others))
    # A stack has no table for columns in act-order.
    return FoundWeight(
        head_format(stack, whole.format) if whole.column_places is None else "f16", first.then(joined)
    )
