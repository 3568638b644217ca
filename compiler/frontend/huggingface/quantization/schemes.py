"""How a checkpoint's modules are quantised, whichever library's config told it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import regex

from infc.errors import InfcError
from infc.formats.weights import FORMATS, QuantizedFormat, integer_format, packed_bytes

QUANTIZATION_REMEDY = (
    "Compile a GGUF, AWQ, GPTQ, FP8 or NVFP4 copy of the model, or the original with --quant q4_k."
)
Role = Literal["linear", "head", "embedding"]
_BLOCKS = 256, 128, 64, 32
_SECONDS_TO_MATCH = 0.5


@dataclass(frozen=True)
class QuantizationScheme:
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
    def obstacle(self) -> str | None:
        """What no format holds."""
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
        """The smallest that holds a matrix exactly."""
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
    scheme: QuantizationScheme | None
    roles: tuple[Role, ...] = ("linear", "head", "embedding")


@dataclass(frozen=True)
class QuantizationConfig:
    file: Path
    rules: tuple[SchemeRule, ...]
    """The first that matches a module decides, and a module that none matches is not quantised."""

    def declared(self, module: str, role: Role) -> QuantizationScheme | None:
        for rule in self.rules:
            try:
                if role in rule.roles and regex.match(rule.pattern, module, timeout=_SECONDS_TO_MATCH):
                    return rule.scheme
            except (regex.error, TimeoutError) as error:
                raise InfcError(
                    f"In {self.file}, the pattern {rule.pattern!r} does not work: {error}. Mend it."
                ) from None
        return None

    def candidates(self, module: str, role: Role) -> list[QuantizationScheme]:
        """The declared one first. Libraries' patterns differ by release, so the tensors have the last word."""
        schemes = self.declared(module, role), *(rule.scheme for rule in self.rules)
        return [scheme for scheme in dict.fromkeys(schemes) if scheme]
