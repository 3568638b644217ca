import gguf
import numpy as np
import pytest
import torch

from infc.formats.kv_cache import CACHE_FORMATS, PageLayout
from infc.formats.packing import dequantize, pack, pack_dense
from infc.formats.weights import FORMATS, QuantizedFormat, format_for, packed_bytes
from infc.weights.encodings import ENCODINGS, EncodedMatrix
from infc.weights.gguf_blocks import BLOCK_TYPES
from infc.weights.random_weights import random_fields, random_weight

QUANTIZED = [name for name, format in FORMATS.items() if isinstance(format, QuantizedFormat)]
NATIVE = [name for name, kind in BLOCK_TYPES.items() if not kind.is_widened]


def test_every_type_that_gguf_reads_has_an_encoding():
    assert {kind.name for kind in gguf.quants._type_traits} == {*BLOCK_TYPES, "BF16"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_any_blocks_of_a_gguf_type_pack_to_exactly_the_values_that_gguf_gives(name):
    kind, format = gguf.GGMLQuantizationType[name], FORMATS[BLOCK_TYPES[name].format]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (70, 3 * size), np.uint8)
    if name == "NVFP4":
        data.reshape(-1, size)[:, :4] &= 127
    fields = ENCODINGS[f"gguf.{name}"](EncodedMatrix(format, 3 * block, data, {}, {}), np.arange(3, 70))
    expected, actual = gguf.quants.dequantize(data[3:], kind), pack(format, fields).dense()
    # Random bytes also make scales that are not numbers.
    known = np.isfinite(expected)
    assert known.mean() > 0.8
    np.testing.assert_array_equal(actual[known], expected[known])


@pytest.mark.parametrize("name", QUANTIZED)
def test_packing_loses_nothing(name):
    format = FORMATS[name]
    columns = 3 * format.block + 32 * (
        format.block > 32 and not format.narrow and not format.has_integer_groups
    )
    fields = random_fields(np.random.default_rng(0), format, 70, columns, 0.02)
    values = pack(format, fields).dense()
    np.testing.assert_array_equal(values, dequantize(format, fields))
    assert 0.01 < values.std() < 0.04


@pytest.mark.parametrize("name", [*NATIVE, "F32", "F16", "BF16"])
def test_packing_costs_under_five_percent_more_than_gguf(name):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert 1 <= packed_bytes(FORMATS[name.lower()], 4096, 4096) / (4096 * 4096 / block * size) < 1.05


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
