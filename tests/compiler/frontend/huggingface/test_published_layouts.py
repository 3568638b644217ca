"""The newer families, quantised and named as their makers publish them."""

import base64
import json
import re

import numpy as np
import pytest
import tiktoken
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import support
from gguf_cases import evaluated
from harness.models import PROSE
from quantized_models import compressed

pytestmark = pytest.mark.slow
[TOKENS] = support.sequences(30)
BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
PROJECTION = r"layers\..*(_proj|_proj_with_mqa|\.wq_b|\.wk)"


def _fp8(matrix, scales):
    codes = (matrix / matrix.abs().max() * 400).to(torch.float8_e4m3fn)
    return codes, scales * matrix.abs().max() / 400


def by_block(name, matrix):
    grid = [-(-size // 128) for size in matrix.shape]
    codes, scales = _fp8(matrix, 0.5 + torch.rand(grid))
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(matrix), : matrix.shape[1]]
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def by_channel(name, matrix):
    codes, scales = _fp8(matrix, 0.5 + torch.rand(len(matrix), 1))
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def by_tensor(name, matrix):
    codes, scale = _fp8(matrix, torch.tensor(1.25))
    return {
        "weight": codes,
        "weight_scale_inv": scale,
        "activation_scale": scale.clone(),
    }, codes.float() * scale


def int4(name, matrix):
    tensors, values = compressed(tuple(matrix.shape))
    return tensors | {"weight_scale": tensors["weight_scale"].float()}, values


def _nibbles(matrix):
    return torch.randint(256, (len(matrix), matrix.shape[1] // 2), dtype=torch.uint8)


def nvfp4(name, matrix):
    codes, scale = _nibbles(matrix), torch.tensor(0.02)
    groups = (1 + torch.rand(len(matrix), matrix.shape[1] // 16)).to(torch.float8_e4m3fn)
    values = Fp8Dequantize(None)._unpack_fp4(codes) * groups.float().repeat_interleave(16, 1) * scale
    return {"weight": codes, "weight_scale": groups, "weight_scale_2": scale}, values


def powers_of_two(name, matrix):
    """DeepSeek-V4's experts are FP4 in signed bytes, and its other matrices FP8."""
    if ".experts." in name:
        codes, scales = _nibbles(matrix).view(torch.int8), torch.randint(121, 124, matrix[:, ::32].shape)
    else:
        codes, scales = _fp8(matrix, 1)[0], torch.randint(116, 118, matrix[::128, ::128].shape)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales.byte(), torch.float32)
    return {"weight": codes, "scale": scales.byte().view(torch.float8_e8m0fnu)}, values


def _compressed_tensors(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


CHANNELS = _compressed_tensors("float-quantized", num_bits=8, type="float", strategy="channel")
INT4 = _compressed_tensors("pack-quantized", num_bits=4, type="int", strategy="group", group_size=32)
KIMI = {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}
KIMI["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
LAYOUTS = {
    "deepseek-v3.2": ("deepseek_v32", PROJECTION, by_block, BLOCKS, {}, "fp8"),
    "glm-5.3": ("glm5_next", PROJECTION, by_block, BLOCKS, {}, "fp8"),
    "glm-4.5": ("glm4_moe", PROJECTION, by_channel, CHANNELS, {}, "fp8"),
    "devstral-2": ("ministral3", PROJECTION, by_tensor, BLOCKS | {"weight_block_size": None}, {}, "fp8"),
    "kimi-k2": ("deepseek_v3", r"\.experts\.\d+\.\w+", int4, INT4, KIMI, "int4_g32"),
    "nemotron-3": (
        "nemotron_h",
        PROJECTION,
        nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {},
        "nvfp4",
    ),
    "deepseek-v4": (
        "deepseek_v4",
        r"\.(w[123]|attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b)",
        powers_of_two,
        BLOCKS | {"scale_fmt": "ue8m0"},
        {"expert_dtype": "fp4"},
        "mxfp4",
    ),
}


def publish(folder, tensors, **settings):
    tensors = {name: each.contiguous() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def assert_same(folder, model, format):
    assert format in support.read_source(folder).formats.values()
    assert format in support.read_source(folder, with_weights=False).formats.values()
    ours = evaluated(folder / "config.json", TOKENS)
    np.testing.assert_allclose(ours, support.reference_logits(model, TOKENS), atol=2e-4)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_quantised_checkpoint_has_the_logits_of_its_values(tmp_path, name):
    family, pattern, quantize, quantization, settings, format = LAYOUTS[name]
    (model := support.family_model(family)).save_pretrained(tmp_path)
    plain, packed = (load_file(tmp_path / "model.safetensors") for _ in range(2))
    for each in [each for each in plain if re.search(rf"{pattern}\.weight$", each)]:
        parts, plain[each] = quantize(each, packed.pop(each))
        packed |= {each.removesuffix("weight") + word: part for word, part in parts.items()}
    publish(tmp_path, plain)
    model = type(model).from_pretrained(tmp_path, attn_implementation="eager")
    publish(tmp_path, packed, quantization_config=quantization, **settings)
    assert_same(tmp_path, model, format)


def test_llama_4s_experts_in_a_module_each(tmp_path):
    (model := support.family_model("llama4_text")).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        module, _, word = name.rpartition(".")
        words = ["gate_proj", "up_proj"] if word == "gate_up_proj" else [word]
        for expert, matrices in enumerate(model.get_parameter(name).data):
            for word, matrix in zip(words, matrices.T.chunk(len(words)), strict=True):
                parts, values = by_channel(name, matrix)
                tensors |= {f"{module}.{expert}.{word}.{key}": part for key, part in parts.items()}
                matrix.copy_(values)
        del tensors[name]
    publish(tmp_path, tensors, quantization_config=CHANNELS)
    assert_same(tmp_path, model, "fp8")


def test_the_shards_of_a_table_of_ngrams_share_one_scale(tmp_path):
    (model := support.family_model("qwen4_exp_text")).save_pretrained(tmp_path)
    tensors, scale = load_file(tmp_path / "model.safetensors"), torch.tensor([2**-9], dtype=torch.bfloat16)
    [table] = {name.partition(".shard_")[0] for name in tensors if ".shard_" in name}
    for name in [name for name in tensors if ".shard_" in name]:
        tensors[name] = (tensors[name] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    [weight] = (each for name, each in model.named_parameters() if name.endswith("ngram_embedding.weight"))
    weight.data = (weight.data / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    settings = BLOCKS | {"modules_to_convert": ["ngram_embedding"]}
    publish(tmp_path, tensors | {f"{table}.weight_scale": scale}, quantization_config=settings)
    assert_same(tmp_path, model, "fp8")
    support.assert_matches(support.compile_for_here(tmp_path, "cpu", tmp_path / "out"), model)


def test_kimis_vocabulary_gives_tiktokens_ids(tmp_path):
    texts = [PROSE[:3000], "你好，World's HTTPServer 12345 汉字abc  \n\n DON'T naïve<|im_end|>ÉCOLE\t[EOS]"]  # noqa: RUF001
    (trained := tokenizers.ByteLevelBPETokenizer()).train_from_iterator(texts * 2, 900, show_progress=False)
    as_byte = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {bytes(map(as_byte.get, word)): rank for word, rank in trained.get_vocab().items()}
    special = {"[BOS]": len(ranks), "[EOS]": len(ranks) + 1, "<|im_end|>": len(ranks) + 7}
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {id: {"content": text, "special": True} for text, id in special.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    support.family_model("deepseek_v3", vocab_size=1200).config.save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    # Kimi's pattern is OpenAI's o200k_base with Chinese apart, and no slash after signs.
    upper, lower = (rf"[\p{{{kind}}}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kind in (r"Lu}\p{Lt", "Ll"))
    words = (
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}{a}{lower}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*")
    )
    others = r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"
    pattern = "|".join([r"[\p{Han}]+", *words, *others])
    theirs = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    text = support.read_source(tmp_path, with_weights=False).text
    ours = tokenizers.Tokenizer.from_str(text.tokenizer)
    for each in (*texts, "a\u0301\u0301B !\u0301Z"):
        assert ours.encode(each).ids == theirs.encode(each, allowed_special="all")
    assert special["[EOS]"] in text.stop_tokens
