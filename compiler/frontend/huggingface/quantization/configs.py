"""Reads the quantisation settings that each library writes, and refuses what infc cannot hold."""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
)

from infc.compiler.frontend.common.config_files import read_json
from infc.compiler.frontend.huggingface.quantization.schemes import (
    QUANTIZATION_REMEDY,
    QuantizationConfig,
    QuantizationScheme,
    Role,
    SchemeRule,
)
from infc.errors import InfcError, explain_validation_error

_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_TITLES = {"exl2": "EXL2", "exl3": "EXL3"}
_LINEAR: tuple[Role, ...] = ("linear",)
_WITH_HEAD: tuple[Role, ...] = ("linear", "head")

_Word = Annotated[str, BeforeValidator(lambda text: text.lower() if isinstance(text, str) else text)]
_Group = Annotated[int, Field(ge=-1)]
_Block = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda sizes: sizes.split("x") if isinstance(sizes, str) else sizes),
]


class _Variant(Exception):
    """Names the feature of a known method that infc does not read."""


class _Settings(BaseModel):
    model_config = ConfigDict(defer_build=True)

    def rules(self) -> Iterator[SchemeRule]:
        raise NotImplementedError


def _named(name: str) -> str:
    return re.escape(name) + "$"


class _Layer(_Settings):
    bits: PositiveInt | None = Field(None, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: _Group | None = Field(None, validation_alias=AliasChoices("group_size", "q_group_size"))
    sym: bool | None = None
    data_type: _Word | None = None

    def over(self, usual: QuantizationScheme) -> QuantizationScheme | None:
        if (bits := self.bits or usual.bits) >= 16:
            return None
        if self.data_type not in (None, "int", "int_sym", "int_asym"):
            raise _Variant(f"the data type {self.data_type}")
        group = usual.group if self.group_size is None else max(self.group_size, 0)
        return replace(
            usual, bits=bits, group=group, symmetric=usual.symmetric if self.sym is None else self.sym
        )


class _Gptq(_Layer):
    format: _Word = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False
    pack_dtype: _Word = "int32"
    lm_head: bool = False
    dynamic: dict[str, _Layer] = {}
    modules_to_not_convert: list[str] = []
    modules_in_block_to_quantize: list[list[str] | str] = []
    rotation: Any = Field(None, validation_alias=AliasChoices("rotation", "rotation_config"))
    spinquant_config: Any = None
    hadamard_config: Any = None
    adapter: Any = None

    def packing(self) -> QuantizationScheme:
        if self.is_marlin_format or self.format not in ("gptq", "gptq_v2"):
            raise _Variant(f"the {'marlin' if self.is_marlin_format else self.format} packing")
        return QuantizationScheme("gptq", 4, 128, less_one=self.format == "gptq")

    def rules(self) -> Iterator[SchemeRule]:
        if self.rotation or self.spinquant_config or self.hadamard_config or self.adapter:
            raise _Variant("an adapter" if self.adapter else "rotations")
        if self.pack_dtype != "int32":
            raise _Variant(f"words of {self.pack_dtype}")
        usual = self.over(self.packing()) or self.packing()
        yield from (SchemeRule(".*" + re.escape(part), None) for part in self.modules_to_not_convert)
        yield from self.layer_rules(usual)

    def layer_rules(self, usual: QuantizationScheme) -> Iterator[SchemeRule]:
        roles = _WITH_HEAD if self.lm_head else _LINEAR
        for pattern, layer in self.dynamic.items():
            scheme = None if pattern.startswith("-:") else layer.over(usual)
            yield SchemeRule(re.sub("^[-+]:", "", pattern), scheme, roles)
        if self.lm_head:
            yield SchemeRule("", usual, ("head",))
        for names in self.modules_in_block_to_quantize or [""]:
            for name in [names] if isinstance(names, str) else names:
                yield SchemeRule(".*" + _named(name), usual, _LINEAR)


class _Awq(_Gptq):
    format: _Word = Field("gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format"))
    backend: _Word = ""
    zero_point: bool = True

    def packing(self) -> QuantizationScheme:
        if self.format != "gemm" or self.backend == "llm-awq":
            raise _Variant(f"the {self.backend if self.format == 'gemm' else self.format} packing")
        return QuantizationScheme("awq", 4, 128, symmetric=not self.zero_point)


