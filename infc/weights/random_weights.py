"""Weights for `--weights random` and for kernel checks, the same for the same name on any machine."""

import zlib
from dataclasses import replace

import numpy as np

from infc.formats.packing import PackedMatrix, QuantizedFields, dequantize, pack, pack_dense
from infc.formats.weights import FORMATS, DenseFormat, QuantizedFormat

DISTINCT_ROWS = 448
"""Larger matrices repeat, which fills them at memory speed. No tile size is a multiple of this."""


def random_weight(name: str, format_name: str, shape: tuple[int, ...]) -> PackedMatrix | np.ndarray:
    """A plain table, or a packed matrix that keeps the size of what it multiplies."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    if format_name == "table":
        return generator.standard_normal(shape, np.float32) * np.float32(0.7)
    format, (rows, columns) = FORMATS[format_name], shape
    distinct, deviation = min(rows, DISTINCT_ROWS), columns**-0.5
    if isinstance(format, DenseFormat):
        matrix = pack_dense(format, generator.standard_normal((distinct, columns), np.float32) * deviation)
    else:
        matrix = pack(format, random_fields(generator, format, distinct, columns, deviation))
    return PackedMatrix(format, rows, columns, matrix.words)


def random_fields(
    generator: "np.random.Generator", format: QuantizedFormat, rows: int, columns: int, deviation: float
) -> QuantizedFields:
    """Fields that use every code, for weights near zero mean with roughly the given deviation."""
    if format.scale_type != "f16" or format.codebook:
        return _random_centred(generator, format, rows, columns, deviation)
    levels, largest = 2**format.bits, format.largest_group_scale
    blocks, groups = columns // format.block, columns // format.group * format.two_level
    step = deviation * 12**0.5 / levels / (0.75 * largest or 1)
    scales = step * generator.uniform(0.7, 1.3, (rows, blocks))
    offsets = scales * (levels - 1) / 2 * generator.uniform(0.9, 1.1, scales.shape)
    sizes = generator.integers(largest // 2, largest + 1, (rows, groups))
    signs = generator.choice([-1, 1], sizes.shape) if format.scale_zero else 1
    group_offsets = (sizes + generator.integers(-3, 4, sizes.shape)).clip(0, largest)
    return QuantizedFields(
        codes=generator.integers(0, levels, (rows, columns), np.uint8),
        scales=scales.astype(np.float16),
        offsets=offsets[:, : blocks * format.has_offset].astype(np.float16),
        group_scales=(format.scale_zero + signs * sizes).astype(np.uint8),
        group_offsets=group_offsets[:, : groups * format.has_offset].astype(np.uint8),
    )


def _random_centred(
    generator: "np.random.Generator", format: QuantizedFormat, rows: int, columns: int, deviation: float
) -> QuantizedFields:
    """Random fields for a format with no offset. The scales are set from the values that they give."""
    blocks, groups = (rows, -(-columns // format.block)), (rows, -(-columns // format.group))
    codes = generator.integers(0, 2**format.bits, (rows, columns), np.uint8)
    if format.is_fp8:
        codes[codes & 127 == 127] -= 1
    zero, largest, power = format.scale_zero, format.largest_group_scale, round(np.log2(deviation))
    low, high = {
        "int": (0 if zero else largest // 2, zero + largest),
        "e4m3": (96, 126),
        "e8m0": (124 + power, 126 + power),
    }[format.group_scale_type]
    fields = QuantizedFields(
        codes,
        generator.uniform(0.7, 1.3, blocks),
        group_scales=generator.integers(low, high + 1, groups, np.uint8),
        zeros=generator.integers(-1, 2, blocks) + 2 ** (format.bits - 1),
    )
    scales = fields.scales * deviation / dequantize(format, fields)[:8].std()
    return replace(fields, scales=scales.astype(np.float32 if format.zero_points == "apart" else np.float16))
