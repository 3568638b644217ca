"""Names the initializers that a graph uses as weights, and describes them as weight sources."""

import math
import re
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Literal

import numpy as np

from infc.artifact.schema.sources import Encoding, WeightSource
from infc.compiler.frontend.builder import Parameter, UnsupportedOp
from infc.compiler.frontend.interface import FLOAT_FORMATS
from infc.compiler.frontend.onnx.graph import BITS, Tensor
from infc.files.safetensors import StoredTensor
from infc.formats.weights import integer_format
from infc.weights.checkpoint_reader import are_equal, tensor_ref

_SCALE_TYPES = "F32", "F16", "BF16"
_TAKEN_NAMES = re.compile(r"(constant|positions|places)\.\w+|.*(\.T|\])|__metadata__|")


@dataclass(frozen=True)
class BlockQuantizedMatrix:
    """A quantised matrix of [rows, columns]. `encodings.nbits` describes the numbers."""

    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    shape: tuple[int, int]
    bits: int
    block: int
    stride: int
    zero_stride: int
    by_column: bool = False
    centred: bool = True
    """Without zero points, whether zero is the middle code and not the lowest."""

    @property
    def format(self) -> str:
        zero_points: Literal["none", "in scale", "apart"] = "none"
        if self.zeros or not self.centred:
            zero_points = "in scale" if BITS[self.scales.dtype] == 16 else "apart"
        elif self.scales.dtype == "F16" and self.block == 32 and self.bits in (4, 8):
            return f"q{self.bits}_0"
        return integer_format(self.bits, math.gcd(self.block, 256), zero_points).name

    @property
    def parts(self) -> dict[str, StoredTensor]:
        return {"scales": self.scales} | ({"zeros": _as_bytes(self.zeros)} if self.zeros else {})

    @property
    def settings(self) -> dict[str, int]:
        return {
            "block": self.block,
            "stride": self.stride,
            "zero_stride": self.zero_stride if self.zeros else 0,
            "signed": int(self.codes.dtype.startswith("I")),
            "by_column": int(self.by_column),
        }

    def check(self) -> None:
        if self.bits not in (2, 4, 8):
            raise UnsupportedOp(f"has {self.bits}-bit weights, where 2, 4 or 8 are needed")
        if self.block <= 0 or self.block % 32:
            raise UnsupportedOp(f"has blocks of {self.block} weights, where a multiple of 32 is needed")
        if self.codes.dtype[1:] not in ("8", str(self.bits)) or self.scales.dtype not in _SCALE_TYPES:
            raise UnsupportedOp(f"has {self.codes.dtype} weights with {self.scales.dtype} scales")
        if self.zeros and self.zeros.dtype != self.codes.dtype:
            raise UnsupportedOp("has zero points that are not packed integers")
        (rows, columns), blocks = self.shape, -(-self.shape[1] // self.block)
        packed = (self.codes, self.stride, columns), (self.zeros, self.zero_stride, blocks)
        if math.prod(self.scales.shape) != rows * blocks or any(
            _as_bytes(tensor).shape[0] != -(-(count if self.by_column else rows) * stride * self.bits // 8)
            for tensor, stride, count in packed
            if tensor
        ):
            raise UnsupportedOp("has tensors whose sizes do not match its attributes")


@dataclass
class Initializers:
    """A graph's weights, for all of its traces. A `Parameter`'s name is a key of one of the two tables."""

    stored: dict[str, StoredTensor] = field(default_factory=dict)
    quantized: dict[str, BlockQuantizedMatrix] = field(default_factory=dict)
    _ties: dict[tuple[Parameter, Parameter], bool] = field(default_factory=dict)

    def operand(self, tensor: Tensor) -> Parameter | np.ndarray:
        """What an initializer stands for. Scalars, shapes and masks are read, and the rest stays in its file."""
        if isinstance(tensor, np.ndarray):
            return tensor
        size = math.prod(tensor.shape)
        if tensor.dtype in ("I64", "I32", "BOOL") or (tensor.dtype in FLOAT_FORMATS and size <= 1):
            return read(tensor)
        name = tensor.name
        while _TAKEN_NAMES.fullmatch(name) or self.stored.setdefault(name, tensor) != tensor:
            name += "'"
        return Parameter(name, tensor.shape)

    def file_tensor(self, operand: object) -> StoredTensor:
        if not isinstance(operand, Parameter) or operand.transposed or operand.name not in self.stored:
            raise UnsupportedOp("needs tensors that are raw data in the model's files")
        return replace(self.stored[operand.name], name=operand.name, shape=operand.shape)

    def is_float(self, parameter: Parameter) -> bool:
        return parameter.name in self.quantized or self.stored[parameter.name].dtype in FLOAT_FORMATS

    def values(self, parameter: Parameter) -> np.ndarray:
        if parameter.name in self.quantized:
            raise UnsupportedOp("computes with a quantised matrix")
        data = read(self.stored[parameter.name])
        return data.T if parameter.transposed else data.reshape(parameter.shape)

    def add(self, blocks: BlockQuantizedMatrix) -> Parameter:
        blocks.check()
        name = blocks.codes.name + ".dequantized"
        while name in self.stored or self.quantized.setdefault(name, blocks) != blocks:
            name += "'"
        return Parameter(name, blocks.shape)

    def are_tied(self, first: Parameter, second: Parameter) -> bool:
        """Whether two matrices are equal. Exporters write a tied embedding twice, the second time transposed."""
        if (first, second) not in self._ties:
            self._ties[first, second] = first.shape == second.shape and self._compare(first, second)
        return self._ties[first, second]

    def _compare(self, first: Parameter, second: Parameter) -> bool:
        one, other = self.quantized.get(first.name), self.quantized.get(second.name)
        if one and other:
            alike = one.format == other.format and one.settings == other.settings
            tensors = ([each.codes, *each.parts.values()] for each in (one, other))
            pairs = ([_as_bytes(tensor).map() for tensor in pair] for pair in zip(*tensors, strict=True))
            return alike and first.transposed == second.transposed and all(starmap(are_equal, pairs))
        return not (one or other) and are_equal(self.values(first), self.values(second))

    def format(self, name: str) -> str:
        blocks = self.quantized.get(name)
        return blocks.format if blocks else FLOAT_FORMATS[self.stored[name].dtype]

    def source(self, name: str) -> WeightSource:
        if not (blocks := self.quantized.get(name)):
            return WeightSource(tensor=tensor_ref(self.stored[name], with_extent=True))
        parts = {role: tensor_ref(tensor, with_extent=True) for role, tensor in blocks.parts.items()}
        encoding = Encoding(
            name="nbits", format=blocks.format, columns=blocks.shape[1], parts=parts, settings=blocks.settings
        )
        return WeightSource(tensor=tensor_ref(_as_bytes(blocks.codes), with_extent=True), encoding=encoding)


def read(tensor: StoredTensor) -> np.ndarray:
    """A tensor's numbers. A large one stays mapped, and a small one is copied, as each mapping holds a file open."""
    if BITS.get(tensor.dtype, 0) < 8:
        raise UnsupportedOp(f"computes with a tensor of {tensor.dtype}")
    if not math.prod(tensor.shape):
        return np.empty(tensor.shape, np.float32 if tensor.dtype in FLOAT_FORMATS else np.int64)
    data = replace(tensor, dtype="U8").map().view(bool) if tensor.dtype == "BOOL" else tensor.map()
    return data if data.nbytes > 1 << 16 else data.copy()


def _as_bytes(tensor: StoredTensor) -> StoredTensor:
    return replace(tensor, dtype="U8", shape=(-(-math.prod(tensor.shape) * BITS[tensor.dtype] // 8),))
