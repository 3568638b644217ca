"""GGUF models against llama.cpp on the same files, which also shows that the files are as it makes them."""

import gguf
import numpy as np
import pytest

import llama_cpp_tools
import support
from gguf_cases import FAMILIES, LAYOUTS, assert_within_rounding, compiled, evaluated, model_of
from gguf_converter import convert
from gguf_writer import Type, write
from infc.artifact.reader import Artifact

pytestmark = pytest.mark.slow

LENGTH, CHUNK = 60, 12
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
WIDE_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}


@pytest.fixture(scope="module")
def program(once):
    return once("llama-logits", llama_cpp_tools.build_logits_program)


@pytest.fixture(scope="module")
def both(program):
    """`both(path, seed)` is the formats that infc chose, then its logits and llama.cpp's."""

    def run(path, seed):
        tokens = np.random.default_rng(seed).integers(0, 256, LENGTH, np.int32)
        theirs = llama_cpp_tools.logits(program, path, tokens)[CHUNK - 1 :: CHUNK]
        artifact = Artifact(support.compile_for_here(path, "cpu", path.parent / "out"))
        formats = {weight.format for weight in artifact.manifest.program.weights.values()}
        return formats, compiled(artifact, tokens, CHUNK), theirs

    return run


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, ()) for family in FAMILIES] + LAYOUTS,
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_a_family_has_llama_cpps_logits(program, tmp_path, family, layout):
    # The llama.cpp that CI installs, b9222, cannot run Qwen3.5 with merged tensors. It gets the same weights apart.
    model, known = model_of(family), () if family == "qwen3_5" else layout
    their_path = write(tmp_path / "theirs.gguf", *convert(model, *known))
    [tokens] = support.sequences(LENGTH)
    ours = evaluated(write(tmp_path / "model.gguf", *convert(model, *layout)), tokens)
    np.testing.assert_allclose(ours, llama_cpp_tools.logits(program, their_path, tokens), atol=2e-2)


# With these seeds, no router is so near a tie that rounding decides it.
@pytest.mark.parametrize(
    ("family", "changes", "quant", "seed"),
    [
        support.exhaustive("qwen3_5", WIDE | WIDE_HEADS, "q4_k_m", 1),
        ("qwen3_5_moe", WIDE_EXPERTS | WIDE_HEADS, "q5_k_m", 2),
        support.exhaustive("qwen3_next", WIDE_EXPERTS | WIDE_HEADS, "q4_k_m", 0),
        support.exhaustive("qwen3_next", WIDE_EXPERTS | WIDE_HEADS, "q8_0", 0),
        support.exhaustive("qwen3_moe", WIDE_EXPERTS, "q4_k_m", 2),
        ("mixtral", WIDE, "q4_k_m", 0),
        ("gemma3", WIDE, "q4_k_m", 1),
        support.exhaustive("gemma4_moe", WIDE_EXPERTS, "q4_k_m", 0),
        support.exhaustive("gemma4_shared", WIDE, "q6_k", 1),
    ],
)
def test_a_file_that_llama_cpp_quantised_has_its_logits(both, tmp_path, family, changes, quant, seed):
    metadata, tensors = convert(model_of(family, **changes))
    # Random layers that drown the embedding amplify each other's rounding.
    tensors["token_embd.weight"] *= 4 if family.startswith("gemma") else 10
    wide = write(tmp_path / "wide.gguf", metadata, tensors)
    path = llama_cpp_tools.quantize(wide, tmp_path / "model.gguf", quant)
    formats, ours, theirs = both(path, seed)
    stored = {tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(path).tensors}
    assert quant.removesuffix("_m") in formats and formats - {"table", "f32"} == stored - {"f32"}
    assert_within_rounding(ours, theirs)


def test_gpt_oss_in_mxfp4_has_llama_cpps_logits(both, tmp_path):
    metadata, tensors = convert(model_of("gpt_oss"))
    for name in [name for name in tensors if name.endswith("exps.weight")]:
        tensors[name] = gguf.quants.quantize(tensors[name], Type.MXFP4), Type.MXFP4
    formats, ours, theirs = both(write(tmp_path / "model.gguf", metadata, tensors), seed=0)
    assert "mxfp4" in formats
    assert_within_rounding(ours, theirs)
