"""What the compiler knows about a card. Each TOML file in `targets/` describes one."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator

from infc.artifact.schema.kernels import HOST
from infc.errors import InfcError, explain_validation_error
from infc.formats.arithmetic import Arithmetic
from infc.targets.accelerator import Accelerator
from infc.targets.traits import Throughput
from infc.utils.sizes import GB
from infc.utils.text import decode_text


@dataclass(frozen=True)
class Architecture:
    """The limits of one multiprocessor, from the CUDA programming guide."""

    shared_bytes: int
    warps: int
    blocks: int
    min_driver: int = 0


ARCHITECTURES = {
    80: Architecture(164 << 10, 64, 32),
    86: Architecture(100 << 10, 48, 16),
    89: Architecture(100 << 10, 48, 24),
    90: Architecture(228 << 10, 64, 32),
    100: Architecture(228 << 10, 64, 32, 12080),
    120: Architecture(100 << 10, 48, 24, 12080),
    121: Architecture(100 << 10, 48, 24, 12090),
}
SHARED_BYTES_RESERVED = 1024
"""What the driver takes of a multiprocessor's shared memory for each block."""
_MAX_FILE_BYTES = 1 << 16
_SHARE_OF_BANDWIDTH, _SHARE_OF_ARITHMETIC, _CALL_SECONDS = 0.75, 0.5, 5e-6


def _shared_bytes(known: dict[str, Any]) -> int:
    return ARCHITECTURES[known.get("capability", 86)].shared_bytes


class Card(Accelerator):
    """The published figures of one model of NVIDIA card."""

    backend = "cuda"

    aliases: tuple[str, ...] = ()
    """Other names that the driver gives it."""
    capability: int
    multiprocessors: int = Field(gt=0, le=4096)
    shared_bytes_per_block: int = Field(
        default_factory=lambda known: _shared_bytes(known) - SHARED_BYTES_RESERVED, ge=48 << 10
    )
    shared_bytes_per_multiprocessor: int = Field(default_factory=_shared_bytes, ge=48 << 10)
    l2_mb: float = Field(32, gt=0, le=4096)
    clock_ghz: float = Field(2, gt=0, le=20)
    memory_gb: float = Field(gt=0, le=8192)
    bandwidth_gb_per_second: float = Field(ge=1)
    fp16_tflops: float = Field(ge=0.1)
    """Dense, with fp32 accumulation."""
    int8_speedup: float = Field(2, ge=1, le=16)
    """The tensor cores' int8 rate, over that."""
    source: str = ""

    @field_validator("capability", mode="before")
    @classmethod
    def _as_people_write_it(cls, written: object) -> int:
        for known in ARCHITECTURES:
            if str(written) in (f"{known}", f"sm_{known}", f"{known / 10}", f"{known / 10:g}"):
                return known
        raise ValueError(f"choose from {', '.join(map(str, ARCHITECTURES))}, not {written!r}")

    def is_like(self, capability: int | None, units: int, bandwidth_gb_per_second: float) -> bool:
        alike = (capability, units) == (self.capability, self.multiprocessors)
        return alike and abs(bandwidth_gb_per_second / self.bandwidth_gb_per_second - 1) < 0.15

    @property
    def memory(self) -> int:
        return int(self.memory_gb * GB)

    @property
    def throughput(self) -> Throughput:
        bandwidth = _SHARE_OF_BANDWIDTH * self.bandwidth_gb_per_second * 1e9
        return Throughput(bandwidth, _SHARE_OF_ARITHMETIC * self.fp16_tflops * 1e12, _CALL_SECONDS)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_fp4(self) -> bool:
        """Whether it has fp4 in the warp-level instructions. sm_100 has it only through tensor memory."""
        return self.capability >= 120

    @property
    def has_wgmma(self) -> bool:
        """Whether it has Hopper's asynchronous tensor-core instruction for four warps at once."""
        return self.capability == 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether a launch may start while the one before it ends (programmatic dependent launch)."""
        return self.capability >= 90

    def speedup(self, arithmetic: Arithmetic) -> float:
        """The tensor cores' rate over that of fp16 with fp32 accumulation, which GeForce cards run at half speed."""
        int8 = self.int8_speedup
        return {"f16": 1, "f16acc": max(1, int8 / 2), "int8": int8, "fp8": 2, "fp4": 2 * int8}[arithmetic]

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.capability]


def plain_name(text: str) -> str:
    """ "NVIDIA GeForce RTX 4060 Ti" is "rtx4060ti"."""
    return re.sub(r"nvidia|geforce|[^a-z0-9]", "", text.lower())[:64]


def read_card(file: Path) -> Card:
    """Parses a TOML file. The card is named after its file, unless the file has a `name`."""
    if not file.is_file() or file.stat().st_size > _MAX_FILE_BYTES:
        raise InfcError(f"There is no target file {file} of up to 64 KB. Check the path.")
    remedy = "`infc targets rtx4090` prints a file to start from."
    names = {"name": plain_name(file.stem) or "card", "title": file.stem}
    try:
        card = Card.model_validate(names | tomllib.loads(decode_text(file.read_bytes())))
    except ValidationError as error:
        raise InfcError(
            f"{file} does not describe a card: {explain_validation_error(error)}. {remedy}"
        ) from None
    except ValueError as error:
        raise InfcError(f"{file} is not TOML in UTF-8: {error}. {remedy}") from None
    whole = card.architecture.shared_bytes
    limits = {
        "shared_bytes_per_block": whole - SHARED_BYTES_RESERVED,
        "shared_bytes_per_multiprocessor": whole,
    }
    for field, limit in limits.items():
        if getattr(card, field) > limit:
            raise InfcError(
                f"{file} does not describe a card: {field} is at most {limit} on sm_{card.capability}."
            )
    if card.name == HOST:
        raise InfcError(f"{file} describes a card, so it cannot be named cpu. Rename it.")
    return card
