"""Describes how modules are quantised, in the same terms for every library, and checks their tensors against that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from infc.artifact.schema.sources import Encoding, Transpose, WeightSource
from infc.compiler.frontend.config_files import pattern_matches
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor
from infc.formats.weights import FORMATS, QuantizedFormat, integer_format, packed_bytes
from infc.weights.checkpoint_reader import CheckpointReader, sorted_positions, tensor_ref
from infc.weights.encodings import has_zero_points

QUANT_REMEDY = "Compile a GGUF, AWQ, GPTQ, FP8 or NVFP4 copy of the model, or the original with --quant q4_k."
Role = Literal["linear", "head", "embedding"]
Tensors = Mapping[str, StoredTensor]
_BLOCKS = 256, 128, 64, 32
ACTIVATION_SCALES = frozenset(
    f"{value}_{what}"
    for value in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for what in ("scale", "zero_point", "global_scale", "scale_ub")
) | {"k_bias", "v_bias"}
"""The tensors that round activations and the KV cache, which are no part of the weights."""
_QUANTIZED_NAMES = "qweight", "weight_packed", "weight_scale", "weight_scale_inv"
_FLOATS = "F32", "F16", "BF16"
_REMEDY = "Use the config that came with these weights, or another copy of the model."


@dataclass(frozen=True)
class QuantScheme:
    """How one matrix is quantised and packed."""

    kind: Literal["gptq", "awq", "integers", "fp8", "nvfp4", "mxfp4"]
    bits: int
    group: int = 0
    """The inputs that share a scale, or 0 for all."""
    band: int = 1
    """The outputs that share a scale, or 0 for all."""
    symmetric: bool = True
    less_one: bool = False
    """Whether zero points are stored less one, as in GPTQ's first format."""

    @property
    def by_input(self) -> bool:
        """Whether its tensors have a row for each input."""
        return self.kind in ("gptq", "awq")

    @property
    def unsupported(self) -> str | None:
        """The feature of this scheme that no weight format holds, if there is one."""
        if self.bits not in {"awq": (4,)}.get(self.kind, (2, 3, 4, 8)):
            return f"{self.bits}-bit weights"
        if not self.symmetric and self.kind in ("fp8", "nvfp4", "mxfp4"):
            return "zero points for floats"
        if self.kind in ("nvfp4", "mxfp4"):
            fits = (self.group, self.band) == (16 if self.kind == "nvfp4" else 32, 1)
        else:
            fits = self.group % (128 if self.kind == "fp8" else 32) == 0
        return None if fits else f"{self.bits}-bit weights in groups of {self.group or 'whole rows'}"

    def format(self, columns: int, scale_type: str) -> str:
        """The smallest weight format that holds a matrix exactly."""
        if self.kind in FORMATS:
            return self.kind
        zero_points: Literal["apart", "in scale"] = "apart" if scale_type == "F32" else "in scale"
        blocks = [block for block in _BLOCKS if self.group % block == 0 or self.group >= columns]
        holders = [
            integer_format(self.bits, block, "none" if self.symmetric else zero_points) for block in blocks
        ]
        plain = FORMATS.get(f"q{self.bits}_0")
        fits_plain = self.symmetric and scale_type == "F16" and columns % 32 == 0
        if fits_plain and isinstance(plain, QuantizedFormat):
            holders.append(plain)
        return min(holders, key=lambda format: packed_bytes(format, 1, columns)).name


FP8_BY_TENSOR = QuantScheme("fp8", 8, 0, 0)


@dataclass(frozen=True)
class SchemeRule:
    pattern: str
    """A regular expression for the start of a module's name."""
    scheme: QuantScheme | None
    roles: tuple[Role, ...] = ("linear", "head", "embedding")


@dataclass(frozen=True)
class QuantizationConfig:
    file: Path
    rules: tuple[SchemeRule, ...]
    """The first that matches a module decides, and a module that none matches is not quantised."""

    def declared(self, module: str, role: Role) -> QuantScheme | None:
        """The scheme that the config gives a module."""
        rules = (rule for rule in self.rules if role in rule.roles)
        return next((rule.scheme for rule in rules if pattern_matches(rule.pattern, module, self.file)), None)


@dataclass(frozen=True)
class MatrixModule:
    """A module that holds a matrix."""

    name: str
    role: Role
    outputs: int
    inputs: int
    transposed: bool = False
    """Whether its parameter is [inputs, outputs]."""
    has_bias: bool = False


class FoundWeight(NamedTuple):
    format: str
    """The weight format that holds it exactly."""
    source: WeightSource
    column_places: np.ndarray | None = None
    """For act-order weights, where each column goes when the columns of each group are put together."""