class _AutoRound(_Gptq):
    format: _Word = Field("auto", validation_alias=AliasChoices("packing_format", "backend"))
    extra_config: dict[str, _Layer] = {}
    block_name_to_quantize: list[str] | str = ""

    def packing(self) -> QuantizationScheme:
        words = set(self.format.split(":"))
        if words & {"auto_awq", "awq"}:
            return QuantizationScheme("awq", 4, 128)
        if words & {"auto_gptq", "gptq", "auto"}:
            return QuantizationScheme("gptq", 4, 128, less_one=True)
        if words <= {"auto_round", "gptqmodel"}:
            return QuantizationScheme("gptq", 4, 128)
        raise _Variant(f"the {self.format} packing")

    def layer_rules(self, usual: QuantizationScheme) -> Iterator[SchemeRule]:
        patterns = {name for name in self.extra_config if not re.fullmatch(r"[\w.]+", name)}
        for name in sorted(self.extra_config, key=patterns.__contains__):
            pattern = f".*(?:{name})" if name in patterns else _named(name)
            yield SchemeRule(pattern, self.extra_config[name].over(usual), _WITH_HEAD)
        blocks = self.block_name_to_quantize
        for block in blocks.split(",") if isinstance(blocks, str) else blocks or [""]:
            yield SchemeRule(re.escape(block.strip()) + r"\b", usual, _LINEAR)


class _Fp8(_Settings):
    weight_block_size: _Block | None = None
    skipped: list[str] = Field([], validation_alias=AliasChoices("modules_to_not_convert", "ignored_layers"))
    weight_scale_semantics: str = ""

    def rules(self) -> Iterator[SchemeRule]:
        # GPTQModel divides by a `weight_scale_inv`, where every other library multiplies.
        if self.weight_scale_semantics:
            raise _Variant(f"{self.weight_scale_semantics} scales")
        yield from (SchemeRule(rf"(.*\.)?{re.escape(name)}\b", None) for name in self.skipped)
        for band, group in (
            [self.weight_block_size] if self.weight_block_size else [(0, 0), (1, 0), (128, 128)]
        ):
            yield SchemeRule("", QuantizationScheme("fp8", 8, group, band), _LINEAR)


class _Weights(_Settings):
    num_bits: PositiveInt = 8
    type: _Word = "int"
    symmetric: bool = True
    group_size: _Group | None = None
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    block_structure: _Block | None = None

    def scheme(self) -> QuantizationScheme:
        by_tensor = self.strategy == "tensor" or (self.strategy is None and self.group_size is None)
        band, group = self.block_structure or (int(not by_tensor), max(self.group_size or 0, 0))
        if self.type == "int":
            return QuantizationScheme("integers", self.num_bits, group, band, self.symmetric)
        if self.type != "float" or self.num_bits not in (4, 8):
            raise _Variant(f"{self.num_bits}-bit {self.type} weights")
        if self.num_bits == 8:
            return QuantizationScheme("fp8", 8, group, band, self.symmetric)
        return QuantizationScheme("nvfp4" if group == 16 else "mxfp4", 4, group, band, self.symmetric)


class _Targets(_Settings):
    targets: list[str]
    weights: _Weights | None = None
    format: str | None = None


class _CompressedTensors(_Settings):
    config_groups: dict[str, _Targets] = {}
    format: str = "dense"
    ignore: list[str] = []
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}

    def rules(self) -> Iterator[SchemeRule]:
        if self.sparsity_config.get("format", "dense") != "dense":
            raise _Variant("sparse storage")
        if self.transform_config.get("config_groups"):
            raise _Variant("transforms")
        known = r"dense|mixed-precision|(pack|int|float|naive|nvfp4-pack|mxfp4-pack)-quantized"
        for format in self.format, *(group.format for group in self.config_groups.values()):
            if format and not re.fullmatch(known, format):
                raise _Variant(f"the {format} packing")
        classes: dict[str, tuple[Role, ...]] = {"Linear": _WITH_HEAD, "Embedding": ("embedding",)}
        schemes = {
            target: group.weights.scheme() if group.weights else None
            for group in self.config_groups.values()
            for target in group.targets
        }
        narrowest_first = sorted(schemes, key=lambda target: (target in classes, "re:" in target, target))
        for target in *self.ignore, *narrowest_first:
            scheme = None if target in self.ignore else schemes[target]
            if target in classes:
                yield SchemeRule("", scheme, classes[target])
            else:
                yield SchemeRule(target[3:] if target.startswith("re:") else _named(target), scheme)


