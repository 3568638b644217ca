"""Turns a fused op into the description that the templates render.

Reshapes, slices and concatenations vanish here. Each value is asked for at an index that is affine in
the output's group and column, and a row is cut into spans wherever a concatenation changes parts.
"""

import math
from dataclasses import dataclass, replace

from infc.artifact.schema.program import RowAxis
from infc.errors import InfcError
from infc.formats.kv_cache import CACHE_FORMATS, PageLayout
from infc.formats.weights import FORMATS, round_up
from infc.ir.graph import PAGED, WINDOW, Function, Op, Type, Value, producers, runs_on_samples, walk
from infc.ir.ops import PRODUCTS, matrix_of
from infc.templates.expressions import Apply, Constant, Expression, Load, Product, Row, Span, Sum
from infc.templates.kernels import (
    Attention,
    Convolution,
    Delta,
    Embedding,
    Kernel,
    Linear,
    LinearOutput,
    PackedMatrix,
    Pointer,
    Recall,
    Routing,
    RowOutput,
    Rows,
    Sample,
)


@dataclass(frozen=True)
class _Affine:
    offset: int = 0
    group: int = 0
    column: int = 0


_Index = tuple[_Affine, ...]


class _Cut(Exception):
    """The span that is being lowered has to end after this many columns."""

    def __init__(self, width: int) -> None:
        self.width = width


def lower(function: Function, max_context: int) -> Kernel:
    """`function` holds one fused op. The kernel's pointers are its parameters, then its results."""
    [op] = function.ops
    names = {value: f"input{index}" for index, value in enumerate(function.parameters)}
    names |= {value: f"output{index}" for index, value in enumerate(function.results)}
    pointers = tuple(_pointer(name, value.type) for value, name in names.items())
    axis: RowAxis = "samples" if runs_on_samples(function) else "tokens"
    common = function.name, axis, pointers
    lowering = _Lowering(producers(walk([op])), names)
    first = op.operands[0].type
    match op.kind:
        case "linear":
            product = next(each for each in op.body if each.kind in PRODUCTS)
            (inputs, *others), matrix = product.operands, matrix_of(product).type
            prologue = lowering.prologue(inputs, FORMATS[matrix.weight_format].span)
            linear = Linear(
                *common, prologue, tuple(map(lowering.section, op.results)), matrix.shape[1], None
            )
            if product.kind == "quantized_matmul":
                return replace(linear, places=names[others[1]] if others[1:] else None)
            rows = inputs.type.size // matrix.shape[1]
            return replace(
                linear, routing=Routing(names[others[0]], product["experts"], others[0].type.size, rows)
            )
        case "rows":
            return Rows(*common, tuple(map(lowering.output, op.results)))
        case "quantized_gather" if op["by"] == "tokens":
            return Embedding(*common, FORMATS[first.weight_format], first.shape[1])
        case "paged_attention" | "rows_attention":
            attention = (op, *op.body)[-1]
            query, keys, values, *sinks = attention.operands
            return Attention(
                *common,
                queries=names[query],
                keys=names[keys],
                values=names[values],
                sinks=names[sinks[0]] if sinks else None,
                outputs=tuple(map(lowering.output, op.results[:-1])),
                cache=page_layout(keys.type),
                group=query.type.size // keys.type.size,
                max_context=max_context,
                in_window=keys.type.axis == WINDOW,
                **{name: attention[name] for name in attention.attributes.keys() - {"buffers"}},
            )
        case "convolve":
            return Convolution(*common, first.size, op.operands[1].type.shape[1])
        case "delta_rule":
            heads, key_width, width = op.operands[-1].type.shape
            return Delta(*common, heads, first.shape[0], key_width, width)
        case "recall":
            return Recall(*common, first.size)
        case "sample":
            return Sample(*common, first.size)
    raise _unsupported(f"{op.kind} that no pass could fuse")


def page_layout(cache: Type) -> PageLayout:
    return PageLayout(CACHE_FORMATS[cache.dtype], cache.shape[0], cache.shape[1])


def _pointer(name: str, type: Type) -> Pointer:
    if type.axis in PAGED:
        return Pointer(name, "bytes")
    return Pointer(name, "f32" if type.dtype == "f32" else "i32" if type.dtype == "i32" else "words")


def _unsupported(what: str) -> InfcError:
    return InfcError(f"Unsupported op: the model has a {what}. Choose a family that docs/models.md lists.")


def _flatten(index: _Index, shape: tuple[int, ...]) -> _Affine:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    terms = list(zip(index, strides, strict=True))
    return _Affine(
        sum(part.offset * stride for part, stride in terms),
        sum(part.group * stride for part, stride in terms),
        sum(part.column * stride for part, stride in terms),
    )


