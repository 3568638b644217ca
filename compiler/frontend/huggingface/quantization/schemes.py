"""Describes how a checkpoint's modules are quantised, in the same terms for every library's config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from infc.compiler.frontend.common.config_files import pattern_matches
from infc.formats.weights import FORMATS, QuantizedFormat, integer_format, packed_bytes

QUANT_REMEDY = "Compile a GGUF, AWQ, GPTQ, FP8 or NVFP4 copy of the model, or the original with --quant q4_k."
Role = Literal["linear", "head", "embedding"]
_BLOCKS = 256, 128, 64, 32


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
        zero_points: Literal["none", "in scale", "apart"] = (
            "none" if self.symmetric else "apart" if scale_type == "F32" else "in scale"
        )
        blocks = [block for block in _BLOCKS if self.group % block == 0 or self.group >= columns]
        holders = [integer_format(self.bits, block, zero_points) for block in blocks]
        plain = FORMATS.get(f"q{self.bits}_0")
        if (
            isinstance(plain, QuantizedFormat)
            and self.symmetric
            and scale_type == "F16"
            and columns % 32 == 0
        ):
            holders.append(plain)
        return min(holders, key=lambda format: packed_bytes(format, 1, columns)).name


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

    def candidates(self, module: str, role: Role) -> list[QuantScheme]:
        """Every scheme, the declared one first. Libraries' patterns differ by release, so the tensors decide."""
        schemes = self.declared(module, role), *(rule.scheme for rule in self.rules)
        return [scheme for scheme in dict.fromkeys(schemes) if scheme]
