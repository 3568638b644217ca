"""Chooses the arithmetic of prompts on cards, so that it adds little to the error of the weights."""

import math

from infc.artifact.schema.program import Program, argument_names
from infc.formats.weights import FORMATS, QuantizedFormat, WeightFormat

_FP8_BITS = 5.5
"""Measured: the divergence of fp8 weights lies between those of five and of six bits."""
_MAX_WEIGHT_BITS = 5.25
"""Measured: eight-bit arithmetic adds as much divergence as weights of 6.3 bits have, which is a quarter of this."""


def _squared_error(format: WeightFormat) -> float:
    """Each bit halves a weight's error."""
    return 4.0 ** -(_FP8_BITS if isinstance(format, QuantizedFormat) and format.is_fp8 else format.bits)


def default_activation_bits(program: Program) -> int:
    """8 if the weights' own error hides that of eight-bit arithmetic, and 16 otherwise.

    The errors of all matrices add up in the answer, so the mean over the weights that a token meets decides.
    A mix such as q4_k_m therefore takes eight bits in its few wider matrices too.
    """
    weights = (program.weights[name] for name in argument_names(program.layers, "weight"))
    matrices = [
        (each.format, math.prod(each.shape) * each.share) for each in weights if each.format != "table"
    ]
    error = sum(count * _squared_error(FORMATS[format]) for format, count in matrices)
    return 8 if error > 4.0**-_MAX_WEIGHT_BITS * sum(count for _, count in matrices) else 16
