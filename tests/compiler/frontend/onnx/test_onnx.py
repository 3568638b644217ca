"""Graphs written with onnx.helper, against ONNX Runtime."""

import json

import ml_dtypes
import numpy as np
import pytest

import support
from infc.errors import InfcError
from infc.formats.packing import pack
from infc.formats.weights import FORMATS
from infc.weights.checkpoint_reader import CheckpointReader
from onnx_support import FLOAT, INT64, Decoder, Net, causal, layers, runtime_logits, session, traced_logits

[TOKENS] = support.sequences(70)
RUNTIME = {"domain": "com.microsoft"}


def window(size):
    return lambda net, query, key: net.And(causal(net, query, key), net.Less(net.Sub(query, key), size))


def chunks(net, query, key):
    return net.And(causal(net, query, key), net.Equal(net.Div(query, 64), net.Div(key, 64)))


def read(folder, decoder, config=None, **reading):
    (folder / "config.json").write_text(
        json.dumps({"max_position_embeddings": 160} if config is None else config)
    )
    return support.read_source(decoder.save(folder / "model.onnx"), **reading)


def assert_matches(folder, source, tokens=TOKENS):
    expected = runtime_logits(folder / "model.onnx", tokens)
    np.testing.assert_allclose(traced_logits(folder, source, tokens)[-len(expected) :], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "scale", "size"),
    [
        ({"attention": "grouped"}, 0.25, 0),
        ({"attention": "grouped", "local_window_size": 9, "scale": 0.5}, 0.5, 9),
        ({"attention": "standard"}, 0.25, 0),
        ({"attention": "standard", "mask": None, "is_causal": 1}, 0.25, 0),
        ({"attention": "standard", "mask": window(50), "cache": False}, 0.25, 50),
        ({"attention": "multi_head", "mask": window(5)}, 0.25, 5),
        ({"attention": "spelled_out", "mask": window(50)}, 0.25, 50),
        ({"attention": "spelled_out", "cache": False}, 0.25, 0),
    ],
)
def test_attention_in_any_form_is_one_op_and_matches_onnx_runtime(tmp_path, settings, scale, size):
    source = read(tmp_path, Decoder(**settings))
    assert_matches(tmp_path, source)
    [(kernels, *attention, _)] = layers(source)
    assert kernels == ["linear", "rows_attention", "linear"]
    assert attention == [scale, size]


@pytest.mark.parametrize(
    "after",
    [
        lambda net, x: net.Gelu(
            net.LayerNormalization(x, net.weight(64), net.weight(64)), approximate="tanh"
        ),
        lambda net, x: net.FastGelu(net.QuickGelu(x, **RUNTIME), net.weight(64), **RUNTIME),
        lambda net, x: net.SkipLayerNormalization(x, net.Relu(x), *net.weight(3, 64), **RUNTIME),
        lambda net, x: net.SkipSimplifiedLayerNormalization(x, net.Erf(x), *net.weight(2, 64), **RUNTIME),
        lambda net, x: net.Div(x, net.Sqrt(net.ReduceMean(net.Pow(net.Clip(x, -0.5, 0.3), 2.0), [-1]))),
        lambda net, x: net.Unsqueeze(
            net.Gemm(net.Squeeze(x, [0]), net.weight(64, 64), net.weight(64), transB=1, alpha=0.5, beta=2.0),
            [0],
        ),
        lambda net, x: net.Mul(x, net.CumSum(net.weight(64) / 64, 0)),
        lambda net, x: net.Slice(x, [-1], [2**40], [1]),
    ],
)
def test_ops_on_a_tokens_row_match_onnx_runtime(tmp_path, after):
    assert_matches(tmp_path, read(tmp_path, Decoder(after=after)))


