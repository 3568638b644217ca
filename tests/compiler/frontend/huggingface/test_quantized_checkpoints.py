import json
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import infc
import support
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.compiler.frontend.huggingface.quantization import MatrixModule, find_quantized
from infc.compiler.frontend.huggingface.quantization_configs import read_quantization
from infc.compiler.frontend.huggingface.safetensors_files import list_tensors
from infc.compiler.frontend.registry import open_model
from infc.errors import InfcError
from infc.formats.packing import PackedMatrix, pack, pack_dense
from infc.formats.weights import FORMATS, DenseFormat
from infc.hub.folder import ModelFolder
from infc.ir.evaluator import Evaluator
from infc.passes.options import PassOptions
from infc.passes.pipeline import run_passes
from infc.weights.checkpoint_reader import CheckpointReader
from infc.weights.encodings import unpack_bits
from infc.weights.weight_packer import NotFinite, repack
from quantized_models import awq, compressed, fp8, gptq, write_quantized
from quantized_samples import FINGERPRINTS, INPUTS, OUTPUTS, SAMPLES, fingerprint

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}


def compressed_settings(targets=("Linear",), format="pack-quantized", ignore=(), **weights):
    groups = {"group_0": {"targets": targets, "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ignore}


def write_config(folder, settings):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))


def read_module(folder, settings, tensors, shape, role="linear"):
    """The format, and the values that are read from the files, which packing must keep."""
    write_config(folder, settings)
    save_file(
        {f"module.{word}": each.contiguous() for word, each in tensors.items()}, folder / "model.safetensors"
    )
    stored = {
        name.removeprefix("module."): tensor for name, tensor in list_tensors(ModelFolder(folder)).items()
    }
    sources = CheckpointReader(folder.joinpath)
    found = find_quantized(
        MatrixModule("module", role, *shape, False, False), stored, read_quantization(folder), sources
    )
    values = sources.values(found.source, shape)
    if found.source.format:
        format = FORMATS[found.format]
        kept = PackedMatrix(format, *shape, repack(format, sources.fields(found.source, shape))).dense()
        np.testing.assert_array_equal(
            kept if found.column_places is None else kept[:, found.column_places], values
        )
    np.testing.assert_array_equal(sources.values(found.source, shape, 11, 29), values[11:29])
    return found.format, values


