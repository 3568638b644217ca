"""A checkpoint's files mean what they mean to transformers, or are refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import support
from adapter_support import write_adapter
from infc.build_cache.store import BuildCache
from infc.compiler.build import Build
from infc.compiler.frontend.huggingface.quantization_configs import read_quantization
from infc.compiler.frontend.registry import open_model
from infc.errors import InfcError
from mock_hub import files_of
from onnx_support import traced_logits
from support import read_source

[TOKENS] = support.sequences(14)
EMBEDDING, HEAD, QUERY = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(checkpoint, copy_of):
    return copy_of(checkpoint("llama"))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_tensors(folder, change):
    file = folder / "model.safetensors"
    save_file({name: each.clone() for name, each in change(load_file(file)).items()}, file, {"format": "pt"})


def without(tensors, name):
    return {each: tensor for each, tensor in tensors.items() if each != name}


def assert_as_transformers(folder, reference=None):
    reference = reference or transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager"
    )
    source = read_source(folder)
    expected = support.reference_logits(reference, TOKENS)
    np.testing.assert_allclose(traced_logits(folder, source, TOKENS), expected, atol=1e-4)
    return source


def with_one_row_trained(tensors):
    head = tensors[EMBEDDING].clone()
    head[-1] += 0.01
    return tensors | {HEAD: head}


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [
        (lambda tensors: tensors, False),
        (with_one_row_trained, False),
        (lambda tensors: tensors | {HEAD: tensors[EMBEDDING]}, True),
        (lambda tensors: without(tensors, EMBEDDING), True),
    ],
)
def test_a_tied_head_is_used_where_it_differs_from_the_embedding(folder, change, is_tied):
    edit(folder / "config.json", tie_word_embeddings=True)
    change_tensors(folder, change)
    assert (HEAD not in assert_as_transformers(folder).weight_sources) == is_tied


@pytest.mark.slow
def test_a_tied_head_on_the_hub_is_compared_too(folder, hub):
    edit(folder / "config.json", tie_word_embeddings=True)
    change_tensors(folder, with_one_row_trained)
    hub.commit("ann/tiny", files_of(folder))
    assert read_source("ann/tiny").weight_sources == read_source(folder).weight_sources


@pytest.mark.parametrize("indexed", ["1", "2"])
def test_the_shard_that_the_index_names_beats_a_stale_copy(folder, llama, indexed):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    stale, norm = {"1": "2", "2": "1"}[indexed], "model.norm.weight"
    save_file(without(tensors, norm), folder / f"{indexed}.safetensors")
    save_file({f"{QUERY}.weight": torch.ones(64, 64), norm: tensors[norm]}, folder / f"{stale}.safetensors")
    places = dict.fromkeys(tensors, f"{indexed}.safetensors") | {norm: f"{stale}.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_as_transformers(folder, llama)


def test_transformers_weights_names_the_file_that_counts(folder):
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    change_tensors(folder, lambda tensors: tensors | {HEAD: -tensors[HEAD]})
    edit(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_as_transformers(folder)


def test_a_mistral_config_with_layer_types_has_layers_with_no_window(checkpoint, copy_of):
    folder = copy_of(checkpoint("mistral"))
    edit(folder / "config.json", layer_types=["full_attention", "sliding_attention"], head_dim=16)
    assert_as_transformers(folder)


def test_what_old_models_and_training_leave_behind_does_no_harm(folder, caplog):
    extra = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        f"{QUERY}.bias": torch.zeros(64),
        "model.layers.2.eh_proj.weight": torch.ones(2),
        "model.layers.0.self_attn.k_bmm_quantizer._bias_value": torch.ones(1),
        "model.image_newline": torch.ones(64),
        "v_head.summary.weight": torch.ones(1, 64),
    }
    change_tensors(folder, lambda tensors: tensors | extra)
    edit(folder / "config.json", num_nextn_predict_layers=1)
    assert_as_transformers(folder)
    assert "tensors outside its language model, such as v_head.summary.weight" in caplog.text


def adding(name, *shape):
    return lambda tensors: tensors | {name: torch.ones(shape)}


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (adding(f"{QUERY}.bias", 64), r"q_proj\.bias, which the llama model .* has no place for"),
        (adding("model.layers.1.self_attn.q_norm.weight", 16), r"q_norm\.weight, .* no place"),
        (adding("layers.2.input_layernorm.weight", 64), r"layers\.2\.input_layernorm\.weight, .* no place"),
        (adding("embed_tokens.weight", 300, 64), "has both .*embed_tokens"),
        (
            renaming("model.", "_orig_mod.model."),
            r"names infc does not understand .* _orig_mod\.model\.embed_tokens",
        ),
        (renaming("q_proj", "wq"), r"q_proj\.weight and 1 more.* does not understand .*0\.self_attn\.wq"),
        (lambda tensors: without(tensors, HEAD), r"lm_head\.weight.*set tie_word_embeddings"),
        (lambda tensors: without(tensors, f"{QUERY}.weight"), r"q_proj\.weight.*saved without it"),
    ],
)
def test_a_tensor_that_is_left_over_or_missing_is_named_and_not_blamed_on_the_download(
    folder, change, message
):
    change_tensors(folder, change)
    with pytest.raises(InfcError, match=message) as caught:
        read_source(folder)
    assert "ownload" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("consolidated.safetensors", "Mistral's own layout"), ("notes.txt", "or other weights")],
)
def test_a_folder_with_no_readable_weights_says_what_it_has(folder, name, message):
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(InfcError, match=message):
        open_model(str(folder), True, BuildCache())


@pytest.mark.slow
def test_code_that_comes_with_a_model_is_passed_over_only_for_an_architecture_that_transformers_has(folder):
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.LlamaForCausalLM"})
    assert read_source(folder).architecture == "llama"
    own = {"auto_map": {"AutoModelForCausalLM": "modeling.LoopedLlama"}, "architectures": ["LoopedLlama"]}
    edit(folder / "config.json", **own)
    with pytest.raises(InfcError, match="architecture LoopedLlama, whose code comes with the model"):
        read_source(folder)


def test_quantisation_settings_are_found_in_the_text_config(folder):
    edit(folder / "config.json", text_config={"quantization_config": {"quant_method": "awq", "bits": 4}})
    assert read_quantization(folder).declared(QUERY, "linear").kind == "awq"


def test_an_adapter_beside_a_model_is_used_or_left_out_only_when_the_user_says_which(folder, tmp_path):
    plain = Build(folder, "cpu").key
    shutil.copytree(write_adapter(tmp_path / "adapter"), folder, dirs_exist_ok=True)
    with pytest.raises(InfcError, match=r"both a model and an adapter.*--lora NAME=.* give .*config\.json"):
        Build(folder, "cpu").inputs  # noqa: B018
    assert Build(folder / "config.json", "cpu").key == plain
    assert len(Build(folder, "cpu", lora={"mine": folder}).inputs.adapters) == 1
    (folder / "adapter_model.safetensors").unlink()
    assert Build(folder, "cpu").key == plain
