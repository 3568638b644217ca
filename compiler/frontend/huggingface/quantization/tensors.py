"""Checks a quantised module's tensors against its scheme, and writes the recipe that repacks them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from infc.artifact.schema.sources import TensorRef, WeightSource
from infc.compiler.frontend.huggingface.quantization.schemes import (
    QUANTIZATION_REMEDY,
    QuantizationConfig,
    QuantizationScheme,
    Role,
)
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor
from infc.weights.checkpoint_reader import CheckpointReader, column_places
from infc.weights.encodings.safetensors import has_zero_points

ACTIVATION_SCALES = frozenset(
    f"{value}_{what}"
    for value in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for what in ("scale", "zero_point", "global_scale", "scale_ub")
) | {"k_bias", "v_bias"}
"""They round activations and the KV cache, and are no part of the weights."""
_SIGNS = "qweight", "weight_packed", "weight_scale", "weight_scale_inv"
_FLOATS = "F32", "F16", "BF16"
_REMEDY = "Use the config that came with these weights, or another copy of the model."


@dataclass(frozen=True)
class MatrixModule:
    """A module that holds a matrix."""

    name: str
    role: Role
    outputs: int
    inputs: int
    transposed: bool
    """Whether its parameter is [inputs, outputs]."""
    has_bias: bool


@dataclass(frozen=True)
class Repacked:
    format: str
    recipe: WeightSource
    column_places: np.ndarray | None = None


def as_stored(floats: StoredTensor) -> Repacked:
    format = "f32" if floats.dtype == "F64" else floats.dtype.lower()
    return Repacked(format, WeightSource(file=floats.path.name, tensor=floats.name))


def is_quantized(tensors: Mapping[str, StoredTensor]) -> bool:
    """A module's tensors go by the last words of their names, here and below."""
    return any(sign in tensors for sign in _SIGNS)


class _Misfit(InfcError):
    """The tensors are not those of a scheme."""


