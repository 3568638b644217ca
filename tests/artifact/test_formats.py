import gguf
import numpy as np
import pytest
import torch

from infc.artifact.formats import FORMATS, Quantized, format_for, packed_bytes
from infc.artifact.packing import pack, pack_dense, unpack
from infc.artifact.pages import CACHE_FORMATS, PageLayout
from infc.artifact.random_weights import random_fields, random_weight

QUANTIZED = [name for name, format in FORMATS.items() if isinstance(format, Quantized)]


def gguf_blocks(format, fields):
    """The same fields in GGUF's own block layout."""
    codes = fields.codes.reshape(-1, format.block)
    scale = fields.scales.reshape(-1, 1).view("u1")
    if format.name == "q8_0":
        return np.hstack([scale, codes ^ 128])
    if format.block == 32:
        minimum = [(-fields.offsets).reshape(-1, 1).view("u1")] if format.has_offset else []
        top = [np.packbits(codes >> 4, axis=1, bitorder="little")] if format.bits == 5 else []
        return np.hstack([scale, *minimum, *top, codes[:, :16] & 15 | codes[:, 16:] << 4])
    small = fields.group_scales.reshape(len(codes), -1)
    if format.name == "q6_k":
        low, high = codes.reshape(-1, 2, 2, 64) & 15, codes.reshape(-1, 2, 4, 32) >> 4
        tops = sum(high[:, :, index] << 2 * index for index in range(4))
        return np.hstack(
            [(low[:, :, 0] | low[:, :, 1] << 4).reshape(-1, 128), tops.reshape(-1, 64), small ^ 128, scale]
        )
    minimums, pairs = fields.group_offsets.reshape(-1, 8), codes.reshape(-1, 4, 2, 32) & 15
    six_bits = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (small, minimums)]
    six_bits.append(small[:, 4:] & 15 | minimums[:, 4:] << 4)
    top = (
        [np.packbits(codes.reshape(-1, 8, 32) >> 4, axis=1, bitorder="little")[:, 0]]
        if format.bits == 5
        else []
    )
    nibbles = (pairs[:, :, 0] | pairs[:, :, 1] << 4).reshape(-1, 128)
    return np.hstack([scale, fields.offsets.reshape(-1, 1).view("u1"), *six_bits, *top, nibbles])


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_packed_matrix_has_exactly_the_values_that_gguf_gives(name):
    format = FORMATS[name]
    fields = random_fields(np.random.default_rng(0), format, 70, 3 * format.block, 0.02)
    expected = gguf.quants.dequantize(
        gguf_blocks(format, fields).reshape(70, -1), gguf.GGMLQuantizationType[name.upper()]
    )
    matrix = pack(format, fields)
    np.testing.assert_array_equal(matrix.dense(), expected)
    np.testing.assert_array_equal(unpack(format, matrix.words).codes[:70, : 3 * format.block], fields.codes)


@pytest.mark.parametrize("name", FORMATS)
def test_packing_costs_under_five_percent_more_than_gguf(name):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    assert 1 <= packed_bytes(FORMATS[name], 4096, 4096) / (4096 * 4096 / block * size) < 1.05


@pytest.mark.parametrize(
    ("name", "dtype"), [("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)]
)
def test_dense_formats_round_as_torch_does(name, dtype):
    values = np.random.default_rng(0).standard_normal((13, 70), np.float32)
    np.testing.assert_array_equal(
        pack_dense(FORMATS[name], values).dense(), torch.tensor(values).to(dtype).float()
    )


def test_rows_that_a_block_does_not_divide_take_a_narrower_format():
    assert [format_for(name, 576).name for name in ("q4_k", "q5_k", "q6_k", "q8_0")] == [
        "q5_0",
        "q5_1",
        "q8_0",
        "q8_0",
    ]
    assert [format_for("q5_k", columns).name for columns in (512, 40)] == ["q5_k", "f16"]


def test_a_repeating_random_matrix_multiplies_like_its_whole_form():
    matrix = random_weight("w", "q4_k", (1000, 256))
    inputs = np.random.default_rng(0).standard_normal((3, 256), np.float32)
    whole = type(matrix)(matrix.format, 1000, 256, matrix.whole())
    assert len(matrix.words) < len(whole.words)
    np.testing.assert_allclose(matrix.multiply(inputs), inputs @ whole.dense().T, atol=1e-5)


def test_fp8_pages_round_as_torch_does():
    values = np.random.default_rng(0).standard_normal((32, 3, 24), np.float32) * np.logspace(
        -4, 2, 24, dtype="f4"
    )
    scales = torch.tensor(values).abs().amax(-1, keepdim=True) / 448
    expected = (torch.tensor(values) / scales).to(torch.float8_e4m3fn).float() * scales
    for transposed in False, True:
        layout = PageLayout(CACHE_FORMATS["fp8"], 3, 24, transposed)
        np.testing.assert_array_equal(layout.read(layout.write(values)), expected)
