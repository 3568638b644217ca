"""Reads the quantisation settings that each library writes, and refuses what infc cannot hold."""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from infc.compiler.frontend.config_files import found_at, read_json, validate
from infc.compiler.frontend.huggingface.quantization import (
    FP8_BY_TENSOR,
    QUANT_REMEDY,
    QuantizationConfig,
    QuantScheme,
    Role,
    SchemeRule,
)
from infc.errors import InfcError

_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_TITLES = {"exl2": "EXL2", "exl3": "EXL3"}
_QLORA_ADVICE = (
    " For a QLoRA adapter that was trained on these, give the original or a GGUF copy as the model, and add "
    "--lora NAME=PATH."
)
_LINEAR: tuple[Role, ...] = ("linear",)
_WITH_HEAD: tuple[Role, ...] = ("linear", "head")

_Lowercase = Annotated[str, BeforeValidator(lambda text: text.lower() if isinstance(text, str) else text)]
_GroupSize = Annotated[int, Field(ge=-1)]
_BlockSize = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda sizes: sizes.split("x") if isinstance(sizes, str) else sizes),
]


class _UnsupportedFeature(Exception):
    """Names the feature of a known method that infc does not read."""


class _MethodConfig(BaseModel):
    """The settings of one `quant_method`, or a part of them. `_METHODS` lists the classes."""

    model_config = ConfigDict(defer_build=True)

    def rules(self) -> Iterator[SchemeRule]:
        raise NotImplementedError


def _exactly(name: str) -> str:
    return re.escape(name) + "$"


class _LayerConfig(_MethodConfig):
    bits: PositiveInt | None = found_at("bits", "w_bit")
    group_size: _GroupSize | None = found_at("group_size", "q_group_size")
    sym: bool | None = None
    data_type: _Lowercase | None = None

    def over(self, usual: QuantScheme) -> QuantScheme | None:
        """The usual scheme with these settings in place of its own. None is unquantised."""
        if (bits := self.bits or usual.bits) >= 16:
            return None
        if self.data_type not in (None, "int", "int_sym", "int_asym"):
            raise _UnsupportedFeature(f"the data type {self.data_type}")
        group = usual.group if self.group_size is None else max(self.group_size, 0)
        symmetric = usual.symmetric if self.sym is None else self.sym
        return replace(usual, bits=bits, group=group, symmetric=symmetric)


class _Gptq(_LayerConfig):
    format: _Lowercase = found_at("checkpoint_format", "format", default="gptq")
    is_marlin_format: bool = False
    pack_dtype: _Lowercase = "int32"
    lm_head: bool = False
    dynamic: dict[str, _LayerConfig] = {}
    modules_to_not_convert: list[str] = []
    modules_in_block_to_quantize: list[list[str] | str] = []
    rotation: Any = found_at("rotation", "rotation_config")
    spinquant_config: Any = None
    hadamard_config: Any = None
    adapter: Any = None

    def packing(self) -> QuantScheme:
        if self.is_marlin_format or self.format not in ("gptq", "gptq_v2"):
            raise _UnsupportedFeature(f"the {'marlin' if self.is_marlin_format else self.format} packing")
        return QuantScheme("gptq", 4, 128, less_one=self.format == "gptq")

    def rules(self) -> Iterator[SchemeRule]:
        if self.rotation or self.spinquant_config or self.hadamard_config or self.adapter:
            raise _UnsupportedFeature("an adapter" if self.adapter else "rotations")
        if self.pack_dtype != "int32":
            raise _UnsupportedFeature(f"words of {self.pack_dtype}")
        usual = self.over(self.packing()) or self.packing()
        yield from (SchemeRule(".*" + re.escape(part), None) for part in self.modules_to_not_convert)
        yield from self.layer_rules(usual)

    def layer_rules(self, usual: QuantScheme) -> Iterator[SchemeRule]:
        roles = _WITH_HEAD if self.lm_head else _LINEAR
        for pattern, layer in self.dynamic.items():
            scheme = None if pattern.startswith("-:") else layer.over(usual)
            yield SchemeRule(re.sub("^[-+]:", "", pattern), scheme, roles)
        if self.lm_head:
            yield SchemeRule("", usual, ("head",))
        for names in self.modules_in_block_to_quantize or [""]:
            for name in [names] if isinstance(names, str) else names:
                yield SchemeRule(".*" + _exactly(name), usual, _LINEAR)


