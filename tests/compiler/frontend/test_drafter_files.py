"""What is read of a drafter's files, and what is refused."""

import json
import shutil
from contextlib import nullcontext

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import infc
import support
from drafters import SELECTOR, DFlash, Eagle3
from infc.compiler.build import Build
from infc.compiler.programs import trace_programs
from infc.selftest.fixtures.drafter_cases import DRAFTERS, write_drafter
from infc.selftest.fixtures.model_cases import CASES

TARGET = "llama", support.GROUPED | {"num_hidden_layers": 4}


@pytest.fixture(scope="module")
def folders(once):
    def save(folder):
        (target := support.random_model(*TARGET)).save_pretrained(folder / "model")
        (eagle := Eagle3(target, tokens=range(0, 300, 2))).save(folder / "speculators")
        eagle.save_original(folder / "original")
        Eagle3(target, own_embedding=True).save(folder / "own embedding")
        DFlash(target, target_layer_ids=[0, 2], **SELECTOR).save(folder / "dflash2")

    return once("drafter-files", save)


def changed(folder, copy, settings, change_tensors=None):
    """A copy with other settings. A key with a dot is of an object inside the config."""
    config = json.loads((shutil.copytree(folder, copy) / "config.json").read_text())
    for key, value in settings.items():
        group, _, name = key.rpartition(".")
        (config[group] if group else config)[name] = value
    (copy / "config.json").write_text(json.dumps(config))
    if change_tensors:
        change_tensors(tensors := load_file(copy / "model.safetensors"))
        save_file(tensors, copy / "model.safetensors")
    return copy


def programs(model, drafter, **options):
    traced = trace_programs(Build(model, "cpu", draft=drafter, **options).inputs, None)
    return traced["model"].program, traced["draft"].program