def length_of(net):
    return net.Cast(net.length, to=FLOAT)


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"softcap": 30.0}, "GroupQueryAttention with softcap"),
        ({"rotary_interleaved": 1}, "GroupQueryAttention with rotary_interleaved"),
        ({"causal": 0}, "GroupQueryAttention has an attention mask that is neither causal"),
        ({"attention": "standard", "mask": None}, "Attention has an attention mask that is neither causal"),
        ({"attention": "standard", "mask": chunks}, "neither causal nor a sliding window"),
        ({"attention": "standard", "left_window": 3}, "Attention has operands or attributes .*left_window"),
        (
            {"attention": "standard", "mask": lambda net, q, k: net.Cast(net.Sub(k, q), to=FLOAT)},
            "adds a bias",
        ),
        (
            {"attention": "spelled_out", "change": lambda net, scores: net.Tanh(scores)},
            "Tanh puts a soft cap",
        ),
        ({"attention": "spelled_out", "repeat_axis": 1}, "neighbouring query heads"),
        ({"after": lambda net, x: net.CumSum(x, 1)}, "CumSum has no kernel"),
        ({"after": lambda net, x: net.Sub(x, net.ReduceMean(x, [1]))}, "ReduceMean mixes tokens"),
        ({"after": lambda net, x: net.Add(x, net.Slice(x, [-1], [2**40], [1]))}, "last token mixes tokens"),
        ({"after": lambda net, x: net.Slice(x, [-1], [-(2**40)], [2], [-1])}, "Slice takes a strided slice"),
        ({"after": lambda net, x: net.Mul(x, length_of(net))}, "depends on how many tokens"),
        (
            {"after": lambda net, x: net.Mul(x, net.Mul(length_of(net), net.weight(64)))},
            "depends on how many",
        ),
        ({"after": lambda net, x: net.Cast(net.Cast(x, to=INT64), to=FLOAT)}, "Cast rounds to I64"),
    ],
)
def test_what_the_ir_cannot_hold_is_refused_by_name(tmp_path, settings, phrase):
    with pytest.raises(InfcError, match=f"Unsupported op in .*model.onnx: .*{phrase}"):
        read(tmp_path, Decoder(**settings))


def test_a_graph_with_fixed_lengths_or_no_token_ids_is_refused(tmp_path):
    decoder = Decoder()
    decoder.proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 8
    with pytest.raises(InfcError, match="token axis of input_ids has a fixed length"):
        read(tmp_path, decoder)
    decoder.proto.graph.input[0].type.tensor_type.elem_type = FLOAT
    with pytest.raises(InfcError, match="no input_ids"):
        read(tmp_path, decoder)


def test_the_context_comes_from_the_config_or_the_rotary_tables(tmp_path):
    assert read(tmp_path, Decoder(), {}).max_context == 160
    assert read(tmp_path, Decoder(), {"n_positions": 100}).max_context == 100
    assert read(tmp_path, Decoder("spelled_out"), max_context=12).max_context == 12
    with pytest.raises(InfcError, match="beyond the model's 160 positions"):
        read(tmp_path, Decoder(), max_context=161)
    with pytest.raises(InfcError, match="--max-context 160 or less"):
        layers(read(tmp_path, Decoder(), {}, max_context=161))
    with pytest.raises(InfcError, match="Leave out --rope-scaling"):
        read(tmp_path, Decoder(), rope_scaling={"rope_type": "linear", "factor": 2})


def test_a_table_that_goes_by_length_is_the_short_one_unless_more_is_asked_for(tmp_path):
    source = read(tmp_path, Decoder(long_from=60))
    assert source.max_context == 60
    assert_matches(tmp_path, source, TOKENS[:60])
    assert_matches(tmp_path, read(tmp_path, Decoder(long_from=60), max_context=100))


@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_that_is_written_twice_is_stored_once(tmp_path, tied):
    source = read(tmp_path, Decoder(tied=tied))
    assert_matches(tmp_path, source)
    assert (
        sum(support.VOCABULARY in stored.tensor.extent.shape for stored in source.weight_sources.values())
        == 2 - tied
    )


def packed_values(folder, source, shape):
    """Of the graph's one quantised matrix, packed in two pieces."""
    [stored] = [stored for stored in source.weight_sources.values() if stored.encoding]
    format, sources = FORMATS[stored.format], CheckpointReader(folder.joinpath)
    pieces = [pack(format, sources.fields(stored, shape, *rows)).dense() for rows in ((0, 33), (33, None))]
    return stored.format, np.concatenate(pieces)


def widened(columns, multiply):
    """Has the decoder multiply by a matrix of [64, columns]."""
    return lambda net, x: multiply(net, net.MatMul(x, net.weight(64, columns)))