class _Awq(_Gptq):
    format: _Lowercase = found_at("version", "checkpoint_format", "format", default="gemm")
    backend: _Lowercase = ""
    zero_point: bool = True

    def packing(self) -> QuantScheme:
        if self.format != "gemm" or self.backend == "llm-awq":
            raise _UnsupportedFeature(f"the {self.backend if self.format == 'gemm' else self.format} packing")
        return QuantScheme("awq", 4, 128, symmetric=not self.zero_point)


class _AutoRound(_Gptq):
    format: _Lowercase = found_at("packing_format", "backend", default="auto")
    extra_config: dict[str, _LayerConfig] = {}
    block_name_to_quantize: list[str] | str = ""

    def packing(self) -> QuantScheme:
        words = set(self.format.split(":"))
        if words & {"auto_awq", "awq"}:
            return QuantScheme("awq", 4, 128)
        if words & {"auto_gptq", "gptq", "auto"}:
            return QuantScheme("gptq", 4, 128, less_one=True)
        if words <= {"auto_round", "gptqmodel"}:
            return QuantScheme("gptq", 4, 128)
        raise _UnsupportedFeature(f"the {self.format} packing")

    def layer_rules(self, usual: QuantScheme) -> Iterator[SchemeRule]:
        patterns = {name for name in self.extra_config if not re.fullmatch(r"[\w.]+", name)}
        for name in sorted(self.extra_config, key=patterns.__contains__):
            pattern = f".*(?:{name})" if name in patterns else _exactly(name)
            yield SchemeRule(pattern, self.extra_config[name].over(usual), _WITH_HEAD)
        blocks = self.block_name_to_quantize
        for block in blocks.split(",") if isinstance(blocks, str) else blocks or [""]:
            yield SchemeRule(re.escape(block.strip()) + r"\b", usual, _LINEAR)


class _Fp8(_MethodConfig):
    weight_block_size: _BlockSize | None = None
    skipped: list[str] = found_at("modules_to_not_convert", "ignored_layers", default=[])
    weight_scale_semantics: str = ""
    expert_dtype: Literal["fp8", "fp4"] = "fp8"
    modules_to_convert: list[str] = []

    def rules(self) -> Iterator[SchemeRule]:
        # GPTQModel divides by a `weight_scale_inv`, where every other library multiplies.
        if self.weight_scale_semantics:
            raise _UnsupportedFeature(f"{self.weight_scale_semantics} scales")
        yield from (SchemeRule(rf"(.*\.)?{re.escape(name)}\b", None) for name in self.skipped)
        if self.expert_dtype == "fp4":
            yield SchemeRule(r".*\.experts\.", QuantScheme("mxfp4", 4, 32), _LINEAR)
        for name in self.modules_to_convert:
            yield SchemeRule(".*" + _exactly(name), FP8_BY_TENSOR, ("embedding",))
        blocks = [self.weight_block_size] if self.weight_block_size else [(0, 0), (1, 0), (128, 128)]
        for band, group in blocks:
            yield SchemeRule("", QuantScheme("fp8", 8, group, band), _LINEAR)


class _WeightArgs(_MethodConfig):
    num_bits: PositiveInt = 8
    type: _Lowercase = "int"
    symmetric: bool = True
    group_size: _GroupSize | None = None
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    block_structure: _BlockSize | None = None

    def scheme(self) -> QuantScheme:
        by_tensor = self.strategy == "tensor" or (self.strategy is None and self.group_size is None)
        band, group = self.block_structure or (int(not by_tensor), max(self.group_size or 0, 0))
        if self.type == "int":
            return QuantScheme("integers", self.num_bits, group, band, self.symmetric)
        if self.type != "float" or self.num_bits not in (4, 8):
            raise _UnsupportedFeature(f"{self.num_bits}-bit {self.type} weights")
        if self.num_bits == 8:
            return QuantScheme("fp8", 8, group, band, self.symmetric)
        return QuantScheme("nvfp4" if group == 16 else "mxfp4", 4, group, band, self.symmetric)


class _ConfigGroup(_MethodConfig):
    targets: list[str]
    weights: _WeightArgs | None = None
    format: str | None = None


