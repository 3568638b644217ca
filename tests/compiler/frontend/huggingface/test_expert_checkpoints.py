"""The ways that checkpoints store experts, and the text models inside multimodal checkpoints."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import infc
import support
from infc.artifact.reader import Artifact
from infc.formats.packing import pack
from infc.formats.weights import FORMATS
from infc.ir.evaluator import Evaluator
from infc.passes.choose_formats import packed_weights, weight_formats
from infc.passes.options import PassOptions
from infc.weights.checkpoint_reader import CheckpointReader
from quantized_models import awq


def assert_traces_to(folder, model):
    source, [prompt] = support.read_source(folder), support.sequences(30)

    def weight(op):
        stored = "tensor" in op.attributes
        return support.source_values(folder, source, op) if stored else source.module.constants[op["name"]]

    [logits] = Evaluator(weight).run(source.module, next(support.ragged_steps([prompt], 30))[1])
    np.testing.assert_allclose(logits, support.reference_logits(model, prompt), atol=1e-4)
    return source


def rewrite(folder, change, **settings):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | settings)
    )


@pytest.fixture
def mxfp4(tmp_path):
    """gpt-oss as it is published. The model has the values that transformers reads from the blocks."""
    model = support.random_model(*support.FAMILIES["gpt_oss"])
    model.save_pretrained(tmp_path)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = torch.randint(
                256, (experts, rows, columns // 32, 16), dtype=torch.uint8
            )
            scales = tensors[f"{name}_scales"] = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    rewrite(
        tmp_path,
        quantize,
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    )
    return model


def test_gpt_oss_keeps_its_mxfp4_blocks_exactly_in_pieces_that_straddle_experts(mxfp4, tmp_path):
    source = assert_traces_to(tmp_path, mxfp4)
    [up] = (
        op
        for op in packed_weights(source.module)
        if op["name"] == "model.layers.1.mlp.experts.up_proj.weight"
    )
    assert (
        source.formats[up["tensor"]]
        == support.read_source(tmp_path, with_weights=False).formats[up["tensor"]]
        == "mxfp4"
    )
    read = (
        CheckpointReader(tmp_path.joinpath).fields(source.weight_source(up), up["shape"], first, first + 192)
        for first in range(0, 640, 192)
    )
    packed = np.concatenate([pack(FORMATS["mxfp4"], fields).dense() for fields in read])
    expected = mxfp4.model.layers[1].mlp.experts.gate_up_proj[..., 1::2].transpose(1, 2)
    np.testing.assert_array_equal(packed.reshape(5, 128, 64)[:, :96], expected.detach())


def test_blocks_that_lack_their_scales_are_refused(mxfp4, tmp_path):
    rewrite(tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(
        infc.InfcError, match=r"should have the tensor \S+down_proj_scales, of U8 \[5, 64, 3\]"
    ):
        support.read_source(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_experts_in_one_tensor_or_in_a_module_each(tmp_path, family):
    model = support.random_model(*support.FAMILIES[family])
    for apart in True, False:
        model.save_pretrained(folder := tmp_path / str(apart), save_original_format=apart)
        assert any(".experts.3." in name for name in load_file(folder / "model.safetensors")) == apart
        assert_traces_to(folder, model)


@pytest.mark.slow
def test_latent_attention_from_fp8_blocks_as_deepseek_publishes_it(tmp_path):
    """A head's rows straddle the blocks that share a scale, and the keys' matrices are transposed."""
    sizes = {"kv_lora_rank": 256, "qk_nope_head_dim": 64, "v_head_dim": 32, "num_hidden_layers": 1}
    (model := support.family_model("deepseek_v3", **sizes)).save_pretrained(folder := tmp_path / "model")
    name, matrix = (
        "model.layers.0.self_attn.kv_b_proj.weight",
        model.model.layers[0].self_attn.kv_b_proj.weight,
    )
    scales = torch.tensor([[1.0, 2.0], [0.5, 1.5], [3.0, 0.25]]) / 2048
    codes = (matrix.data * 1024).clamp(-448, 448).to(torch.float8_e4m3fn)
    matrix.data = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    rewrite(
        folder,
        lambda tensors: tensors.update({name: codes, f"{name}_scale_inv": scales}),
        quantization_config=settings,
    )
    for weights in "copy", "link":
        artifact = Artifact(support.compile_for_here(folder, "cpu", tmp_path / weights, weights=weights))
        formats = {
            part: artifact.manifest.program.weights[f"{name}.{part}"].format for part in ("keys", "values")
        }
        assert formats == {"keys": "f16", "values": "fp8"}
        support.assert_matches(artifact.path, model)


def test_experts_quantised_one_by_one(tmp_path):
    model = support.random_model(*support.FAMILIES["qwen3_moe"])
    model.save_pretrained(tmp_path)

    def quantize(tensors):
        for name in list(tensors):
            if found := re.fullmatch(r"(.*experts)\.(\d)\.(\w+)_proj\.weight", name):
                # Each has a group size that the config names, and values of its own.
                parts, values = awq(tuple(tensors.pop(name).shape))
                factor, experts = 1 / 2 ** int(found[2]), model.get_submodule(found[1])
                parts["scales"] = parts["scales"] * factor
                tensors |= {
                    name.replace("weight", word): torch.as_tensor(part) for word, part in parts.items()
                }
                gate, up = experts.gate_up_proj.data.chunk(2, 1)
                {"gate": gate, "up": up, "down": experts.down_proj.data}[found[3]][int(found[2])] = (
                    torch.as_tensor(values) * factor
                )

    rewrite(tmp_path, quantize, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 32})
    assert (
        assert_traces_to(tmp_path, model).formats["model.layers.0.mlp.experts.gate_proj.weight"]
        == "int4_g32z"
    )
    rewrite(tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.experts.4.up_proj.qweight"))
    with pytest.raises(infc.InfcError, match=r"lacks the tensor model.layers.1.mlp.experts.4.up_proj"):
        support.read_source(tmp_path)


def test_routers_are_not_quantised_unless_asked(checkpoint):
    source, router = support.read_source(checkpoint("qwen3_moe")), "model.layers.0.mlp.gate.weight"
    formats = weight_formats(source.module, PassOptions(160, "q4_0", source.formats))
    assert [name for name, format in formats.items() if format != "q4_0"] == [
        router,
        router.replace("0", "1"),
    ]
    assert weight_formats(source.module, PassOptions(160, overrides={router: "q8_0"}))[router] == "q8_0"


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("family", "vision"),
    [
        ("gemma3", VISION | {"image_size": 32, "patch_size": 2}),
        ("gemma4", VISION | {"head_dim": 8, "num_key_value_heads": 2}),
        (
            "qwen3_5",
            {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64},
        ),
    ],
)
def test_a_multimodal_checkpoint_gives_its_text_model_and_says_so(tmp_path, caplog, family, vision):
    torch.manual_seed(0)
    text = support.COMMON | support.FAMILIES[family][1]
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    assert support.END_OF_TEXT in assert_traces_to(tmp_path, model).text.stop_tokens
    assert f"This {family} checkpoint is multimodal. Its text model is compiled" in caplog.text


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_rope_scaling_reaches_the_layers_that_see_far(checkpoint, family):
    plain = support.read_source(checkpoint(family), with_weights=False)
    scaled = support.read_source(
        checkpoint(family), with_weights=False, rope_scaling={"rope_type": "linear", "factor": 2}
    )
    assert scaled.max_context == 2 * support.CONTEXT
    pairs = zip(plain.module.constants.values(), scaled.module.constants.values(), strict=True)
    if family == "gemma3":
        assert sorted(float(np.max(old / new)) for old, new in pairs) == [1, 2]
    else:
        assert all(np.allclose(old, new[::2], atol=1e-6) for old, new in pairs)