def is_quantized(tensors: Tensors) -> bool:
    """Whether a module's tensors, by the last words of their names, hold a quantised matrix."""
    return not tensors.keys().isdisjoint(_QUANTIZED_NAMES)


class _SchemeMismatch(InfcError):
    """The tensors are not those of a scheme."""


class _MatchedTensors:
    """A module's tensors as one scheme reads them: `codes`, and the parts of its encoding."""

    def __init__(self, scheme: QuantScheme, module: MatrixModule, tensors: Tensors) -> None:
        self.scheme, self._module, self.left = scheme, module, dict(tensors)
        self.found: dict[str, StoredTensor] = {}
        self.outputs, self.inputs = module.outputs, module.inputs
        if scheme.by_input and module.role == "embedding":
            self.outputs, self.inputs = self.inputs, self.outputs
        self.group, self.band = scheme.group or self.inputs, scheme.band or self.outputs
        self._groups, self._bands = -(-self.inputs // self.group), -(-self.outputs // self.band)
        if scheme.by_input:
            self._take_by_input()
        elif scheme.kind in ("nvfp4", "mxfp4"):
            self._take_fp4()
        else:
            self._take_by_output()
        if scheme.kind in ("gptq", "awq", "integers") and {"g_idx", "weight_g_idx"} & self.left.keys():
            self._take("g_idx", "g_idx weight_g_idx", ("I32", "I64"), (self.inputs,))

    def _words(self, count: int) -> int:
        return -(-count * self.scheme.bits // 32)

    def _take(self, part: str, names: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
        """Claim and check a part's tensor. `names` lists the libraries' names for it, with spaces between."""
        name = next((name for name in names.split() if name in self.left), None)
        if name is None:
            lack = f"The checkpoint lacks the tensor {self._module.name}.{names.split()[0]}"
            # A symmetric scheme would fit what is left, and be wrong.
            raise InfcError(f"{lack}. {_REMEDY}") if part == "zeros" else _SchemeMismatch(lack)
        tensor = self.found[part] = self.left.pop(name)
        if tensor.dtype not in dtypes or tensor.shape not in shapes:
            raise _SchemeMismatch(
                f"In {tensor.path}, {tensor.name} is {tensor.dtype} {list(tensor.shape)}, where "
                f"{' or '.join(dtypes)} {list(shapes[0])} was expected"
            )

    def _take_by_input(self) -> None:
        outputs, inputs, is_gptq = self.outputs, self.inputs, self.scheme.kind == "gptq"
        shape = (self._words(inputs), outputs) if is_gptq else (inputs, self._words(outputs))
        self._take("codes", "qweight", ("I32",), shape)
        self._take("scales", "scales", _FLOATS, (self._groups, outputs))
        self._take("zeros", "qzeros", ("I32",), (self._groups, self._words(outputs)))

    def _take_fp4(self) -> None:
        self._take("codes", "weight_packed weight", ("U8", "I8"), (self.outputs, -(-self.inputs // 2)))
        dtypes = ("F8_E4M3",) if self.scheme.kind == "nvfp4" else ("U8", "F8_E8M0")
        self._take("scales", "weight_scale weight_scale_inv", dtypes, (self.outputs, self._groups))
        if self.scheme.kind == "nvfp4":
            name = "weight_global_scale" if self.found["codes"].name.endswith("packed") else "weight_scale_2"
            self._take("global", name, ("F32",), (1,), ())

    def _take_by_output(self) -> None:
        bands, groups, is_fp8 = self._bands, self._groups, self.scheme.kind == "fp8"
        if "weight_packed" in self.left and not is_fp8:
            self._take("codes", "weight_packed", ("I32",), (self.outputs, self._words(self.inputs)))
        else:
            self._take("codes", "weight", ("F8_E4M3" if is_fp8 else "I8",), (self.outputs, self.inputs))
        grids: list[tuple[int, ...]] = [(bands, groups), (bands, 1, groups, 1)]
        grids += [(bands,)] * (groups == 1) + [()] * (bands == groups == 1)
        self._take("scales", "weight_scale weight_scale_inv", _FLOATS + ("F8_E8M0", "U8") * is_fp8, *grids)
        if self.scheme.symmetric:
            return
        if (zeros := self.left.get("weight_zero_point")) and zeros.dtype == "I32":
            self._take("zeros", "weight_zero_point", ("I32",), (self._words(bands), groups))
        else:
            self._take("zeros", "weight_zero_point", ("I8",), *grids)


def find_quantized(
    module: MatrixModule, tensors: Tensors, quantization: QuantizationConfig, reader: CheckpointReader
) -> FoundWeight:
    """Describe a quantised module's matrix, by the first of the config's schemes that fits its tensors."""
    parts = _match_scheme(module, tensors, quantization)
    _check_left(module, parts.left, reader)
    scheme, found = parts.scheme, parts.found
    codes, refs = found.pop("codes"), {part: tensor_ref(tensor) for part, tensor in found.items()}
    settings = {"bits": scheme.bits, "group": parts.group, "band": parts.band}
    settings |= {"less_one": 1} if scheme.less_one else {}
    settings |= {"divides": 1} if "global" in found and found["global"].name.endswith("global_scale") else {}
    order = _column_places(found["g_idx"], parts.group, reader) if "g_idx" in found else None
    groups = refs.pop("g_idx", None)

    def source(name: str, format: str | None, groups_as: str) -> WeightSource:
        named = refs | ({groups_as: groups} if groups and order is not None else {})
        encoding = Encoding(name=name, format=format, columns=module.inputs, parts=named, settings=settings)
        transforms = (Transpose(),) * module.transposed
        return WeightSource(tensor=tensor_ref(codes), encoding=encoding, transforms=transforms)

    if module.role == "embedding" and scheme.kind == "gptq":
        # Its library rounds the products to the scales' type too.
        return FoundWeight(found["scales"].dtype.lower(), source("gptq_embedding", None, "groups"))
    if module.role == "embedding" and (scheme.by_input or order is not None):
        how = "packed for AWQ" if scheme.by_input else "in act-order"
        raise InfcError(
            f"In {codes.path}, the embedding {codes.name} is {how}, which infc does not read. {QUANT_REMEDY}"
        )
    if scheme.by_input and scheme.symmetric:
        zeros, centre = reader.array(refs["zeros"]), 1 << scheme.bits - 1
        if has_zero_points(zeros, settings, parts.outputs, centre + (1 if scheme.less_one else -1)):
            raise InfcError(
                f"{quantization.file} says that the weights are symmetric, but every zero point of {codes.name} is "
                "off centre by one. Mend the format that it names: gptq stores them less one, and gptq_v2 does not."
            )
        scheme = replace(scheme, symmetric=has_zero_points(zeros, settings, parts.outputs, centre))
    format = scheme.format(parts.inputs, found["scales"].dtype)
    return FoundWeight(format, source("fp4" if "fp4" in scheme.kind else scheme.kind, format, "g_idx"), order)


def _match_scheme(module: MatrixModule, tensors: Tensors, config: QuantizationConfig) -> _MatchedTensors:
    """Try every scheme, the declared one first. Libraries' patterns differ by release, so the tensors decide."""
    schemes = config.declared(module.name, module.role), *(rule.scheme for rule in config.rules)
    mismatches = []
    for scheme in filter(None, dict.fromkeys(schemes)):
        try:
            return _MatchedTensors(scheme, module, tensors)
        except _SchemeMismatch as mismatch:
            mismatches.append(f"{mismatch} for the settings in {config.file}. {_REMEDY}")
    unexplained = f"{module.name} is quantised, but {config.file} does not say how. {_REMEDY}"
    raise InfcError(mismatches[0] if mismatches else unexplained)


def _check_left(module: MatrixModule, tensors: Tensors, reader: CheckpointReader) -> None:
    """Refuse the module's other tensors, since they may change its arithmetic."""
    for name, tensor in tensors.items():
        if name in ACTIVATION_SCALES or name == "weight_shape" or (name == "bias" and module.has_bias):
            continue
        # Old releases of AutoGPTQ and compressed-tensors write zeros where a module has none of these.
        if name not in ("bias", "weight_zero_point") or reader.fetch(tensor).any():
            raise InfcError(
                f"{tensor.path} has the tensor {tensor.name}, which infc cannot apply. {QUANT_REMEDY}"
            )


def _column_places(tensor: StoredTensor, group: int, reader: CheckpointReader) -> np.ndarray | None:
    """Read a `g_idx`. None for columns that are in order already, which compressed-tensors marks with -1."""
    groups = reader.fetch(tensor)
    in_order = np.arange(len(groups)) // group
    if np.array_equal(groups, in_order) or (tensor.name.endswith("weight_g_idx") and (groups == -1).all()):
        return None
    if not np.array_equal(np.sort(groups), in_order):
        fault = f"groups that are not of {group} columns each"
        if groups.min() < 0 or groups.max() > in_order[-1]:
            fault = f"a group outside 0 to {in_order[-1]}"
        raise InfcError(f"In {tensor.path}, {tensor.name} has {fault}. {_REMEDY}")
    return sorted_positions(groups)
