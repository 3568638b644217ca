import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

from infc.build_cache.store import BuildCache
from infc.compiler.backends.cpu.c_compiler import CCompiler, instruction_sets
from infc.formats.packing import PackedMatrix
from infc.formats.weights import FORMATS, QUANT_TARGETS
from infc.templates.c.library import render_quantizer
from infc.weights.weight_packer import NotFinite, Quantizer, needs_search

# The mean squared error of `ggml_quantize_chunk` in llama-cpp-python 0.3.38, on `weights(tails)`.
# The gguf package cannot make these types.
LLAMA_CPP_ERRORS = {
    ("q4_k", 3): 2.7191e-05,
    ("q4_k", 30): 5.6523e-06,
    ("q5_k", 3): 7.1656e-06,
    ("q5_k", 30): 1.4349e-06,
    ("q6_k", 3): 2.0912e-06,
    ("q6_k", 30): 3.5276e-07,
    # From llama.cpp b9222.
    ("q2_k", 3): 3.8582e-04,
    ("q2_k", 30): 9.7875e-05,
    ("q3_k", 3): 1.1142e-04,
    ("q3_k", 30): 2.5453e-05,
    ("iq4_nl", 3): 3.3420e-05,
    ("iq4_nl", 30): 6.3793e-06,
    ("iq4_xs", 3): 3.4157e-05,
    ("iq4_xs", 30): 6.4779e-06,
    ("nvfp4", 3): 2.6426e-05,
    ("nvfp4", 30): 1.0152e-05,
}


def weights(tails):
    """Student's t, whose tails are heavier with fewer degrees of freedom, in rows of unequal size."""
    generator = np.random.RandomState(tails)
    return (generator.standard_t(tails, (100, 1024)) * generator.uniform(0.01, 0.05, (100, 1))).astype(
        np.float32
    )


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(each, id=each.name, marks=[pytest.mark.slow] * bool(index))
        for index, each in enumerate(instruction_sets())
    ],
)
def rounded(request, tmp_path_factory):
    source = render_quantizer([FORMATS[name] for name in QUANT_TARGETS if needs_search(FORMATS[name])])
    CCompiler().build(
        source, library := tmp_path_factory.mktemp("quantizer") / "quantize.so", request.param, BuildCache()
    )
    quantizer = Quantizer(library.read_bytes())
    return lambda name, values: PackedMatrix(
        FORMATS[name], *values.shape, quantizer.pack(FORMATS[name], values)
    ).dense()


@pytest.mark.parametrize("tails", [3, 30])
@pytest.mark.parametrize(
    "name", [name for name in QUANT_TARGETS if name not in ("f32", "f16", "bf16", "fp8")]
)
def test_the_error_is_at_most_five_percent_over_llama_cpp(rounded, name, tails):
    values = weights(tails)
    if (name, tails) in LLAMA_CPP_ERRORS:
        theirs = LLAMA_CPP_ERRORS[name, tails]
    else:
        kind = gguf.GGMLQuantizationType[name.upper()]
        theirs = np.square(gguf.quants.dequantize(gguf.quants.quantize(values, kind), kind) - values).mean()
    assert np.square(rounded(name, values) - values).mean() <= 1.05 * theirs


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "q5_1", "q8_0", "fp8"])
def test_flat_and_one_sided_rows_survive(rounded, name):
    ramp = np.linspace(0, 1, 256)
    values = np.array([0 * ramp, 0 * ramp + 0.5, 0 * ramp - 0.5, ramp, -ramp, ramp == 1], np.float32)
    np.testing.assert_allclose(rounded(name, values), values, atol=0.04)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_the_source_type_does_not_change_the_result(rounded, dtype):
    values = weights(3).astype(dtype)
    np.testing.assert_array_equal(rounded("q5_k", values), rounded("q5_k", values.astype(np.float32)))


def test_fp8_rounds_as_torch_does_with_a_scale_for_128_columns(rounded):
    blocks = torch.tensor(weights(3)).reshape(100, -1, 128)
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    expected = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
    np.testing.assert_array_equal(rounded("fp8", weights(3)), expected.reshape(100, -1))


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "mxfp4"])
def test_zero_rows_and_rows_that_end_inside_a_block_survive(rounded, name):
    values = weights(30)[:, :288] * (np.arange(100)[:, None] > 0)
    assert np.square(rounded(name, values) - values).mean() < 0.02 * np.square(values).mean()
    assert not rounded(name, values)[0].any()


@pytest.mark.parametrize("name", ["q4_k", "nvfp4"])
def test_a_nan_is_refused(rounded, name):
    values = weights(3)
    values[99, 1000] = np.nan
    with pytest.raises(NotFinite):
        rounded(name, values)
