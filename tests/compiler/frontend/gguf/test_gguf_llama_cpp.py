"""Compiled GGUF models against llama.cpp on the same files, which also shows that the files are as it makes them."""

from contextlib import closing

import gguf
import numpy as np
import pytest

import infc
import support
from gguf_cases import FAMILIES, LAYOUTS, assert_within_rounding, compiled, model_of
from gguf_converter import convert
from gguf_writer import Type, write
from infc.artifact.reader import Artifact

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
llama_cpp = pytest.importorskip("llama_cpp")

LENGTH, CHUNK = 60, 12
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
WIDE_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}


def both(path, seed):
    """The formats that infc chose, then its logits and llama.cpp's."""
    tokens = np.random.default_rng(seed).integers(0, 256, LENGTH, np.int32)
    options = {"n_ctx": support.CONTEXT, "n_threads": 1, "n_threads_batch": 1, "type_k": 0, "type_v": 0}
    with closing(llama_cpp.Llama(str(path), logits_all=True, verbose=False, **options)) as peer:
        peer.eval(tokens.tolist())
        theirs = peer.scores[CHUNK - 1 : LENGTH : CHUNK].copy()
    artifact = Artifact(infc.compile(path, "cpu", path.parent / "out"))
    formats = {weight.format for weight in artifact.manifest.program.weights.values()}
    return formats, compiled(artifact, tokens, CHUNK), theirs


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, ()) for family in FAMILIES] + LAYOUTS,
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_a_family_has_llama_cpps_logits(tmp_path, family, layout):
    _, ours, theirs = both(write(tmp_path / "model.gguf", *convert(model_of(family), *layout)), seed=0)
    np.testing.assert_allclose(ours, theirs, atol=2e-2)


# With these seeds, no router is so near a tie that rounding decides it.
@pytest.mark.parametrize(
    ("family", "changes", "quant", "seed"),
    [
        ("qwen3_5", WIDE | WIDE_HEADS, "q4_k_m", 1),
        ("qwen3_5_moe", WIDE_EXPERTS | WIDE_HEADS, "q5_k_m", 2),
        ("qwen3_next", WIDE_EXPERTS | WIDE_HEADS, "q4_k_m", 0),
        ("qwen3_next", WIDE_EXPERTS | WIDE_HEADS, "q8_0", 0),
        ("qwen3_moe", WIDE_EXPERTS, "q4_k_m", 2),
        ("mixtral", WIDE, "q4_k_m", 0),
        ("gemma3", WIDE, "q4_k_m", 1),
        ("gemma4_moe", WIDE_EXPERTS, "q4_k_m", 0),
        ("gemma4_shared", WIDE, "q6_k", 1),
    ],
)
def test_a_file_that_llama_cpp_quantised_has_its_logits(tmp_path, monkeypatch, family, changes, quant, seed):
    monkeypatch.syspath_prepend(support.ROOT / "benchmarks")
    import llama_peer

    metadata, tensors = convert(model_of(family, **changes))
    # Random layers that drown the embedding amplify each other's rounding.
    tensors["token_embd.weight"] *= 4 if family.startswith("gemma") else 10
    wide = write(tmp_path / "wide.gguf", metadata, tensors)
    llama_peer.quantize(wide, path := tmp_path / "model.gguf", quant, threads=1, pure=False)
    formats, ours, theirs = both(path, seed)
    stored = {tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(path).tensors}
    assert quant.removesuffix("_m") in formats and formats - {"table", "f32"} == stored - {"f32"}
    assert_within_rounding(ours, theirs)


def test_gpt_oss_in_mxfp4_has_llama_cpps_logits(tmp_path):
    metadata, tensors = convert(model_of("gpt_oss"))
    for name in [name for name in tensors if name.endswith("exps.weight")]:
        tensors[name] = gguf.quants.quantize(tensors[name], Type.MXFP4), Type.MXFP4
    formats, ours, theirs = both(write(tmp_path / "model.gguf", metadata, tensors), seed=0)
    assert "mxfp4" in formats
    assert_within_rounding(ours, theirs)
