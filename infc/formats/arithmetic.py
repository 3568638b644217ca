"""The number types in which a card's tensor cores multiply. Only steps of many tokens use the narrow ones."""

from typing import Literal

Arithmetic = Literal["f16", "f16acc", "int8", "fp8", "fp4"]
"""f16acc multiplies in fp16 too, and accumulates up to 128 products in fp16 before it adds them in fp32."""
ARITHMETIC_BITS: dict[Arithmetic, int] = {"f16": 16, "f16acc": 16, "int8": 8, "fp8": 8, "fp4": 4}
ACTIVATION_BITS = 16, 8, 4
SCALE_BLOCK = 128
"""In int8 and fp8, this many activations of a token share a scale. In int8, so do as many weights of a row."""
FP4_STEPS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0
"""The midpoints of fp4's magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A value's code is the number of these below it."""
