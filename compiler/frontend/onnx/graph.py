"""An ONNX file's graph, with its tensors left in their files and checked against them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from infc.compiler.frontend.onnx.files import REMEDY, data_file, read_stripped, require_bytes
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor

_MIN_OPSET = 13
_STANDARD = "", "ai.onnx"
_TYPES = {"DOUBLE": "F64", "FLOAT": "F32", "FLOAT16": "F16", "BFLOAT16": "BF16"} | {
    f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("INT", "UINT") for bits in (2, 4, 8, 16, 32, 64)
}
BITS = {"BOOL": 8} | {name: int(name.lstrip("BFIU")) for name in _TYPES.values()}

Tensor = StoredTensor | np.ndarray


@dataclass(frozen=True, eq=False)
class OnnxNode:
    op: str
    """With its domain in front, unless it is a standard one."""
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class OnnxInput:
    name: str
    dtype: str
    shape: tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class OnnxGraph:
    inputs: tuple[OnnxInput, ...]
    """One that is among the tensors too has that for its default."""
    tensors: Mapping[str, Tensor]
    nodes: tuple[OnnxNode, ...]
    outputs: tuple[str, ...]
    opset: int


def type_name(code: int) -> str:
    """An element type's name, as safetensors would spell it."""
    name = onnx.TensorProto.DataType.Name(code)
    return _TYPES.get(name, name)


def load_graph(path: Path) -> OnnxGraph:
    try:
        model = onnx.ModelProto.FromString(read_stripped(path).model)
        opset = max((entry.version for entry in model.opset_import if entry.domain in _STANDARD), default=0)
        if opset < _MIN_OPSET:
            raise InfcError(f"{path} has opset {opset}. Export it with opset {_MIN_OPSET} or later.")
        if opset > (newest := onnx.defs.onnx_opset_version()):
            raise InfcError(
                f"{path} has opset {opset}, and the installed onnx knows those up to {newest}. Export it with an "
                "earlier opset, or upgrade onnx."
            )
        if model.graph.sparse_initializer:
            raise InfcError(f"{path} has sparse initializers. Export it with dense weights.")
        return _GraphLoader(path, opset).graph(model.graph)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise InfcError(f"{path} is damaged: {error}. {REMEDY}") from None


class _GraphLoader:
    def __init__(self, path: Path, opset: int) -> None:
        self.opset, self.locate = opset, cache(partial(data_file, path))

    def graph(self, graph: onnx.GraphProto) -> OnnxGraph:
        tensors = {tensor.name: self.tensor(tensor, tensor.name) for tensor in graph.initializer}
        nodes = []
        for node in map(self.node, graph.node):
            if node.op == "Constant":
                [name], [value] = node.outputs, node.attributes.values()
                if not isinstance(value, Tensor):
                    value = np.array(value, np.float32 if np.array(value).dtype.kind == "f" else None)
                tensors[name] = value
            else:
                nodes.append(node)
        inputs = list(map(_input, graph.input))
        outputs = tuple(value.name for value in graph.output)
        if not all(isinstance(name, str) for name in (*tensors, *outputs, *(each.name for each in inputs))):
            raise ValueError("a name is not UTF-8")
        if not outputs:
            raise ValueError("a graph has no outputs")
        return OnnxGraph(tuple(inputs), tensors, tuple(nodes), outputs, self.opset)

    def node(self, node: onnx.NodeProto) -> OnnxNode:
        attributes = {}
        for attribute in node.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            if isinstance(value, onnx.TensorProto):
                value = self.tensor(value, "".join(node.output))
            elif isinstance(value, onnx.GraphProto):
                value = self.graph(value)
            attributes[attribute.name] = tuple(value) if isinstance(value, list) else value
        if node.op_type == "Split":
            attributes["num_outputs"] = len(node.output)
        op = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
        return OnnxNode(op, node.name, tuple(node.input), tuple(node.output), attributes)

    def tensor(self, tensor: onnx.TensorProto, name: str) -> Tensor:
        dtype, shape = type_name(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ValueError(f"the tensor {name!r} has a negative size")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = self.locate(entries.get("location", ""))
        offset, length = int(entries.get("offset", 0)), -(-math.prod(shape) * BITS.get(dtype, 0) // 8)
        if offset < 0 or (dtype in BITS and int(entries.get("length", length)) != length):
            raise ValueError(f"the bytes of the tensor {name!r} do not match its shape")
        require_bytes(path, offset + length)
        return StoredTensor(name, path, offset, dtype, shape)


def _input(value: onnx.ValueInfoProto) -> OnnxInput:
    tensor = value.type.tensor_type
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    return OnnxInput(value.name, type_name(tensor.elem_type), shape)