def runtime_matrix(columns, multiply):
    net = Net()
    model = net.model({"x": (FLOAT, [columns, columns])}, {"y": multiply(net, "x")})
    return session(model.SerializeToString()).run(None, {"x": np.eye(columns, dtype=np.float32)})[0].T


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def random_scales(*shape):
    return np.random.default_rng(shape).normal(0, 0.02, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("bits", "block", "columns", "zeros", "half", "format"),
    [
        (4, 32, 96, False, False, "int4_g32"),
        (4, 32, 80, False, True, "q4_0"),
        (4, 32, 96, True, False, "int4_g32zw"),
        (4, 128, 320, True, True, "int4_g128z"),
        (4, 512, 1024, False, True, "int4_g256"),
        (8, 32, 64, False, True, "q8_0"),
        (8, 64, 192, True, False, "int8_g64zw"),
        (2, 32, 160, True, False, "int2_g32zw"),
    ],
)
def test_matmul_nbits_is_repacked_without_loss(tmp_path, bits, block, columns, zeros, half, format):
    count = -(-columns // block)
    scales = random_scales(64 * count).astype(np.float16 if half else np.float32)

    def multiply(net, x, scales=scales):
        points = [random_bytes(64, -(-count * bits // 8))] if zeros else []
        codes = random_bytes(64, count, block * bits // 8)
        return net.MatMulNBits(
            x, codes, scales, *points, K=columns, N=64, bits=bits, block_size=block, **RUNTIME
        )

    source = read(tmp_path, Decoder(after=widened(columns, multiply)))
    found, values = packed_values(tmp_path, source, (64, columns))
    assert found == format
    expected = runtime_matrix(columns, lambda net, x: multiply(net, x, scales.astype(np.float32)))
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize("axis", [0, 1])
def test_dequantize_linear_is_repacked_without_loss(tmp_path, axis, dtype, zeros):
    def multiply(net, x):
        arrays = random_bytes(96, 64).astype(dtype), random_scales(3, 64), random_bytes(3, 64).astype(dtype)
        operands = [array.T.copy() if axis else array for array in arrays[: 2 + zeros]]
        matrix = net.DequantizeLinear(*operands, axis=axis, block_size=32)
        return net.MatMul(x, net.Transpose(matrix) if axis else matrix)

    _, values = packed_values(tmp_path, read(tmp_path, Decoder(after=widened(96, multiply))), (64, 96))
    np.testing.assert_array_equal(values, runtime_matrix(96, multiply))


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(ml_dtypes.int4, 4), (ml_dtypes.uint4, 4), (np.uint8, 4), (np.uint8, 8)]
)
def test_a_quantised_embedding_matches_onnx_runtime(tmp_path, dtype, bits, zeros):
    each = 8 // bits if dtype is np.uint8 else 1

    def after(net, x):
        points = [random_bytes(300, -(-3 // each)).astype(dtype)] if zeros else []
        operands = random_bytes(300, 96 // each).astype(dtype), "input_ids", random_scales(300, 3), *points
        rows = net.GatherBlockQuantized(*operands, bits=bits, block_size=32, **RUNTIME)
        return net.Add(x, net.MatMul(rows, net.weight(96, 64)))

    assert_matches(tmp_path, read(tmp_path, Decoder(after=after)))


@pytest.mark.parametrize(
    ("block", "extra", "options", "phrase"),
    [
        (16, [], {}, "blocks of 16"),
        (32, [random_scales(64, 2)], {}, "zero points that are not packed integers"),
        (32, ["", np.arange(64, dtype=np.int32) % 2], {}, "g_idx"),
        (32, [], {"weight_prepacked": 1}, "prepacked"),
        (32, [], {"N": 128}, "sizes do not match"),
    ],
)
def test_blocks_that_no_format_holds_are_refused(tmp_path, block, extra, options, phrase):
    operands = random_bytes(64, 64 // block, block // 2), random_scales(64, 64 // block), *extra
    options = {"K": 64, "N": 64, "block_size": block} | RUNTIME | options
    with pytest.raises(InfcError, match=f"MatMulNBits .*{phrase}"):
        read(tmp_path, Decoder(after=lambda net, x: net.MatMulNBits(x, *operands, **options)))
