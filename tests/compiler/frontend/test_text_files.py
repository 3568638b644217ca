"""A checkpoint's generation and tokenizer files, and those that an adapter was saved with."""

import json

import pytest
import torch
import transformers
from click.testing import CliRunner
from tokenizers import Tokenizer

import support
from adapter_support import write_adapter
from infc.build_cache.store import BuildCache
from infc.cli import infc
from infc.compiler.build import Build
from infc.compiler.frontend.huggingface.importer import load_config
from infc.compiler.frontend.interface import ReadOptions
from infc.compiler.frontend.lora.files import open_adapter
from infc.compiler.frontend.lora.updates import check_prompts
from infc.compiler.frontend.registry import open_model
from infc.compiler.frontend.text_files import read_text_files
from infc.compiler.programs import trace_programs
from infc.errors import InfcError
from onnx_support import traced_logits


@pytest.fixture
def folder(checkpoint, copy_of):
    return copy_of(checkpoint("llama"))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def text_of(folder, **reading):
    return read_text_files(folder, load_config(folder), ReadOptions(**reading))


@pytest.mark.slow
def test_suppressed_tokens_and_bad_words_give_transformers_tokens(folder, llama):
    prompt = [5, 6, 7]
    first, second, *_ = (-support.reference_logits(llama, prompt)[-1]).argsort().tolist()
    edit(
        folder / "generation_config.json",
        suppress_tokens=[first],
        bad_words_ids=[[second], [support.END_OF_TEXT]],
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=1)[0, -1]
    source = support.read_source(folder)
    assert traced_logits(folder, source, prompt)[-1].argmax() == expected
    assert set(source.text.suppressed) == {first, second}


def test_the_configs_eos_is_no_stop_where_it_is_text_and_the_generation_config_has_another(folder):
    edit(folder / "config.json", eos_token_id=[2, support.BEGIN])
    edit(folder / "generation_config.json", eos_token_id=[65, support.END_OF_TEXT])
    assert text_of(folder).stop_tokens == (65, support.BEGIN, support.END_OF_TEXT, support.END_OF_TURN)


@pytest.mark.parametrize(
    ("file", "settings", "sampling"),
    [
        ("generation_config.json", {"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ("generation_config.json", {"top_k": 20.0, "num_beams": 1, "bad_words_ids": None}, {"top_k": 20}),
        (
            "generation_config.json",
            {"do_sample": False, "typical_p": 0.9, "top_p": 2},
            {"temperature": 0, "top_p": 1},
        ),
        ("generation_config.json", {"do_sample": True, "top_p": 0}, {"top_p": 1e-6}),
        (
            "config.json",
            {"do_sample": False, "top_k": 50, "repetition_penalty": 1.2},
            {"repetition_penalty": 1.2},
        ),
    ],
)
def test_sampling_defaults_come_from_either_file(folder, file, settings, sampling):
    edit(folder / file, **settings)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    assert text_of(folder).sampling == sampling


def test_a_stop_string_that_is_a_token_stops(folder):
    edit(folder / "generation_config.json", stop_strings="<s>")
    assert support.BEGIN in text_of(folder).stop_tokens


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 3, "num_beams": 4},
        {"typical_p": 0.9},
        {"bad_words_ids": [[1, 2]]},
        {"stop_strings": ["User:"]},
        {"temperature": "warm"},
        {"suppress_tokens": "all"},
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused_with_an_option_that_works(folder, settings):
    plain = text_of(folder)
    edit(folder / "generation_config.json", **settings)
    with pytest.raises(InfcError, match=next(iter(settings))) as caught:
        text_of(folder)
    option = json.loads(str(caught.value).split("--override-generation-config")[-1].strip(" '."))
    assert text_of(folder, generation=option) == plain


@pytest.mark.parametrize("name", ["temprature", "max_new_tokens"])
def test_an_override_that_would_have_no_effect_is_refused(folder, name):
    with pytest.raises(InfcError, match=f"has {name}, which would have no effect. It can set temperature"):
        text_of(folder, generation={name: 1})


@pytest.mark.slow
def test_a_drafts_own_generation_settings_are_ignored(folder, checkpoint):
    edit(folder / "generation_config.json", num_beams=4, stop_strings=["User:"], suppress_tokens=[5])
    build = Build(
        checkpoint("llama"), "cpu", draft=folder, override_generation_config={"suppress_tokens": [6]}
    )
    assert trace_programs(build.inputs, None)["draft"].source.text.suppressed == (6,)


@pytest.mark.slow
def test_run_takes_the_options_that_its_refusals_advise(folder, tmp_path):
    edit(folder / "generation_config.json", num_beams=4)
    (template := tmp_path / "template.jinja").write_text(
        "{% for each in messages %}{{ each.content }}{% endfor %}"
    )
    options = "--chat-template", template, "--override-generation-config", '{"num_beams": null}'
    with support.one_c_library():
        done = CliRunner().invoke(
            infc, ["run", str(folder), "-p", "abc", "-n", "1", "--json", *map(str, options)]
        )
    assert json.loads(done.stdout)["usage"]["prompt_tokens"] == 3


def test_every_generation_setting_of_transformers_is_accounted_for():
    from infc.compiler.frontend import text_files as ours

    without_effect = """max_length max_new_tokens max_time forced_eos_token_id early_stopping length_penalty
        diversity_penalty low_memory num_return_sequences renormalize_logits remove_invalid_values pad_token_id
        bos_token_id decoder_start_token_id transformers_version return_dict_in_generate prefill_chunk_size use_mtp
        speculation_type prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind
        continuous_batching_config"""
    handled = {*ours._UNSUPPORTED, *ours._SAMPLING_RANGES, *ours.GenerationConfig.model_fields, "do_sample"}
    left = transformers.GenerationConfig().to_dict().keys() - handled - set(without_effect.split())
    words = "assistant", "cache", "compile", "output_", "_from_"
    assert not [name for name in left if not any(word in name for word in words)]


ADDED = {"content": "<x>", "special": False, "lstrip": True, "normalized": False}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"added_tokens_decoder": {"259": ADDED}, "add_bos_token": False}},
        {"added_tokens.json": {"<x>": 259}, "special_tokens_map.json": {"eos_token": "<x>"}},
    ],
)
def test_side_files_of_the_tokenizer_give_transformers_ids(folder, files):
    for name, settings in files.items():
        (folder / name).exists() or (folder / name).write_text("{}")
        edit(folder / name, **settings)
    text, theirs, sample = text_of(folder), transformers.AutoTokenizer.from_pretrained(folder), "a <x> b<end>"
    ids = Tokenizer.from_str(text.tokenizer).encode(sample).ids
    assert ids == theirs(sample)["input_ids"] and 259 in ids and theirs.eos_token_id in text.stop_tokens