class _CompressedTensors(_MethodConfig):
    config_groups: dict[str, _ConfigGroup] = {}
    format: str = "dense"
    ignore: list[str] = []
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}

    def rules(self) -> Iterator[SchemeRule]:
        if self.sparsity_config.get("format", "dense") != "dense":
            raise _UnsupportedFeature("sparse storage")
        if self.transform_config.get("config_groups"):
            raise _UnsupportedFeature("transforms")
        known = r"dense|mixed-precision|(pack|int|float|naive|nvfp4-pack|mxfp4-pack)-quantized"
        for format in self.format, *(group.format for group in self.config_groups.values()):
            if format and not re.fullmatch(known, format):
                raise _UnsupportedFeature(f"the {format} packing")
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
                yield SchemeRule(target[3:] if target.startswith("re:") else _exactly(target), scheme)


class _ModelOptAlgorithm(_MethodConfig):
    quant_algo: str | None = None
    group_size: PositiveInt | None = None

    def scheme(self) -> QuantScheme | None:
        match self.quant_algo:
            case None:
                return None
            case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
                return QuantScheme("fp8", 8, band=int(self.quant_algo != "FP8"))
            case "FP8_PB_WO":
                return QuantScheme("fp8", 8, self.group_size or 128, self.group_size or 128)
            case "NVFP4" | "W4A16_NVFP4":
                return QuantScheme("nvfp4", 4, self.group_size or 16)
            case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
                return QuantScheme("mxfp4", 4, self.group_size or 32)
            case "W8A16":
                return QuantScheme("integers", 8)
        raise _UnsupportedFeature(f"the algorithm {self.quant_algo}")


class _ModelOpt(_ModelOptAlgorithm):
    skipped: list[str] = found_at("exclude_modules", "ignore", default=[])
    quantized_layers: dict[str, _ModelOptAlgorithm] = {}

    def rules(self) -> Iterator[SchemeRule]:
        yield from (SchemeRule(fnmatch.translate(name), None) for name in self.skipped)
        for name, layer in self.quantized_layers.items():
            yield SchemeRule(_exactly(name), layer.scheme())
        if self.quant_algo != "MIXED_PRECISION":
            yield SchemeRule("", self.scheme(), _WITH_HEAD)


class _Mxfp4(_MethodConfig):
    """gpt-oss's method, in which only the experts are quantised."""

    def rules(self) -> Iterator[SchemeRule]:
        yield SchemeRule(r".*\.experts\b", QuantScheme("mxfp4", 4, 32), _LINEAR)


_METHODS: dict[str, type[_MethodConfig]] = {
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
    if method not in _METHODS:
        advice = QUANT_REMEDY + _QLORA_ADVICE * (method == "bitsandbytes")
        raise InfcError(
            f"{file} describes {_TITLES.get(method, method)} weights, which infc does not read. {advice}"
        )
    config = validate(
        _METHODS[method],
        {name: value for name, value in settings.items() if value is not None},
        lambda cause: f"{file} has {method} settings that infc cannot use ({cause}). {QUANT_REMEDY}",
    )
    try:
        for rule in (rules := tuple(config.rules())):
            if rule.scheme and rule.scheme.unsupported:
                raise _UnsupportedFeature(rule.scheme.unsupported)
    except _UnsupportedFeature as feature:
        raise InfcError(
            f"{file} describes {method} with {feature}, which infc does not read. {QUANT_REMEDY}"
        ) from None
    return QuantizationConfig(file, rules)


def _find(folder: Path) -> tuple[Path, str, dict[str, Any]] | None:
    """Find the file, the method and its settings. Older checkpoints have them in a file of their own."""
    config = read_json(file := folder / "config.json")
    text = inner if isinstance(inner := config.get("text_config"), dict) else {}
    stated = config.get("quantization_config") or text.get("quantization_config")
    settings = stated or config.get("compression_config") or {}
    if not isinstance(settings, dict):
        raise InfcError(f"The quantization_config of {file} should be a JSON object. Mend it.")
    if method := settings.get("quant_method"):
        # DeepSeek-V4 states its experts' type outside.
        return file, str(method).lower(), {"expert_dtype": config.get("expert_dtype")} | settings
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
