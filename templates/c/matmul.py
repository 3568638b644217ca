"""The forms of activations that the CPU multiplies each weight format by, and the arithmetic of those matmuls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from infc.formats.weights import DenseFormat, GroupPlane, QuantizedFormat, WeightFormat
from infc.templates.kernels import Kernel, Linear
from infc.templates.render import power_of_two, render


@dataclass(frozen=True)
class Operand:
    """The form of activations that some weight formats multiply: int8 blocks, or floats if `block` is 0."""

    block: int
    group: int

    @property
    def name(self) -> str:
        return f"int8_{self.block}_{self.group}" if self.block else "floats"


def operand_of(format: WeightFormat) -> Operand:
    if isinstance(format, DenseFormat) or format.is_fp8:
        return Operand(0, 0)
    return Operand(format.activation_block, min(format.group, 32))


def operands_of(formats: Sequence[WeightFormat]) -> list[Operand]:
    return list(dict.fromkeys(map(operand_of, formats)))


def multiplies_bytes(kernels: Iterable[Kernel]) -> bool:
    return any(operand_of(f).block for each in kernels if isinstance(each, Linear) for f in each.formats)


@dataclass(frozen=True)
class IntegerMatmul:
    """The variables of `multiply_quantized.c.j2`. A quad is four columns, and a unit is 32."""

    format: QuantizedFormat

    @property
    def digits(self) -> int:
        """Levels that would overflow a 16-bit lane are multiplied as two nibbles."""
        return 2 if max(self.format.levels) > 127 else 1

    @property
    def quads(self) -> int:
        """The quads of a unit that share a scale."""
        return min(self.format.group, 32) // 4

    @property
    def run(self) -> int:
        """The quads whose products fit a 16-bit lane."""
        largest = 15 if self.digits == 2 else max(self.format.levels)
        return min(self.quads, power_of_two(32767 // (254 * largest) + 1) // 2)

    @property
    def units(self) -> int:
        return self.format.span // 32

    @property
    def plane(self) -> GroupPlane:
        """The group scales or offsets that multiply each group's sum of inputs."""
        return self.format.group_offsets if self.format.has_offset else self.format.group_scales


def multiply_source(format: WeightFormat) -> str:
    """The C function that multiplies a task's rows of a matrix by a batch of tokens."""
    if isinstance(format, DenseFormat) or format.is_fp8:
        kind = "dense" if isinstance(format, DenseFormat) else "fp8"
        return render(f"c/multiply_{kind}.c.j2", format=format, name=format.name)
    return render(
        "c/multiply_quantized.c.j2",
        IntegerMatmul(format),
        name=format.name,
        block_type=operand_of(format).name,
    )