def test_a_vocabulary_that_cannot_be_converted_is_not_taken_for_none(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_text("?")
    with pytest.raises(InfcError, match=r"has tiktoken\.model and no tokenizer\.json"):
        text_of(folder)


@pytest.fixture
def check(checkpoint, tmp_path):
    """It checks the adapter in tmp_path/a, which was saved with the base's tokenizer."""
    base = checkpoint("llama")
    support.save_tokenizer(write_adapter(tmp_path / "a"))

    def check(template=None):
        adapter = open_adapter(
            "mine", str(tmp_path / "a"), open_model(str(base), True, BuildCache()), BuildCache()
        )
        check_prompts(adapter, text_of(base, chat_template=template), template is not None)

    return check


def test_an_adapter_with_other_prompts_needs_the_user_to_choose_a_template(
    check, tmp_path, checkpoint, caplog
):
    (tmp_path / "a/chat_template.jinja").write_text("{# The same prompts. #}" + support.CHAT_TEMPLATE)
    check()
    (tmp_path / "a/chat_template.jinja").unlink()
    edit(own := tmp_path / "a/tokenizer_config.json", chat_template=support.STRIPPING_TEMPLATE)
    original = checkpoint("llama") / "chat_template.jinja"
    with pytest.raises(
        InfcError, match=f"--chat-template {own} for the adapter's, or --chat-template {original}"
    ):
        check()
    check(own)
    assert not caplog.text
    check(original)
    assert "It gets those of --chat-template" in caplog.text


@pytest.mark.parametrize("new", ["<sql>", "<scratch_pad>"])
def test_an_adapter_whose_tokenizer_has_new_tokens_is_refused(check, tmp_path, new):
    """llama.cpp's converter drops Gemma 3's token for pictures, and copies of Llama 3 number their spares otherwise."""
    tokenizer = Tokenizer.from_file(file := str(tmp_path / "a/tokenizer.json"))
    tokenizer.add_special_tokens(
        ["<|PAD_TOKEN|>", "[PAD]", "<image_soft_token>", "<|reserved_special_token_9|>"]
    )
    tokenizer.save(file)
    check()
    tokenizer.add_tokens([new])
    tokenizer.save(file)
    with pytest.raises(InfcError, match=f"trained with '{new}' as token 263"):
        check()


def test_notes_in_an_adapters_config_do_no_harm(check, tmp_path):
    notes = {
        "model_type": "llama",
        "transformers_version": "4.46.0",
        "_name_or_path": "out",
        "training_args": {"lr": 1},
    }
    edit(tmp_path / "a/adapter_config.json", **notes)
    check()