class _Parts:
    """A module's tensors as one scheme reads them: `codes`, and the parts of its encoding."""

    def __init__(
        self, scheme: QuantizationScheme, layer: MatrixModule, tensors: Mapping[str, StoredTensor]
    ) -> None:
        self.scheme, self._layer, self.left = scheme, layer, dict(tensors)
        self.found: dict[str, StoredTensor] = {}
        self.outputs, self.inputs = layer.outputs, layer.inputs
        if scheme.by_input and layer.role == "embedding":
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
        """Libraries differ in their names for a part, so there may be several, with spaces between."""
        name = next((name for name in names.split() if name in self.left), None)
        if name is None:
            lack = f"The checkpoint lacks the tensor {self._layer.name}.{names.split()[0]}"
            # A symmetric scheme would fit what is left, and be wrong.
            raise InfcError(f"{lack}. {_REMEDY}") if part == "zeros" else _Misfit(lack)
        tensor = self.found[part] = self.left.pop(name)
        if tensor.dtype not in dtypes or tensor.shape not in shapes:
            raise _Misfit(
                f"In {tensor.path}, {tensor.name} is {tensor.dtype} {list(tensor.shape)}, where "
                f"{' or '.join(dtypes)} {list(shapes[0])} was expected"
            )

    def _take_by_input(self) -> None:
        outputs, inputs = self.outputs, self.inputs
        shape = (
            (self._words(inputs), outputs) if self.scheme.kind == "gptq" else (inputs, self._words(outputs))
        )
        self._take("codes", "qweight", ("I32",), shape)
        self._take("scales", "scales", _FLOATS, (self._groups, outputs))
        self._take("zeros", "qzeros", ("I32",), (self._groups, self._words(outputs)))

    def _take_fp4(self) -> None:
        self._take("codes", "weight_packed weight", ("U8",), (self.outputs, -(-self.inputs // 2)))
        dtypes = ("F8_E4M3",) if self.scheme.kind == "nvfp4" else ("U8", "F8_E8M0")
        self._take("scales", "weight_scale", dtypes, (self.outputs, self._groups))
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


def repacked(
    layer: MatrixModule,
    tensors: Mapping[str, StoredTensor],
    quantization: QuantizationConfig,
    sources: CheckpointReader,
) -> Repacked:
    parts = _fit(layer, tensors, quantization)
    _check_left(layer, parts.left, sources)
    scheme, found = parts.scheme, parts.found
    codes, places = found.pop("codes"), {part: _place(tensor) for part, tensor in found.items()}
    settings = {"bits": scheme.bits, "group": parts.group, "band": parts.band}
    settings |= {"less_one": 1} if scheme.less_one else {}
    settings |= {"divides": 1} if "global" in found and found["global"].name.endswith("global_scale") else {}
    order = _column_places(found["g_idx"], parts.group, sources) if "g_idx" in found else None
    groups = places.pop("g_idx", None)

    def recipe(encoding: str, format: str | None, groups_as: str) -> WeightSource:
        return WeightSource(
            file=codes.path.name,
            tensor=codes.name,
            transposed=layer.transposed,
            encoding=encoding,
            format=format,
            parts=places | ({groups_as: groups} if groups and order is not None else {}),
            settings=settings,
        )

    if layer.role == "embedding" and scheme.kind == "gptq":
        # Its library rounds the products to the scales' type too.
        return Repacked(found["scales"].dtype.lower(), recipe("gptq_embedding", None, "groups"))
    if layer.role == "embedding" and (scheme.by_input or order is not None):
        how = "packed for AWQ" if scheme.by_input else "in act-order"
        raise InfcError(
            f"In {codes.path}, the embedding {codes.name} is {how}, which infc does not read. {QUANTIZATION_REMEDY}"
        )
    if scheme.by_input and scheme.symmetric:
        zeros, centre = sources.tensor(places["zeros"]).map(), 1 << scheme.bits - 1
        if has_zero_points(zeros, settings, parts.outputs, centre + (1 if scheme.less_one else -1)):
            raise InfcError(
                f"{quantization.file} says that the weights are symmetric, but every zero point of {codes.name} is "
                "off centre by one. Mend the format that it names: gptq stores them less one, and gptq_v2 does not."
            )
        scheme = replace(scheme, symmetric=has_zero_points(zeros, settings, parts.outputs, centre))
    format = scheme.format(parts.inputs, found["scales"].dtype)
    return Repacked(format, recipe("fp4" if "fp4" in scheme.kind else scheme.kind, format, "g_idx"), order)


def _place(tensor: StoredTensor) -> TensorRef:
    return TensorRef(file=tensor.path.name, tensor=tensor.name)


def mapped(tensor: StoredTensor, sources: CheckpointReader) -> np.ndarray:
    """This downloads the tensor's file, if that is still on the hub."""
    return sources.tensor(_place(tensor)).map()


def _fit(
    layer: MatrixModule, tensors: Mapping[str, StoredTensor], quantization: QuantizationConfig
) -> _Parts:
    misfits = []
    for scheme in quantization.candidates(layer.name, layer.role):
        try:
            return _Parts(scheme, layer, tensors)
        except _Misfit as misfit:
            misfits.append(f"{misfit} for the settings in {quantization.file}. {_REMEDY}")
    unexplained = f"{layer.name} is quantised, but {quantization.file} does not say how. {_REMEDY}"
    raise InfcError(misfits[0] if misfits else unexplained)


def _check_left(layer: MatrixModule, tensors: Mapping[str, StoredTensor], sources: CheckpointReader) -> None:
    """Any other tensor of the module may change its arithmetic."""
    for name, tensor in tensors.items():
        if name in ACTIVATION_SCALES or name == "weight_shape" or (name == "bias" and layer.has_bias):
            continue
        # Old releases of AutoGPTQ and compressed-tensors write zeros where a module has none of these.
        if name not in ("bias", "weight_zero_point") or mapped(tensor, sources).any():
            raise unread(tensor)


def unread(tensor: StoredTensor) -> InfcError:
    return InfcError(
        f"{tensor.path} has the tensor {tensor.name}, which infc cannot apply. {QUANTIZATION_REMEDY}"
    )


def _column_places(tensor: StoredTensor, group: int, sources: CheckpointReader) -> np.ndarray | None:
    """None for columns that are in order already. compressed-tensors marks those with -1."""
    groups = mapped(tensor, sources)
    in_order = np.arange(len(groups)) // group
    if np.array_equal(groups, in_order) or (tensor.name.endswith("weight_g_idx") and (groups == -1).all()):
        return None
    if not np.array_equal(np.sort(groups), in_order):
        in_range = groups.min() >= 0 and groups.max() <= in_order[-1]
        fault = (
            f"groups that are not of {group} columns each"
            if in_range
            else f"a group outside 0 to {in_order[-1]}"
        )
        raise InfcError(f"In {tensor.path}, {tensor.name} has {fault}. {_REMEDY}")
    return column_places(groups)