@given(st.sampled_from([2, 3, 4, 8]), st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=12))
def test_words_unpack_as_the_digits_of_one_long_number(bits, words):
    number = sum(word << 32 * index for index, word in enumerate(words))
    digits = [number >> bits * index & 2**bits - 1 for index in range(32 * len(words) // bits)]
    assert unpack_bits(np.array([words, words], "u4", order="F").view("i4"), bits).tolist() == [
        digits,
        digits,
    ]


@pytest.mark.parametrize("name", SAMPLES)
def test_values_equal_those_of_the_library_that_writes_them(tmp_path, name):
    shape, role = ((INPUTS, OUTPUTS), "embedding") if "embedding" in name else ((OUTPUTS, INPUTS), "linear")
    _, values = read_module(tmp_path, *SAMPLES[name], shape, role)
    assert fingerprint(values) == FINGERPRINTS[name]


BLOCKS = {"strategy": "block", "block_structure": [16, 128]}
UNEVEN, FLOAT = {"symmetric": False}, {"type": "float"}


@pytest.mark.parametrize(
    ("packing", "weights", "scale_type", "expected"),
    [
        ("pack", {"num_bits": 4, "group_size": 32}, torch.float16, "q4_0"),
        ("pack", {"num_bits": 8, "group_size": 32}, torch.float16, "q8_0"),
        ("pack", {"num_bits": 4, "group_size": 32}, torch.bfloat16, "int4_g32"),
        ("pack", {"num_bits": 4, "group_size": 128} | UNEVEN, torch.bfloat16, "int4_g128z"),
        ("pack", {"num_bits": 3, "group_size": 192} | UNEVEN, torch.float32, "int3_g64zw"),
        ("pack", {"num_bits": 2, "strategy": "channel"} | UNEVEN, torch.float16, "int2_g128z"),
        ("pack", {"num_bits": 4, "strategy": "tensor"} | UNEVEN, torch.float16, "int4_g128z"),
        ("int", {"num_bits": 8, "strategy": "channel"}, torch.bfloat16, "int8_g128"),
        ("int", {"num_bits": 8} | BLOCKS | UNEVEN, torch.float32, "int8_g128zw"),
        ("int", {"num_bits": 4, "group_size": 64}, torch.float16, "int4_g64"),
        ("float", FLOAT | {"strategy": "tensor"}, torch.bfloat16, "fp8"),
        ("float", FLOAT | {"strategy": "channel"}, torch.float32, "fp8"),
        ("float", FLOAT | {"group_size": 128}, torch.float16, "fp8"),
        ("float", FLOAT | BLOCKS, torch.bfloat16, "fp8"),
        ("nvfp4-pack", FLOAT | {"num_bits": 4, "group_size": 16, "strategy": "tensor_group"}, None, "nvfp4"),
        ("mxfp4-pack", FLOAT | {"num_bits": 4, "group_size": 32}, None, "mxfp4"),
    ],
)
def test_values_equal_those_of_compressed_tensors(tmp_path, packing, weights, scale_type, expected):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    torch.manual_seed(0)
    scheme = QuantizationScheme(targets=["Linear"], weights={"num_bits": 8} | weights)
    compressor = BaseCompressor.get_value_from_registry(f"{packing}-quantized")
    grid = {"tensor": (1,), "channel": (40, 1), "block": (3, 3)}.get(scheme.weights.strategy)
    grid, half = grid or (40, 384 // scheme.weights.group_size), 1 << scheme.weights.num_bits - 1
    plain = {"weight": torch.randn(40, 384), "weight_scale": ((1 + torch.rand(grid)) / half).to(scale_type)}
    if expected == "nvfp4":
        # The library rounds the products to bf16, which holds them if the divisor is a power of two.
        plain["weight_global_scale"], plain["weight_scale"] = torch.tensor([64.0]), plain["weight_scale"] * 99
    if not scheme.weights.symmetric:
        plain["weight_zero_point"] = torch.randint(-half, half, grid, dtype=torch.int8)
    tensors = compressor.compress(plain, scheme)
    settings = compressed_settings(format=f"{packing}-quantized", **scheme.weights.model_dump(mode="json"))
    format, values = read_module(tmp_path, settings, tensors, (40, 384))
    widened = {"weight_scale": tensors["weight_scale"].float()} if scale_type else {}
    np.testing.assert_array_equal(values, compressor.decompress(tensors | widened, scheme)["weight"].float())
    assert format == expected


@pytest.mark.parametrize(
    ("block", "scale_format"),
    [(None, "float"), ((1, 256), "float"), ((16, 128), "float"), ((16, 128), "ue8m0")],
)
def test_values_equal_those_of_the_fp8_in_transformers(tmp_path, block, scale_format):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_format)
    quantizer, weight = SimpleNamespace(quantization_config=config), torch.randn(48, 256).cumsum(0).cumsum(1)
    made = Fp8Quantize(quantizer).convert({"module.weight": [weight]})
    tensors = {name.removeprefix("module."): tensor for name, tensor in made.items()}
    format, values = read_module(tmp_path, config.to_dict(), tensors, (48, 256))
    expected = Fp8Dequantize(quantizer).convert(
        tensors | {"weight_scale_inv": tensors["weight_scale_inv"].float()}
    )
    np.testing.assert_array_equal(values, expected["weight"])
    assert format == "fp8"


def test_zero_points_are_kept_unless_all_of_them_are_centred(tmp_path):
    for symmetric, expected in (True, "q4_0"), (False, "int4_g32z"):
        tensors, wanted = gptq((32, 64), symmetric=symmetric)
        format, values = read_module(tmp_path, GPTQ, tensors | {"bias": torch.zeros(32)}, (32, 64))
        np.testing.assert_array_equal(values, wanted)
        assert format == expected


def act_order(name, shape):
    """K shares Q's order, as it does in real files, and the others each have their own."""
    order = zlib.crc32(name.replace("k_proj", "q_proj").encode())
    if "embed" not in name:
        return gptq(shape, 8 if "down" in name else 4, 64 if "down" in name else 32, "up" not in name, order)
    return None


ACT_ORDER = GPTQ | {"desc_act": True, "lm_head": True}
ACT_ORDER |= {"dynamic": {r"+:.*down": {"bits": 8, "group_size": 64}, ".*up_proj": {"sym": False}}}
MODELS = {
    "act-order with a head that was tied": (
        "llama3",
        ACT_ORDER,
        act_order,
        {"q4_0", "int8_g64", "int4_g32z"},
    ),
    "act-order with fused projections": (
        "phi3",
        compressed_settings(["Linear", "Embedding"], num_bits=4, group_size=32, actorder="group"),
        lambda name, shape: compressed(shape, order=None if "embed" in name else len(name)),
        {"q4_0"},
    ),
    "Conv1D": (
        "gpt2",
        GPTQ | {"bits": 3, "modules_in_block_to_quantize": [["attn.c_attn"], ["mlp.c_fc", "mlp.c_proj"]]},
        lambda name, shape: gptq(shape, 3, order=len(name)) if "c_attn" in name or "mlp" in name else None,
        {"int3_g32"},
    ),
    "biases and a plain module": (
        "qwen2",
        AWQ | {"modules_to_not_convert": ["k_proj"]},
        lambda name, shape: awq(shape) if "proj" in name and "k_proj" not in name else None,
        {"int4_g32z"},
    ),
    "a tied embedding": (
        "llama3",
        compressed_settings(["Linear", "Embedding"], num_bits=4, group_size=32),
        lambda name, shape: None if name == "lm_head" else compressed(shape),
        {"q4_0"},
    ),
    "fp8": (
        "phi3",
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        lambda name, shape: fp8(shape) if "proj" in name else None,
        {"fp8"},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_sharded_model_matches_transformers_and_its_config_tells_its_formats(tmp_path, caplog, name):
    family, settings, quantize, formats = MODELS[name]
    model = write_quantized(tmp_path, family, settings, quantize, shards=3, dtype="float32")
    source, sources = support.read_source(tmp_path), CheckpointReader(tmp_path.joinpath)
    assert set(source.formats.values()) == {"f32", *formats}
    assert bool(source.column_places) == (name.startswith("act-order") or name == "Conv1D")
    assert caplog.text.count("scales for activations") == (name == "fp8")
    passes = run_passes(
        source.module, PassOptions(64, source_formats=source.formats, column_places=source.column_places)
    )
    *_, (_, module) = passes

    def weight(op):
        if op["name"] in module.constants:
            return module.constants[op["name"]]
        format, stored_as, shape = (
            FORMATS.get(op["dtype"].removeprefix("packed.")),
            source.weight_source(op),
            op["shape"],
        )
        if not isinstance(format, DenseFormat):
            return pack(format, sources.fields(stored_as, shape))
        values = sources.values(stored_as, shape)
        return values if op["dtype"] == "f32" else pack_dense(format, values)

    prompts = support.sequences(20, 7)
    [(_, step)] = support.ragged_steps(prompts, 20)
    expected = [support.reference_logits(model, prompt)[-1] for prompt in prompts]
    # The cache is fp16.
    np.testing.assert_allclose(Evaluator(weight, 128).run(module, step)[-1], expected, atol=2e-2)
    guessed = support.read_source(tmp_path, with_weights=False).formats
    # The config does not tell that compressed-tensors' scales are fp16 in an fp32 model.
    alike = {"q4_0": "int4_g32"} if "config_groups" in settings else {}
    assert guessed == {tensor: alike.get(format, format) for tensor, format in source.formats.items()}


def test_a_base_models_tensors_are_found_without_its_prefix(tmp_path):
    write_quantized(tmp_path, *MODELS["Conv1D"][:3])
    before, file = support.read_source(tmp_path).formats, tmp_path / "model.safetensors"
    tensors = {name.removeprefix("transformer."): each.clone() for name, each in load_file(file).items()}
    save_file(tensors, file)
    assert support.read_source(tmp_path).formats == before
    save_file(tensors | {"h.0.mlp.act.scales": torch.ones(256)}, file)
    with pytest.raises(InfcError, match=r"h\.0\.mlp\.act\.scales, which .* has no place for"):
        support.read_source(tmp_path)


def gptq_embedding(name, shape):
    if "embed" not in name:
        return act_order(name, shape)
    tensors, values = gptq(shape[::-1], order=1)
    return tensors, values.T.half().float()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"weights": "link"}, {"quant": "f32"}], ids=str)
def test_an_act_order_model_compiles_and_answers_like_transformers(tmp_path, options):
    model = write_quantized(folder := tmp_path / "model", "llama3", ACT_ORDER, gptq_embedding, shards=2)
    artifact = support.compile_for_here(folder, "cpu", tmp_path / "artifact", **options)
    formats = {weight.format for weight in Artifact(artifact).manifest.program.weights.values()} - {"table"}
    assert formats == ({options["quant"]} if "quant" in options else {"f16", "q4_0", "int8_g64", "int4_g32z"})
    [prompt] = support.sequences(30)
    with infc.Engine(artifact, **({"weights_from": folder} if "weights" in options else {})) as engine:
        answer = engine.generate(
            prompt.tolist(), max_tokens=12, temperature=0, ignore_eos=True, logprobs=True
        )
        # A copy over the table of column places can put any number there, and no kernel may follow it.
        constants = artifact / "weights/constants.safetensors"
        constants.write_bytes(b"\x4e" * constants.stat().st_size)
        with pytest.raises(InfcError, match="was overwritten"):
            engine.generate(prompt.tolist())
    logits = support.reference_logits(model, [*prompt, *answer.token_ids])[len(prompt) - 1 : -1]
    expected = torch.tensor(logits).log_softmax(1)[range(12), answer.token_ids]
    # The CPU rounds what multiplies quantised weights to int8.
    tolerance = 0.01 if options.get("quant") == "f32" else 0.1
    np.testing.assert_allclose([each.logprob for each in answer.logprobs], expected, atol=tolerance)


@pytest.mark.parametrize(
    ("file", "settings", "expected"),
    [
        ("quantize_config.json", {"bits": 3, "group_size": -1, "desc_act": False}, "int3_g256"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "int4_g64z"),
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*up*"]}},
            "nvfp4",
        ),
        (
            "hf_quant_config.json",
            {
                "quantization": {
                    "quant_algo": "MIXED_PRECISION",
                    "quantized_layers": {"a.down": {"quant_algo": "FP8"}},
                }
            },
            "fp8",
        ),
        (
            "quantize_config.json",
            {
                "quant_method": "auto-round",
                "bits": 2,
                "extra_config": {".*": {"bits": 16}, "a.down": {"bits": 8}},
            },
            "int8_g128",
        ),
    ],
)
def test_settings_are_read_from_a_file_of_their_own_and_for_each_layer(tmp_path, file, settings, expected):
    write_config(tmp_path, None)
    (tmp_path / file).write_text(json.dumps(settings))
    quantization = read_quantization(tmp_path)
    assert quantization.declared("a.down", "linear").format(1024, "F16") == expected
    assert bool(quantization.declared("a.up", "linear")) == ("version" in settings or "desc_act" in settings)
    assert not quantization.declared("embedding", "embedding")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "exl3", "bits": 4.25}, "EXL3"),
        ({"quant_method": "exl2"}, "EXL2"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        (AWQ | {"version": "GEMV"}, "gemv packing"),
        (AWQ | {"bits": 8}, "8-bit"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin packing"),
        (GPTQ | {"is_marlin_format": True}, "marlin packing"),
        (GPTQ | {"rotation": "hadamard"}, "rotations"),
        (GPTQ | {"dynamic": {".*": {"bits": 5}}}, "5-bit"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (GPTQ | {"bits": "many"}, "bits: Input should be"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "mlx packing"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "data type mx_fp"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "inverse scales"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "groups of 64"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (compressed_settings(format="marlin-24"), "marlin-24"),
        (compressed_settings() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse storage"),
        (compressed_settings() | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
    ],
)
def test_another_method_is_refused_on_opening_with_a_route_that_works(tmp_path, settings, message):
    write_config(tmp_path, settings)
    with pytest.raises(InfcError, match=f"config.json .*{message}.*GGUF.*--quant"):
        open_model(str(tmp_path), True, BuildCache(), None)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"g_idx": torch.arange(64).int() // 16}, "g_idx has a group outside 0 to 1"),
        ({}, {"g_idx": torch.arange(64).int() // 40}, "g_idx has groups that are not of 32 columns"),
        ({}, {"g_idx": torch.zeros(64)}, r"g_idx is F32 \[64\], where I32"),
        ({}, {"scales": torch.ones(32, 2)}, r"scales is F32 \[32, 2\], where .* \[2, 32\]"),
        ({}, {"qzeros": None}, "lacks the tensor module.qzeros"),
        ({}, {"bias": torch.ones(32)}, "module.bias, which infc cannot apply"),
        ({}, {"pre_quant_scale": torch.ones(64)}, "module.pre_quant_scale, which infc cannot apply"),
        ({"bits": 8}, {}, r"qweight is I32 \[8, 32\], where I32 \[16, 32\]"),
        ({"checkpoint_format": "gptq_v2"}, {}, "off centre by one"),
        ({"dynamic": {"(": {}}}, {}, "pattern '\\(' does not work"),
    ],
)
def test_tensors_that_do_not_fit_the_settings_are_named(tmp_path, settings, changes, message):
    tensors = {word: each for word, each in (gptq((32, 64))[0] | changes).items() if each is not None}
    with pytest.raises(InfcError, match=message):
        read_module(tmp_path, GPTQ | settings, tensors, (32, 64))


def test_numbers_that_stand_for_nothing_are_refused(tmp_path):
    tensors = {"weight": torch.full((32, 64), 8, dtype=torch.int8), "weight_scale": torch.ones(1)}
    with pytest.raises(InfcError, match="over 4 bits"):
        read_module(tmp_path, compressed_settings(num_bits=4), tensors, (32, 64))
    for settings, tensors in SAMPLES["modelopt nvfp4"], SAMPLES["modelopt mxfp4"]:
        scales = tensors["weight_scale"].clone()
        scales.view(torch.uint8)[3, 1] = 255
        with pytest.raises(NotFinite), np.errstate(over="ignore"):
            read_module(tmp_path, settings, tensors | {"weight_scale": scales}, (OUTPUTS, INPUTS))