class _Lowering:
    def __init__(self, made: dict[Value, Op], names: dict[Value, str]) -> None:
        self.made, self.names = made, names
        self.products: list[Op] = []

    def prologue(self, inputs: Value, span: int) -> Row:
        row, width = self.row(inputs), round_up(columns := inputs.type.shape[-1], span)
        if len(inputs.type.shape) > 1:
            # Each of a token's choices is a row of its own.
            row = Row(1, columns, (Span(0, columns, Load(self.names[inputs], columns, 0, 0, 1)),))
        padding = (Span(row.width, width - row.width, Constant(0.0)),) if width > row.width else ()
        return Row(1, width, row.spans + padding)

    def section(self, result: Value) -> LinearOutput:
        self.products = []
        span, *others = self.row(result).spans
        if others:
            raise _unsupported("concatenated bias")
        matrices = list(map(matrix_of, self.products))
        packed = tuple(
            PackedMatrix(self.names[matrix], FORMATS[matrix.type.weight_format]) for matrix in matrices
        )
        return LinearOutput(self.names[result], span.width, packed, span.value)

    def output(self, result: Value) -> RowOutput:
        op = self.made[result]
        if op.kind == "top":
            return RowOutput(self.names[result], self.row(op.operands[0]), top=op["count"])
        if op.kind != "kv_write":
            return RowOutput(self.names[result], self.row(result))
        cache = page_layout(result.type), op["role"] == "keys", result.type.axis == WINDOW
        return RowOutput(self.names[result], self.row(op.operands[0]), *cache)

    def row(self, value: Value) -> Row:
        *outer, width = value.type.shape or (1,)
        if sum(size > 1 for size in outer) > 1:
            raise _unsupported("row with more than two dimensions")
        index = tuple(_Affine(group=int(size > 1)) for size in outer)
        return Row(math.prod(outer), width, self.spans(value, index))

    def spans(self, value: Value, outer: _Index) -> tuple[Span, ...]:
        """A value along its last axis."""
        if not value.type.shape:
            return (Span(0, 1, self.at(value, (), 1)),)
        spans, start, end = [], 0, value.type.shape[-1]
        while start < value.type.shape[-1]:
            try:
                spans.append(
                    Span(start, end - start, self.at(value, (*outer, _Affine(start, column=1)), end - start))
                )
                start, end = end, value.type.shape[-1]
            except _Cut as cut:
                end = start + cut.width
        return tuple(spans)

    def at(self, value: Value, index: _Index, width: int) -> Expression:
        shape = value.type.shape
        # An axis of length 1, like a missing one, stretches.
        index = tuple(part if size > 1 else _Affine() for part, size in zip(index, shape, strict=False))
        op = self.made.get(value)
        if op is None or op.kind == "gather":
            return self.load(value, _flatten(index, shape))
        match op.kind:
            case "constant":
                return Constant(op["value"])
            case "take":
                table, choices = op.operands
                place, pick = _flatten(index[1:], shape[1:]), self.load(choices, index[0])
                return replace(self.load(table, place), pick=pick, pick_stride=math.prod(shape[1:]))
            case "quantized_matmul" | "quantized_expert_matmul":
                self.products += [op] * (op not in self.products)
                return Product(self.products.index(op))
            case "reshape":
                return self.reshaped(op.operands[0], index, shape, width)
            case "slice":
                axis, part = op["axis"], index[op["axis"]]
                moved = _Affine(part.offset + op["start"], part.group, part.column)
                return self.at(op.operands[0], (*index[:axis], moved, *index[axis + 1 :]), width)
            case "concat":
                return self.part_of(op.operands, index, width)
            case "sum" | "max" if any(part.column for part in index):
                raise _unsupported("row made of sums")
            case "sum" | "max":
                return Sum(self.spans(op.operands[0], index[:-1]), op.kind == "max")
        return Apply(op.kind, tuple(self.at(operand, index, width) for operand in op.operands))

    def load(self, value: Value, place: _Affine) -> Load:
        gather = self.made.get(value)
        pointer = self.names[gather.operands[0] if gather else value]
        row_stride = value.type.size if value.type.axis else 0
        return Load(
            pointer, row_stride, place.offset, place.group, place.column, gather["by"] if gather else None
        )

    def reshaped(self, source: Value, index: _Index, shape: tuple[int, ...], width: int) -> Expression:
        op, old = self.made.get(source), source.type.shape
        if op is None or op.kind == "gather":
            return self.load(source, _flatten(index, shape))
        if len(old) == 1:
            return self.at(source, (_flatten(index, shape),), width)
        if [size for size in old if size > 1] != [size for size in shape if size > 1]:
            raise _unsupported("reshape of a computed constant")
        parts = (part for part, size in zip(index, shape, strict=True) if size > 1)
        return self.at(source, tuple(next(parts) if size > 1 else _Affine() for size in old), width)

    def part_of(self, parts: tuple[Value, ...], index: _Index, width: int) -> Expression:
        last = index[-1]
        if last.group:
            raise _unsupported("concatenation of heads")
        offset, remaining = last.offset, iter(parts)
        while offset >= (size := (part := next(remaining)).type.shape[-1]):
            offset -= size
        if last.column and offset + width > size:
            raise _Cut(size - offset)
        return self.at(part, (*index[:-1], _Affine(offset, column=last.column)), width)
