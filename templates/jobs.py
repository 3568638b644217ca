"""A job is one choice that a back end has for a kernel. The estimate and `infc tune` pick among its configurations."""

import hashlib
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from infc.templates.kernels import Kernel


@dataclass(frozen=True)
class KernelConfig:
    """The tunable settings of a template. Tuning records and manifests store the names of a subclass's fields."""

    @property
    def settings(self) -> dict[str, int]:
        return {name: int(value) for name, value in asdict(self).items()}

    def differences(self, other: "KernelConfig") -> int:
        return sum(value != vars(other)[name] for name, value in vars(self).items())


@dataclass(frozen=True)
class TuningShape:
    """A typical step: some streams that decode and a piece of a prompt, which all end at one context."""

    decodes: int = 0
    prompt: int = 0
    context: int = 1

    @property
    def rows(self) -> int:
        return self.decodes + self.prompt


def shape_of(kernel: Kernel, rows: int) -> TuningShape:
    """A step of so many rows, for a kernel that treats every row alike."""
    return TuningShape(prompt=rows, context=rows) if kernel.axis == "tokens" else TuningShape(decodes=rows)


@dataclass(frozen=True)
class TuningJob:
    """A part of a kernel, for the steps with some range of rows, that needs one configuration."""

    kernel: Kernel
    part: str
    rows: tuple[int, int]
    shapes: tuple[TuningShape, ...]
    """A configuration's merit is the geometric mean of its times for these."""
    configs: tuple[KernelConfig, ...]
    """The most promising first."""
    templates: str
    """The `templates_digest` of its back end."""

    @property
    def name(self) -> str:
        return f"{self.kernel.name}_{self.part}".rstrip("_")


@cache
def templates_digest(folder: str) -> str:
    """Hashes the templates of "triton" or "c", and the Python beside them. It tells whether a record is current."""
    files = sorted(
        file for file in Path(__file__).with_name(folder).rglob("*") if file.suffix in (".j2", ".py")
    )
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()[:16]