class _Algorithm(_Settings):
    quant_algo: str | None = None
    group_size: PositiveInt | None = None

    def scheme(self) -> QuantizationScheme | None:
        match self.quant_algo:
            case None:
                return None
            case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
                return QuantizationScheme("fp8", 8, band=int(self.quant_algo != "FP8"))
            case "FP8_PB_WO":
                return QuantizationScheme("fp8", 8, self.group_size or 128, self.group_size or 128)
            case "NVFP4" | "W4A16_NVFP4":
                return QuantizationScheme("nvfp4", 4, self.group_size or 16)
            case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
                return QuantizationScheme("mxfp4", 4, self.group_size or 32)
            case "W8A16":
                return QuantizationScheme("integers", 8)
        raise _Variant(f"the algorithm {self.quant_algo}")


class _ModelOpt(_Algorithm):
    skipped: list[str] = Field([], validation_alias=AliasChoices("exclude_modules", "ignore"))
    quantized_layers: dict[str, _Algorithm] = {}

    def rules(self) -> Iterator[SchemeRule]:
        yield from (SchemeRule(fnmatch.translate(name), None) for name in self.skipped)
        yield from (SchemeRule(_named(name), layer.scheme()) for name, layer in self.quantized_layers.items())
        if self.quant_algo != "MIXED_PRECISION":
            yield SchemeRule("", self.scheme(), _WITH_HEAD)


class _Mxfp4(_Settings):
    """gpt-oss's own, in which only the experts are quantised."""

    def rules(self) -> Iterator[SchemeRule]:
        yield SchemeRule(r".*\.experts\b", QuantizationScheme("mxfp4", 4, 32), _LINEAR)


_METHODS: dict[str, type[_Settings]] = {
    "gptq": _Gptq,
    "awq": _Awq,
    "auto-round": _AutoRound,
    "intel/auto-round": _AutoRound,
    "fp8": _Fp8,
    "mxfp4": _Mxfp4,
    "fbgemm_fp8": _Fp8,
    "compressed-tensors": _CompressedTensors,
    "modelopt": _ModelOpt,
    "modelopt_fp4": _ModelOpt,
}


def read_quantization(folder: Path) -> QuantizationConfig | None:
    if not (found := _find(folder)):
        return None
    file, method, settings = found
    if method == "bitsandbytes":
        raise InfcError(
            f"{file} describes bitsandbytes weights, which infc does not read. {QUANTIZATION_REMEDY} "
            "For a QLoRA adapter that was "
            "trained on these, give the original or a GGUF copy as the model, and add --lora NAME=PATH."
        )
    if method not in _METHODS:
        raise InfcError(
            f"{file} describes {_TITLES.get(method, method)} weights, which infc does not read. {QUANTIZATION_REMEDY}"
        )
    try:
        stated = {name: value for name, value in settings.items() if value is not None}
        rules = tuple(_METHODS[method].model_validate(stated).rules())
        for rule in rules:
            if rule.scheme and rule.scheme.obstacle:
                raise _Variant(rule.scheme.obstacle)
    except ValidationError as error:
        raise InfcError(
            f"{file} has {method} settings that infc cannot use ({explain_validation_error(error)}). "
            f"{QUANTIZATION_REMEDY}"
        ) from None
    except _Variant as variant:
        raise InfcError(
            f"{file} describes {method} with {variant}, which infc does not read. {QUANTIZATION_REMEDY}"
        ) from None
    return QuantizationConfig(file, rules)


def _find(folder: Path) -> tuple[Path, str, dict[str, Any]] | None:
    """The file, the method and its settings. Older checkpoints have them in a file of their own."""
    config = read_json(file := folder / "config.json")
    text = inner if isinstance(inner := config.get("text_config"), dict) else {}
    stated = (
        config.get("quantization_config"),
        text.get("quantization_config"),
        config.get("compression_config"),
    )
    settings = next(filter(None, stated), None) or {}
    if not isinstance(settings, dict):
        raise InfcError(f"The quantization_config of {file} should be a JSON object. Mend it.")
    if method := settings.get("quant_method"):
        return file, str(method).lower(), settings
    for name, method in _SIDE_FILES.items():
        if (folder / name).is_file():
            document = read_json(folder / name)
            inner = document.get("quantization")
            method = str(document.get("quant_method") or method).lower()
            return folder / name, method, inner if isinstance(inner, dict) else document
    if not settings:
        return None
    signs = {"quant_algo": "modelopt", "load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes"}
    unnamed = "MLX" if "quantization" in config else "unnamed quantised"
    return file, next((method for key, method in signs.items() if key in settings), unnamed), settings
