"""The forms that adapters come in, and those that are refused."""

import json
import logging

import numpy as np
import pytest
from safetensors.numpy import load_file

import support
from adapter_support import QUERY, write_adapter
from infc.build_cache.store import BuildCache
from infc.compiler.build import Build
from infc.compiler.frontend.lora.files import named_paths, open_adapter
from infc.compiler.frontend.lora.updates import updates_for
from infc.compiler.frontend.registry import open_model
from infc.errors import InfcError
from infc.passes.options import AdapterTarget

A, B = (f"{QUERY}.lora_{side}.weight" for side in "AB")
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


def ones(*shape):
    return np.ones(shape, np.float32)


def pair(module, rows=64, value=1):
    return {f"{module}.lora_A.weight": ones(2, 64), f"{module}.lora_B.weight": value * ones(rows, 2)}


def only(module):
    return {A: None, B: None} | pair(module)


@pytest.fixture(scope="module")
def read(checkpoint):
    base, source = (
        open_model(str(checkpoint("llama")), True, BuildCache()),
        support.read_source(checkpoint("llama")),
    )
    return lambda place: updates_for(open_adapter("mine", str(place), base, BuildCache()), base, source)


def assert_is_the_query(updates, value):
    [(target, update)] = updates.items()
    assert target == AdapterTarget("model.layers.0.self_attn.q_proj.weight", False)
    np.testing.assert_array_equal((update.b * update.gains) @ update.a, value * ones(64, 64))


@pytest.mark.parametrize(
    "prefix",
    [
        "base_model.model.model.language_model",
        "base_model.model.language_model.model",
        "base_model.model",
        "model",
    ],
)
def test_any_prefix_finds_the_text_models_matrix(read, tmp_path, prefix):
    folder = write_adapter(tmp_path / "a", only(f"{prefix}.layers.0.self_attn.q_proj"), lora_alpha=3)
    assert_is_the_query(read(folder), 3)


def test_unsloths_settings_need_no_notice_and_a_vision_tower_gets_one(read, tmp_path, caplog):
    tower = pair("base_model.model.model.visual.blocks.0.attn.qkv")
    folder = write_adapter(
        tmp_path / "a",
        pair(QUERY) | tower,
        auto_mapping={"base_model_class": "LlamaForCausalLM", "unsloth_fixed": True},
        base_model_name_or_path="unsloth/Checkpoint-Llama-unsloth-bnb-4bit",
        unsloth_training_method="qlora",
        target_modules=r"(?:.*?(?:vision|visual|layers).*?(?:self_attn|attn).*?(?:q_proj|qkv).*?)",
        loftq_config={},
        use_dora=False,
        modules_to_save=None,
    )
    assert_is_the_query(read(folder), 8)
    [notice] = caplog.messages
    assert "2 tensors for images" in notice


@pytest.mark.parametrize(
    ("tensors", "settings", "notice"),
    [
        ({}, {"base_model_name_or_path": "unsloth/Qwen3-8B-bnb-4bit"}, "trained on unsloth/Qwen3-8B. "),
        ({B: 0 * ones(64, 2)}, {}, "all zeros"),
        (pair(QUERY.replace("q_proj", "unread"), value=0), {}, "untrained"),
    ],
)
def test_what_may_be_a_mistake_gets_a_notice(read, tmp_path, caplog, tensors, settings, notice):
    read(write_adapter(tmp_path / "a", tensors, **settings))
    assert [(each.levelno, notice in each.message) for each in caplog.records] == [(logging.WARNING, True)]


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({}, {"use_next_years_idea": True}, "does not know: use_next_years_idea"),
        ({}, {"peft_type": "IA3"}, "method 'IA3'.*merge_and_unload"),
        ({}, {"peft_type": None}, "no peft_type"),
        ({}, {"use_dora": True}, "DoRA.*merge_and_unload"),
        ({f"{QUERY}.lora_magnitude_vector": ones(64)}, {}, "DoRA"),
        ({}, {"lora_bias": True}, "trained biases"),
        ({f"{QUERY}.lora_B.bias": ones(64)}, {}, "trained biases"),
        ({f"{QUERY}.base_layer.bias": ones(64)}, {"bias": "lora_only"}, "trained biases"),
        (
            {"base_model.model.lm_head.weight": ones(300, 64)},
            {"modules_to_save": ["lm_head"]},
            "all of lm_head",
        ),
        ({}, {"target_parameters": ["mlp.experts.down_proj"]}, "routed experts"),
        (pair("model.layers.0.mlp.experts.3.up_proj"), {}, "routed experts"),
        ({}, {"trainable_token_indices": [5]}, "token embeddings"),
        ({}, {"alora_invocation_tokens": [5]}, "mid-prompt"),
        ({}, {"layer_replication": [[0, 2], [1, 2]]}, "repeats layers"),
        *(
            ({}, {"init_lora_weights": how}, f"'{how}'.*path_initial")
            for how in ("pissa_niter_4", "olora", "loftq")
        ),
        ({}, {"r": 0}, "r: Input should be greater"),
        ({}, {"lora_alpha": float("nan")}, "lora_alpha: .*finite"),
        ({}, {"lora_alpha": 1e300}, "overflows"),
        ({}, {"use_rslora": "false"}, "use_rslora"),
        ({}, {"rank_pattern": {"(": 2}}, "pattern .* does not work"),
        ({}, {"rank_pattern": {"q_proj": 4}}, "rank 2 .* say 4"),
        ({}, {"target_modules": ["v_proj"]}, "do not target"),
        ({}, {"target_modules": ["q_proj"], "layers_to_transform": 1}, "do not target"),
        ({}, {"exclude_modules": ".*q_proj"}, "do not target"),
        ({B: None}, {}, "only lora_A"),
        ({B: ones(0)}, {}, "gather the parameters"),
        (
            {B: ones(32, 2)},
            {"base_model_name_or_path": "a/b-bnb-4bit"},
            r"\[32, 64\].*\[64, 64\].* on, a/b\.$",
        ),
        ({B: np.nan * ones(64, 2)}, {}, "NaN .*lora_B"),
        ({A: np.ones((2, 64), np.int8)}, {}, "in I8"),
        ({A.replace(".weight", ".default.weight"): ones(2, 64)}, {}, "has both"),
        (pair("model.language_model.layers.0.self_attn.q_proj"), {}, "twice"),
        (pair(QUERY.replace("0", "7")), {}, "layers.7.*no such matrix"),
        (pair("model.norm"), {}, "neither a projection.*merge_and_unload"),
        (only("model.vision_tower.layers.0.q_proj"), {}, "no LoRA matrices"),
        ({"base_model.model.score.weight": ones(2, 64)}, {}, "score.weight.*no place"),
        ({TABLE: ones(302, 64)}, {}, "tokens were added"),
    ],
)
def test_what_is_not_a_plain_adapter_of_this_base_is_refused(read, tmp_path, tensors, settings, message):
    with pytest.raises(InfcError, match=message):
        read(write_adapter(tmp_path / "a", tensors, **settings))


