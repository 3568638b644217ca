"""The ops that move, repeat or fill a token's numbers, and compute nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from infc.compiler.frontend.builder import (
    MIXES_TOKENS,
    IRBuilder,
    Operand,
    Parameter,
    PartialValue,
    RuleTable,
    Shape,
    TokenIds,
    TracedTensor,
    UnsupportedOp,
)
from infc.compiler.frontend.rearranged import Rearranged, with_common_sources

RULES = RuleTable()
rule = RULES.register


@dataclass(frozen=True)
class MultiAxisPositions(PartialValue):
    """Copies of the positions, as models that also take images have one for each axis."""

    problem = "computes with several kinds of position"


@dataclass(frozen=True)
class PaddedConvolution(PartialValue):
    """A causal convolution, before the outputs past the last token are cut off."""

    unpadded: Operand
    problem = MIXES_TOKENS


@dataclass(frozen=True)
class FusedGateUp(PartialValue):
    """The products with an expert's gate and up matrices, which the model's code treats as one tensor."""

    parts: tuple[tuple[range, TracedTensor], ...]
    problem = "does not take the experts' gate and up products apart"


@rule("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "alias", "detach", "clone", "lift_fresh")
def view(build: IRBuilder, shape: Shape, operand: Operand, *unused: object, **options: object) -> Operand:
    if isinstance(operand, Parameter) and operand.shape == shape:
        return operand
    if isinstance(operand, MultiAxisPositions) or build.is_positions(operand):
        return _positions(build, shape)
    viewed = operand if isinstance(operand, TokenIds | Rearranged) else build.traced(operand)
    build.check_view(viewed.shape, shape)
    if isinstance(viewed, Rearranged):
        return viewed.moved(shape, lambda places: places.reshape(build.one_token(shape)))
    return replace(viewed, shape=shape)


@rule("expand")
def expand(build: IRBuilder, shape: Shape, operand: Any, *unused: object, **options: object) -> Operand:
    is_positions = isinstance(operand, MultiAxisPositions) or build.is_positions(operand)
    if is_positions or math.prod(operand.shape) == math.prod(shape):
        return view(build, shape, operand)
    return build.expanded(operand, _one_token_axis(build, shape))


def _positions(build: IRBuilder, shape: Shape) -> Operand:
    if shape.count(build.tokens) != 1:
        raise UnsupportedOp(MIXES_TOKENS)
    return MultiAxisPositions(shape) if build.row_shape(shape) else TracedTensor(build.positions, shape)


def _one_token_axis(build: IRBuilder, shape: Shape) -> Shape:
    """Refuse a shape that has pairs of tokens."""
    if shape.count(build.tokens) > 1:
        raise UnsupportedOp(MIXES_TOKENS)
    return shape


def _within_rows(build: IRBuilder, operand: Operand, *axes: int) -> Rearranged:
    """The operand, for a view that works along these axes."""
    source = build.rearranged(operand)
    if any(source.shape[axis] == build.tokens for axis in axes):
        raise UnsupportedOp(MIXES_TOKENS)
    return source


@rule("permute")
def permute(build: IRBuilder, shape: Shape, operand: Operand, order: Sequence[int]) -> Operand:
    order = [axis % len(shape) for axis in order]
    if isinstance(operand, Parameter) and order == [1, 0]:
        return Parameter(operand.name, shape, not operand.transposed)
    moved = [axis for axis, size in zip(order, shape, strict=True) if size not in (1, build.tokens)]
    if moved != sorted(moved) or isinstance(operand, Rearranged):
        return build.rearranged(operand).moved(shape, lambda places: places.transpose(order))
    return TracedTensor(build.traced(operand).value, shape)


@rule("transpose", "t")
def transpose(build: IRBuilder, shape: Shape, operand: Operand, first: int = 0, second: int = -1) -> Operand:
    order = list(range(len(shape)))
    order[first], order[second] = order[second], order[first]
    return permute(build, shape, operand, order)


@rule("slice")
def slice_(
    build: IRBuilder,
    shape: Shape,
    operand: Any,
    axis: int = 0,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
) -> Operand:
    if operand.shape == shape:
        return operand
    axis %= len(shape)
    taken = range(operand.shape[axis])[start:stop:step]
    match operand:
        case MultiAxisPositions():
            return _positions(build, shape)
        case PaddedConvolution(unpadded=unpadded) if taken == range(build.tokens) and axis == len(shape) - 1:
            return unpadded
        case FusedGateUp() if axis == len(shape) - 1 and taken in dict(operand.parts):
            return dict(operand.parts)[taken]
    if build.tokens in (operand.shape[axis], shape[axis]):
        raise UnsupportedOp(MIXES_TOKENS)
    if not shape[axis]:
        return np.empty(shape)
    if step != 1 or isinstance(operand, Rearranged) or len(build.row_shape(operand.shape)) > 2:
        return build.rearranged(operand).moved(shape, lambda places: places.take(taken, axis))
    traced = build.traced(operand)
    whole = build.reshape(traced, build.row_shape(traced.shape))
    inner_axis = len(build.row_shape(traced.shape[:axis]))
    part = build.emit("slice", whole, axis=inner_axis, start=taken.start, stop=taken.stop)
    return TracedTensor(part, shape)


@rule("select")
def select(build: IRBuilder, shape: Shape, operand: Any, axis: int, index: int) -> Operand:
    axis %= len(operand.shape)
    index, kept = index % operand.shape[axis], (*shape[:axis], 1, *shape[axis:])
    return view(build, shape, slice_(build, kept, operand, axis, index, index + 1))


@rule("unbind")
def unbind(build: IRBuilder, shapes: list[Shape], operand: Operand, dim: int = 0) -> list[Operand]:
    return [select(build, shape, operand, dim, index) for index, shape in enumerate(shapes)]


@rule("split", "split_with_sizes")
def split(
    build: IRBuilder, shapes: list[Shape], operand: Operand, sizes: object, dim: int = 0
) -> list[Operand]:
    bounds = pairwise(accumulate((shape[dim] for shape in shapes), initial=0))
    return [slice_(build, shape, operand, dim, *each) for shape, each in zip(shapes, bounds, strict=True)]


@rule("cat")
def cat(build: IRBuilder, shape: Shape, parts: Sequence[Any], dim: int = 0) -> Operand:
    parts = [part for part in parts if math.prod(part.shape)]
    if len(parts) == 1:
        return parts[0]
    is_last = len(shape) == len(parts[0].shape) and not build.row_shape(shape[dim:][1:])
    if (
        is_last
        and len(build.row_shape(shape)) <= 2
        and not any(isinstance(each, Rearranged) for each in parts)
    ):
        joined = build.emit("concat", *(build.rows(part, dim) for part in parts))
        if len(parts) == 2 and all(map(build.is_topk_indices, parts)) and _excludes(build, *parts):
            build.topk_indices.add(joined)
        return TracedTensor(joined, shape)
    sources, places = with_common_sources([_within_rows(build, part, dim) for part in parts])
    return Rearranged(sources, np.concatenate(places, dim), shape)


def _excludes(build: IRBuilder, first: TracedTensor, second: TracedTensor) -> bool:
    """Whether a second choice is among scores from which the first was struck, so that the two differ."""
    scores = build.producers[second.value].operands[0]
    struck = build.match(scores, "scatter")
    return bool(
        struck and struck.operands[1] is first.value and build.constant(struck.operands[2]) == -math.inf
    )


@rule("stack")
def stack(build: IRBuilder, shape: Shape, parts: Sequence[Operand], dim: int = 0) -> Operand:
    sources, places = with_common_sources([build.rearranged(part) for part in parts])
    return Rearranged(sources, np.stack(places, dim), _one_token_axis(build, shape))


@rule("repeat")
def repeat(build: IRBuilder, shape: Shape, operand: Any, times: Sequence[int]) -> Operand:
    own = [axis - len(times) for axis, count in enumerate(times) if count > 1]
    source = _within_rows(build, operand, *(axis for axis in own if -axis <= len(operand.shape)))
    repeated = source.moved(shape, lambda places: np.tile(places, build.one_token(tuple(times))))
    if repeated.places.shape != build.one_token(_one_token_axis(build, shape)):
        raise UnsupportedOp("merges the token axis with another")
    return repeated


@rule("repeat_interleave")
def repeat_interleave(
    build: IRBuilder, shape: Shape, x: Any, times: object = None, dim: int | None = None, **unused: object
) -> Operand:
    if not isinstance(times, int) or dim is None:
        raise UnsupportedOp("does not repeat each number along one dimension equally often")
    return _within_rows(build, x, dim).moved(shape, lambda places: places.repeat(times, dim))


@rule("flip")
def flip(build: IRBuilder, shape: Shape, x: Operand, dims: Sequence[int]) -> Operand:
    return _within_rows(build, x, *dims).moved(shape, lambda places: np.flip(places, tuple(dims)))


@rule("roll")
def roll(build: IRBuilder, shape: Shape, x: Operand, shifts: Sequence[int], dims: Sequence[int]) -> Operand:
    return _within_rows(build, x, *dims).moved(shape, lambda places: np.roll(places, shifts, tuple(dims)))


@rule("constant_pad_nd")
def pad(build: IRBuilder, shape: Shape, x: Any, widths: Sequence[int], value: float = 0) -> Operand:
    pairs = [(0, 0)] * (len(x.shape) - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[
        ::-1
    ]
    source = _within_rows(build, x, *(axis for axis, pair in enumerate(pairs) if any(pair)))
    if min(widths, default=0) < 0:
        raise UnsupportedOp("pads by a negative width")
    sources, (inner, outer) = with_common_sources([source, build.filled((), value)])
    return Rearranged(sources, np.pad(inner, pairs, constant_values=int(outer)), shape)


@rule("copy", "fill")
def copy(build: IRBuilder, shape: Shape, target: Operand, source: Operand, *unused: object) -> Operand:
    return build.expanded(source, shape)


def _fill_rule(value: float | None, place: int = 0) -> Any:
    """The rule of an op that fills a tensor with a fixed value, or with its argument at some place."""

    def fill(build: IRBuilder, shape: Shape, *arguments: Any, **unused: object) -> Operand:
        return build.filled(shape, arguments[place] if value is None else value)

    return fill


FILLS = dict.fromkeys(
    ["empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros", "zero"], _fill_rule(0)
)
FILLS |= dict.fromkeys(["ones", "ones_like", "new_ones"], _fill_rule(1))
FILLS |= {"full": _fill_rule(None, 1), "full_like": _fill_rule(None, 1), "new_full": _fill_rule(None, 2)}
"""These take only a shape from the tensors that they are given."""
RULES.update(FILLS)