@pytest.mark.parametrize(
    ("drafter", "settings", "message"),
    [
        ("original", {"hidden_size": 128}, "a hidden size of 128, and that has 64"),
        ("original", {"vocab_size": 320}, "a vocabulary of 320, and that has 300"),
        (
            "original",
            {"eagle_config.eagle_aux_hidden_state_layer_ids": [0, 1, 5]},
            r"layers \[0, 1, 5\], and that has 4",
        ),
        (
            "original",
            {"eagle_config.eagle_aux_hidden_state_layer_ids": [0, 1]},
            r"fc.weight has shape \[64, 192\]",
        ),
        ("original", {"eagle_config.use_aux_hidden_state": False}, "use_aux_hidden_state"),
        ("original", {"model_type": "deepseek_v3"}, "layers of the type 'deepseek_v3'"),
        ("original", {"architectures": ["EagleLlamaForCausalLM"]}, "'EagleLlamaForCausalLM' drafter"),
        ("original", {"partial_rotary_factor": 0.5}, "for whole heads"),
        ("speculators", {"speculators_model_type": "dspark"}, "'dspark' drafter"),
        ("speculators", {"norm_after_fc": True}, "norm_after_fc"),
        ("speculators", {"norm_before_fc": True, "fc_norm": True}, "exclude each other"),
        ("speculators", {"norm_before_fc": True}, "lacks the tensor model.input_norm.weight"),
        ("dflash2", {"num_target_layers": 36}, "a model of 36 layers, and that has 4"),
        ("dflash2", {"dflash_config.target_layer_ids": [-1, 2]}, r"layers \[-1, 2\], and that has 4"),
        ("dflash2", {"dflash_config.target_layer_ids": [0, 4]}, r"layers \[0, 4\], and that has 4"),
        ("dflash2", {"dflash_config.mask_token_id": 300}, "the mask token 300"),
        ("dflash2", {"dflash_config.shift_labels": True}, "shift_labels"),
        ("dflash2", {"dflash_config.conv_group_size": 24}, "should divide hidden_size"),
        ("dflash2", {"architectures": ["Qwen3DSparkModel"]}, "'Qwen3DSparkModel' drafter"),
        ("dflash2", {"architectures": ["DFlashDraftModel"]}, "conv_kernel_size"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused_by_name(folders, tmp_path, drafter, settings, message):
    with pytest.raises(infc.InfcError, match=message):
        programs(folders / "model", changed(folders / drafter, tmp_path / "drafter", settings))


@pytest.mark.parametrize(
    ("drafter", "change", "message"),
    [
        (
            "dflash2",
            lambda tensors: tensors.update({"markov_head.markov_w1.weight": torch.ones(2)}),
            "DSpark",
        ),
        (
            "dflash2",
            lambda tensors: tensors.update({"gate.weight": torch.ones(2)}),
            "gate.weight.* no place for",
        ),
        ("original", lambda tensors: tensors.pop("d2t"), "its tensor d2t"),
        ("original", lambda tensors: tensors["d2t"].add_(2), "its tensor d2t"),
        ("original", lambda tensors: tensors["d2t"][1].sub_(2), "its tensor d2t"),
        ("original", lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
    ],
)
def test_tensors_that_are_missing_wrong_or_left_over_are_refused(folders, tmp_path, drafter, change, message):
    with pytest.raises(infc.InfcError, match=message):
        programs(folders / "model", changed(folders / drafter, tmp_path / "drafter", {}, change))


def test_a_drafter_is_refused_as_the_model(folders, tmp_path):
    with pytest.raises(infc.InfcError, match="give this one to --draft"):
        infc.compile(folders / "dflash2", "cpu", tmp_path / "out")


@pytest.mark.parametrize(("drafter", "is_borrowed"), [("speculators", True), ("own embedding", False)])
def test_a_saved_copy_of_the_models_embedding_takes_no_memory(folders, drafter, is_borrowed):
    _, draft = programs(folders / "model", folders / drafter)
    assert ("weight:model.embed_tokens.weight" in draft.borrowed) == is_borrowed
    assert ("draft.model.embed_tokens.weight" in draft.weights) != is_borrowed


def test_a_block_drafter_has_no_pages_but_those_that_the_models_last_layer_writes(folders):
    model, draft = programs(folders / "model", folders / "dflash2", quant="q8_0", kv="int8", force_kv=True)
    assert draft.page_bytes(0, len(draft.layers)) == 0
    assert {name for _, names in model.cache_groups(3, 4).items() for name in names} > draft.caches.keys()
    assert all(model.caches[name] == cache and cache.format == "int8" for name, cache in draft.caches.items())
    assert {
        model.weights[f"draft.model.{name}"].format
        for name in ("fc.weight.0", "layers.1.self_attn.k_proj.weight")
    } == {"q8_0"}


@pytest.mark.parametrize("kind", DRAFTERS)
def test_random_weights_need_only_the_drafters_config(tmp_path, kind):
    model, drafter = (
        CASES[0].write_config(tmp_path / "model"),
        write_drafter(kind, CASES[0].config, tmp_path / kind),
    )
    _, draft = programs(model, drafter, weights="random")
    assert (draft.model.architecture, draft.model.vocabulary) == (kind, CASES[0].config["vocab_size"])
    assert draft.weights["draft.model.fc.weight.0"].file is None


def test_a_quantised_gguf_drafter_keeps_its_blocks_and_its_fc_is_divided_exactly(folders, tmp_path):
    drafter = DFlash(support.random_model(*TARGET), target_layer_ids=[2, 0])
    path = drafter.save_gguf(tmp_path / "drafter.gguf", quantized=True)
    traced = trace_programs(Build(folders / "model", "cpu", draft=path, quant="q8_0").inputs, None)["draft"]
    assert traced.source.weight_sources["draft.model.layers.0.self_attn.k_proj.weight"].format == "q8_0"
    kind, whole = gguf.GGMLQuantizationType.Q8_0, drafter.model.fc.weight.detach().numpy()
    for index, expected in enumerate(np.split(gguf.dequantize(gguf.quantize(whole, kind), kind), 2, axis=1)):
        weight = traced.weight_ops[f"draft.model.fc.weight.{index}"]
        assert traced.source.weight_source(weight).format is None
        np.testing.assert_array_equal(support.source_values(tmp_path, traced.source, weight), expected)


@pytest.mark.parametrize(
    ("tensor", "message"), [("markov_w1.weight", "DSpark"), ("blk.0.attn_sinks.weight", "attn_sinks")]
)
def test_a_gguf_drafter_with_further_tensors_is_refused(folders, tmp_path, tensor, message):
    drafter = DFlash(support.random_model(*TARGET))
    path = drafter.save_gguf(tmp_path / "drafter.gguf", **{tensor: np.ones(4, np.float32)})
    with pytest.raises(infc.InfcError, match=message):
        programs(folders / "model", path)
    with pytest.raises(infc.InfcError, match="name this one in --draft"):
        infc.compile(path, "cpu", tmp_path / "out")


def test_a_model_with_several_residual_streams_is_refused(tmp_path):
    case = next(case for case in CASES if case.family == "deepseek_v4")
    model, drafter = (
        case.write_config(tmp_path / "model"),
        write_drafter("dflash", case.config, tmp_path / "drafter"),
    )
    with pytest.raises(infc.InfcError, match="several residual streams"):
        programs(model, drafter, weights="random")


def test_a_model_whose_layers_are_not_marked_is_refused(folders, monkeypatch):
    """An ONNX graph is such a model."""
    monkeypatch.setattr("infc.compiler.frontend.torch.trace.with_taps", nullcontext)
    with pytest.raises(infc.InfcError, match="cannot tell the layers"):
        programs(folders / "model", folders / "dflash2")