def test_a_saved_embedding_may_be_rounded_but_not_changed(read, checkpoint, tmp_path):
    table = load_file(checkpoint("llama") / "model.safetensors")["model.embed_tokens.weight"].astype(
        np.float16
    )
    assert len(read(write_adapter(tmp_path / "same", {TABLE: table}))) == 1
    table[299] *= 1.01
    with pytest.raises(InfcError, match="differs from the model's in row 299"):
        read(write_adapter(tmp_path / "changed", {TABLE: table}))


def test_wrong_places_and_pickles_are_refused(read, tmp_path):
    folder = write_adapter(tmp_path / "checkpoint-50")
    pickle = (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    for place, message in (
        (folder, "only adapter_model.bin.*pickled"),
        (pickle, "is a pickle"),
        (tmp_path, "Did you mean .*checkpoint-50"),
        (tmp_path / "absent", "There is no"),
    ):
        with pytest.raises(InfcError, match=message):
            read(place)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (["./adapter"], "NAME=PATH"),
        (["a="], "NAME=PATH"),
        (["=path"], "cannot name"),
        ({"two words": "path"}, "cannot name"),
        ({"a\n": "path"}, "cannot name"),
        (["a=one", "a=two"], "Two adapters are named a"),
    ],
)
def test_odd_and_repeated_names_are_refused(lora, message):
    with pytest.raises(InfcError, match=message):
        named_paths(lora)


def test_the_models_own_name_an_adapter_as_the_model_and_a_bitsandbytes_base_are_refused(
    checkpoint, tmp_path
):
    folder = write_adapter(tmp_path / "a", base_model_name_or_path="unsloth/Qwen3-8B-unsloth-bnb-4bit")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"load_in_4bit": True}}))
    for model, lora, message in (
        (checkpoint("llama"), {"checkpoint-llama": folder}, "model's own name"),
        (folder, None, "infc compile unsloth/Qwen3-8B --lora"),
        (tmp_path, {"a": folder}, "bitsandbytes.*QLoRA.*--lora"),
    ):
        with pytest.raises(InfcError, match=message):
            assert Build(model, "cpu", lora=lora).inputs


def test_the_key_follows_an_adapters_contents_and_not_its_place(checkpoint, tmp_path):
    first, moved, alpha, values = (
        Build(checkpoint("llama"), "cpu", lora={"a": write_adapter(tmp_path / str(index), **changes)}).key
        for index, changes in enumerate(({}, {}, {"lora_alpha": 9}, {"tensors": {B: ones(64, 2)}}))
    )
    assert first == moved and len({first, alpha, values}) == 3


@pytest.mark.slow
def test_the_command_line_exits_2(checkpoint, tmp_path):
    lora = f"a={write_adapter(tmp_path / 'a', use_dora=True)}"
    done = support.infc_command(
        "compile", checkpoint("llama"), "--target", "cpu", "--lora", lora, "--print-key"
    )
    support.assert_refused(done, "The adapter a is a DoRA")
    support.assert_refused(support.infc_command("eval", checkpoint("llama"), "--lora", lora), "only the base")
