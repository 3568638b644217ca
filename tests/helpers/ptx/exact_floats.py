"""IEEE 754 in rational numbers, as a reference. A finite number is a Fraction, but for zeros, which keep their sign."""

import math
from fractions import Fraction

FORMATS = {
    "f64": (11, 52),
    "f32": (8, 23),
    "tf32": (8, 10),
    "bf16": (8, 7),
    "f16": (5, 10),
    "e5m2": (5, 2),
    "e4m3": (4, 3),
    "e3m2": (3, 2),
    "e2m3": (2, 3),
    "e2m1": (2, 1),
}
"""Bits of exponent and of mantissa."""
_LARGEST = {"e4m3": 448, "e3m2": 28, "e2m3": 7.5, "e2m1": 6}
WHOLE = {
    "rn": round,
    "rz": math.trunc,
    "rm": math.floor,
    "rp": math.ceil,
    "rna": lambda x: math.trunc(x + Fraction(1 if x > 0 else -1, 2)),
}


def least_exponent(kind):
    return 2 - 2 ** (FORMATS[kind][0] - 1)


def largest(kind):
    return _LARGEST.get(kind) or (2 - 2.0 ** -FORMATS[kind][1]) * 2.0 ** (1 - least_exponent(kind))


def value_of(code, kind):
    exponent_bits, mantissa_bits = FORMATS[kind]
    sign, rest = divmod(code % 2 ** (1 + exponent_bits + mantissa_bits), 2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = divmod(rest, 2**mantissa_bits)
    if kind not in _LARGEST and exponent == 2**exponent_bits - 1:
        return math.nan if mantissa else math.inf * (-1) ** sign
    size = math.ldexp(
        mantissa + 2**mantissa_bits * bool(exponent),
        max(exponent - 1, 0) + least_exponent(kind) - mantissa_bits,
    )
    return math.nan if size > largest(kind) else size * (-1) ** sign


def exponent_of(number, kind):
    size = abs(Fraction(number))
    guess = size.numerator.bit_length() - size.denominator.bit_length()
    return max(guess - (size < Fraction(2) ** guess), least_exponent(kind))


def rounded(number, kind, mode="rn", saturates=False):
    """As a float."""
    if number != number or number == 0:
        return float(number)
    sign = 1 if number > 0 else -1
    if abs(number) == math.inf:
        return sign * largest(kind) if saturates else number
    unit = Fraction(2) ** (exponent_of(number, kind) - FORMATS[kind][1])
    size = abs(WHOLE[mode](Fraction(number) / unit) * unit)
    if size > largest(kind):
        size = largest(kind) if saturates or mode in ("rz", "rm" if sign > 0 else "rp") else math.inf
    return math.copysign(size, sign)


def flushed(number, kind):
    return math.copysign(0, number) if abs(number) < 2.0 ** least_exponent(kind) else number


def fused(a, b, c, mode="rn"):
    """a * b + c, unrounded."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    if exact := Fraction(a) * Fraction(b) + Fraction(c):
        return exact
    signs = math.copysign(1, a) * math.copysign(1, b), math.copysign(1, c)
    return 0.0 * (signs[0] if signs[0] == signs[1] else -1 if mode == "rm" else 1)


def is_same(a, b):
    return (a != a and b != b) or (a == b and math.copysign(1, a) == math.copysign(1, b))
