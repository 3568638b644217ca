"""Translations of the ops that hold quantised matrices."""

from typing import Any

import numpy as np

from infc.compiler.frontend.builder import Parameter, RuleTable, UnsupportedOp
from infc.compiler.frontend.onnx.graph import BITS
from infc.compiler.frontend.onnx.ops.initializers import BlockQuantizedMatrix
from infc.compiler.frontend.onnx.ops.rules import gather, linear, transpose
from infc.compiler.frontend.onnx.ops.symbolic import OnnxBuilder
from infc.files.safetensors import StoredTensor

RULES = RuleTable()


def _tensors(
    build: OnnxBuilder, codes: Any, scales: Any, zeros: Any
) -> tuple[StoredTensor, StoredTensor, Any]:
    tensor = build.weights.file_tensor
    return tensor(codes), tensor(scales), None if zeros is None else tensor(zeros)


def _whole_bytes(items: int, bits: int) -> int:
    return items + -items % max(1, 8 // bits)


@RULES.register("com.microsoft.MatMulNBits")
def matmul_nbits(
    build: OnnxBuilder,
    x: Any,
    codes: Any,
    scales: Any,
    zeros: Any = None,
    groups: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Any:
    if weight_prepacked:
        raise UnsupportedOp("has weights that are prepacked for one execution provider")
    if groups is not None and not np.array_equal(groups[:K], np.arange(K) // block_size):
        raise UnsupportedOp("reorders its columns with g_idx")
    count = -(-K // block_size)
    strides = count * block_size, _whole_bytes(count, bits)
    blocks = BlockQuantizedMatrix(*_tensors(build, codes, scales, zeros), (N, K), bits, block_size, *strides)
    return linear(build, x, build.weights.add(blocks), bias)


@RULES.register("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    build: OnnxBuilder,
    codes: Any,
    index: Any,
    scales: Any,
    zeros: Any = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    if len(codes.shape) != 2 or (gather_axis % 2, quantize_axis % 2) != (0, 1):
        raise UnsupportedOp("does not look up rows of a matrix that is quantised along them")
    tensors, (rows, columns) = _tensors(build, codes, scales, zeros), codes.shape
    dtype = tensors[0].dtype
    if dtype == "U8":
        columns *= 8 // bits
    else:
        bits = BITS.get(dtype, 8)
    count = -(-columns // block_size)
    strides = columns, _whole_bytes(count, bits) if dtype == "U8" else count
    blocks = BlockQuantizedMatrix(
        *tensors, (rows, columns), bits, block_size, *strides, centred=dtype in ("U8", "I4")
    )
    return gather(build, build.weights.add(blocks), index)


@RULES.register("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(
    build: OnnxBuilder,
    codes: Any,
    scales: Any,
    zeros: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    if not isinstance(codes, Parameter) or len(codes.shape) != 2 or not block_size:
        raise UnsupportedOp("is not of a weight matrix in blocks")
    tensors, by_column = _tensors(build, codes, scales, zeros), axis % 2 == 0
    rows, columns = codes.shape[::-1] if by_column else codes.shape
    dtype, strides = tensors[0].dtype, (codes.shape[1], scales.shape[-1])
    blocks = BlockQuantizedMatrix(
        *tensors, (rows, columns), BITS.get(dtype, 8), block_size, *strides, by_column, dtype[0] == "I"
    )
    matrix = build.weights.add(blocks)
    return transpose(build, matrix) if by_column else matrix
