"""Computes the nodes whose inputs are known: arithmetic on shapes, masks and positions.

The common ones are here because the reference evaluator takes a millisecond to set up each node.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from infc.compiler.frontend.builder import UnsupportedOp
from infc.compiler.frontend.onnx.graph import OnnxNode


def stand_in(shape: Sequence[int]) -> np.ndarray:
    """An array of this shape that takes no memory, for learning the shape of a view."""
    return np.broadcast_to(np.False_, tuple(shape))


def integers(values: Any) -> tuple[int, ...]:
    if not isinstance(values, np.ndarray | tuple):
        raise UnsupportedOp("has a shape or an index that depends on the text")
    return tuple(map(int, np.ravel(values)))


def _reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(integers(shape))]
    return x.reshape(sizes)


def ranges(rank: int, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> tuple[slice, ...]:
    """What a Slice takes along each axis."""
    chosen, count = [slice(None)] * rank, len(integers(starts))
    axes = range(count) if axes is None else integers(axes)
    steps = [1] * count if steps is None else integers(steps)
    for axis, start, end, step in zip(axes, integers(starts), integers(ends), steps, strict=True):
        chosen[axis] = slice(start, end, step)
    return tuple(chosen)


def _divide(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return (top - np.fmod(top, bottom)) // bottom if top.dtype.kind in "iu" else top / bottom


def _gather_nd(data: np.ndarray, indices: np.ndarray, batch_dims: int = 0) -> np.ndarray:
    if batch_dims:
        raise UnsupportedOp("has batch dimensions")
    return data[tuple(np.moveaxis(indices, -1, 0))]


def _cast(x: np.ndarray, to: int, saturate: int = 1, round_mode: bytes = b"up") -> np.ndarray:
    """Fold a Cast, whose last two attributes bear only on floats of 8 bits or fewer."""
    if onnx.TensorProto.DataType.Name(to).startswith(("FLOAT8", "FLOAT6", "FLOAT4")):
        raise UnsupportedOp(f"rounds to {onnx.TensorProto.DataType.Name(to)}")
    return x.astype(onnx.helper.tensor_dtype_to_np_dtype(to), copy=False)


def _filled(shape: np.ndarray, value: np.ndarray | None = None) -> np.ndarray:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), integers(shape))


VIEWS: dict[str, Callable[..., np.ndarray]] = {
    "Reshape": _reshape,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, integers(axes)),
    "Squeeze": lambda x, axes=(): x.squeeze(integers(axes) or None),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, integers(shape))),
}
"""The ops that keep the order of elements."""
FOLDS: dict[str, Callable[..., np.ndarray]] = {
    **VIEWS,
    "Identity": lambda x: x,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
    "Cast": _cast,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Slice": lambda x, *bounds: x[ranges(x.ndim, *bounds)],
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
    "GatherND": _gather_nd,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": _filled,
    "Range": lambda start, end, step, stash_type=1: np.arange(
        start.item(), end.item(), step.item(), dtype=start.dtype
    ),
    "ReduceSum": lambda x, axes=(), keepdims=1, noop_with_empty_axes=0: x.sum(
        integers(axes) or (() if noop_with_empty_axes else None), x.dtype, keepdims=bool(keepdims)
    ),
    "Max": lambda *parts: reduce(np.maximum, parts),
    "Min": lambda *parts: reduce(np.minimum, parts),
    "Div": _divide,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "MatMul": np.matmul,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Cos": np.cos,
    "Sin": np.sin,
    "Where": np.where,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


def fold(
    node: OnnxNode, operands: Sequence[np.ndarray | None], attributes: dict[str, Any], opset: int
) -> list[Any]:
    function = FOLDS.get(node.op) or partial(_by_reference, node, opset)
    # NumPy would take a further operand for the place to write to, and an attribute for one of its own options.
    if isinstance(function, np.ufunc) and (len(operands) != function.nin or attributes):
        raise UnsupportedOp("has the wrong number of operands, or an unknown attribute")
    with np.errstate(all="ignore"):
        results = function(*operands, **attributes)
    return [np.asarray(result) for result in (results if isinstance(results, list) else [results])]


def _by_reference(node: OnnxNode, opset: int, *operands: np.ndarray | None, **attributes: Any) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    if not onnx.defs.has(node.op) or node.op in ("Loop", "Scan") or node.op.startswith("Random"):
        raise UnsupportedOp("has no kernel")
    if unknown := attributes.keys() - {"num_outputs", *onnx.defs.get_schema(node.op, opset).attributes}:
        raise UnsupportedOp(f"has the unknown attribute {min(unknown)}")
    single = onnx.helper.make_node(node.op, node.inputs, node.outputs, **attributes)
    feeds = {name: operand for name, operand in zip(node.inputs, operands, strict=False) if name}
    return list(ReferenceEvaluator(single, opsets={"": opset}).run(None, feeds))
