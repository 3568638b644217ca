"""Every value of `tokenizer.ggml.pre`, and the other keys that change a GGUF model's tokens."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

import infc
import support
from gguf_cases import evaluated
from gguf_writer import ALPHABET, BYTE_TOKENS, metadata_of, plain_llama, write
from infc.compiler.frontend.chat_templates import PROBE_TOOLS
from infc.compiler.frontend.gguf.frontend import GgufFrontend
from infc.compiler.frontend.gguf.importer import read_text
from infc.compiler.frontend.gguf.model import read_gguf_model
from infc.compiler.frontend.gguf.pre_tokenizers import PRE_TOKENIZERS
from infc.compiler.frontend.gguf.tokenizer import build_tokenizer
from infc.compiler.frontend.gguf.vocabulary import GgufVocabulary
from infc.compiler.frontend.interface import ReadOptions
from infc.tokenizer.chat_template import ChatTemplate
from record_llama_words import RECORD, TEXT, lengths, vocabulary_for

RECORDED = json.loads(RECORD.read_text())
# Later builds of llama.cpp than the recorded one treat each of these as the value beside it.
ALIKE = {
    "pixtral": "tekken",
    "mellum2": "smollm",
    "domyn-edge": "qwen2",
    "hy_v4": "deepseek-v3",
    "talkie": "gpt-4o",
    "cohere2moe": "tiny_aya",
    "granite-embed-multi-311m": "gemma4",
    "domyn-small": "sarvam-moe",
}
# These are worked out from the patterns of later builds. Only a value that takes whole words keeps "qz" as one.
WORDS = {
    "minicpm5": "qz| a|  |123|45|'s",
    "glm4": "qz| a| | |123|45|'s",
    "glm5": "qz| a| | |123|45|'s",
    "k2-horizon": "q|z| a\u200cb\u0301| |123|4",
    "laguna": "q|z|.|\n\n|a| |\n|1|2",
    "ufakzeka": "q|z| Ali|'den| |1|2",
    "spark2_5": "q|z|.|\n|\n|1|2|中文|.b",
    "flint": "q|z| don't|中文|.\n|/a|123|4",
    "tekken-num3": "qz| camel|Case| |1|234|567| |123",
    "nemotron-3.5-embed": "qz| camel|Case| |1|2",
    "inkling2": "qz| don't| camel|Case| |123|4",
    "granite-embed-multi-97m": "qz| don't| camel|Case| |123|4",
    "raon": "a b c| 中文|d| |12|345|.\n/",
    "zonos3": "a b. c|123|4| ?!\n/|d| | e",
    "mmbert": " a| b|\n\n| c",
    "whitespace": "a.b|\n|c1",
    "soprano": "a_b|.!|1|2|c",
}


def tokenizer_for(text, pre, **keys):
    keys = vocabulary_for(text, PRE_TOKENIZERS[pre].spelling) | keys
    return Tokenizer.from_str(build_tokenizer(GgufVocabulary(pre=pre, **keys)).to_str()), keys["tokens"]


def pieces(text, pre, known=None, **keys):
    """`known` is the text whose stretches are the tokens."""
    tokenizer, tokens = tokenizer_for(known or text, pre, **keys)
    return [tokens[token] for token in tokenizer.encode(text, add_special_tokens=False).ids]


def test_every_pre_tokenizer_that_llama_cpp_knew_cuts_words_and_adds_a_bos_as_it_did():
    assert {*RECORDED, *ALIKE, *WORDS} == PRE_TOKENIZERS.keys()
    expected = RECORDED | {pre: RECORDED[other] for pre, other in ALIKE.items()}
    found = {}
    for pre in expected.keys() - WORDS.keys():
        if PRE_TOKENIZERS[pre] not in found:
            tokenizer, tokens = tokenizer_for(TEXT, pre)
            ids = tokenizer.encode(TEXT).ids
            found[PRE_TOKENIZERS[pre]] = lengths(tokens, ids), tokenizer.decode(ids)
        assert found[PRE_TOKENIZERS[pre]] == (expected[pre], TEXT), pre


@pytest.mark.parametrize("pre", WORDS)
def test_a_newer_pre_tokenizer_cuts_words_as_its_patterns_say(pre):
    words = WORDS[pre].split("|")
    tokenizer, _ = tokenizer_for(text := "".join(words), pre)
    tokenizer.decoder = tokenizer.decoder if PRE_TOKENIZERS[pre].spelling == "bytes" else None
    found = [tokenizer.decode([token]) for token in tokenizer.encode(text, add_special_tokens=False).ids]
    assert [word.replace("▁", " ") for word in found] == words


@pytest.mark.parametrize(
    ("pre", "keys", "text", "same"),
    [
        ("raon", {}, "e\u0301", "é"),
        ("soprano", {}, "A\n\tB", "a b"),
        ("nemotron-3.5-embed", {}, "[\u200ca", "[a"),
        ("qwen2", {"normalizer.nfc": True}, "e\u0301", "é"),
        ("qwen2", {"normalizer.lowercase": True, "normalizer.strip_accents": True}, "Éa", "ea"),
    ],
)
def test_a_text_is_normalised_where_the_pre_tokenizer_or_the_file_says_so(pre, keys, text, same):
    known = f"{text}\n{same}"
    assert pieces(text, pre, known, **keys) == pieces(same, pre, known) != []
    assert pieces(text, "qwen2", known) != pieces(same, "qwen2", known)


@pytest.mark.parametrize(
    ("model", "scheme", "text", "expected"),
    [
        ("llama", None, "a<s>b", ["▁a", "<s>", "▁b"]),
        ("llama", "first", "a<s>b", ["▁a", "<s>", "b"]),
        ("llama", "first", " a", ["▁a"]),
        ("gpt2", None, "a<s>b", ["a", "<s>", "b"]),
        ("gpt2", "first", "a\nb<s>b", ["▁a", "\n", "b", "<s>", "b"]),
        ("gpt2", "always", "a b\nb<s> b", ["▁a", "▁b", "\n", "▁b", "<s>", "▁b"]),
    ],
)
def test_the_prepend_scheme_says_which_texts_get_a_leading_space(model, scheme, text, expected):
    keys = {"model": model, "metaspace.prepend_scheme": scheme}
    assert pieces(text, "sarvam-moe", " a b\n", **keys) == expected


@pytest.mark.parametrize("pre", ["seed-coder", "minicpm5"])
def test_a_model_with_a_recent_pre_tokenizer_is_read(tmp_path, pre):
    metadata, tensors = plain_llama()
    source = support.read_source(write(tmp_path / "a.gguf", metadata | {"tokenizer.ggml.pre": pre}, tensors))
    assert Tokenizer.from_str(source.text.tokenizer).encode("ab").ids == [support.BEGIN, 260]


def text_of(folder, keys, overrides=None):
    path = write(folder / "vocabulary.gguf", metadata_of("llama") | keys)
    return read_text(
        read_gguf_model(*GgufFrontend().locate(str(path))),
        support.VOCABULARY,
        ReadOptions(generation=overrides),
    )


@pytest.mark.parametrize(
    ("markers", "keys", "stops"),
    [
        (dict.fromkeys(["[EOS]", "[EOT]", "<|eot|>", "<end_of_utterance>", "[e~["], 1), {}, range(5)),
        (
            {"<|file_sep|>": 3, "<|repo_name|>": 3, "<|fim_pad|>": 3, "</s>": 3, "<|fim_prefix|>": 3},
            {},
            range(4),
        ),
        ({"</s>": 1, "<PAD>": 4, "<|user|>": 3}, {}, []),
        ({"<|calls|>": 3, "<|flush|>": 3, "<|end|>": 3}, {}, [0, 1]),
        ({"<a>": 1, "<b>": 1, "<c>": 1}, {"fim_sep_token_id": 256, "eos_token_ids": [258, 999]}, [0, 2]),
        ({"<|user|>": 3}, {"pre": "flint"}, [0]),
    ],
)
def test_an_answer_ends_where_it_does_in_llama_cpp(tmp_path, markers, keys, stops):
    keys |= {"tokens": [*ALPHABET, *markers], "token_type": [1] * 256 + [*markers.values()]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"eos_token_id": None}).items()}
    text = text_of(tmp_path, keys | {"tokenizer.chat_template": None})
    assert text.stop_tokens == tuple(256 + index for index in stops)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_request_with_tools_gets_the_files_template_for_them_with_one_bos(tmp_path, opening):
    source = opening + "{{ tools[0].function.name }}: {{ messages[0].content }}"
    text = text_of(tmp_path, {"tokenizer.chat_template.tool_use": source, "tokenizer.chat_template.rag": "x"})
    assert text.chat_templates["default"] == BYTE_TOKENS["tokenizer.chat_template"]
    template = ChatTemplate(
        text.chat_templates["default"], text.special_tokens, text.chat_templates["tool_use"]
    )
    messages = [{"role": "user", "content": "Hi"}]
    assert template.render(messages, variables={"tools": PROBE_TOOLS}) == "<s>count: Hi"


@pytest.mark.parametrize(
    ("keys", "sampling"),
    [
        ({"temp": 0.5, "top_k": 20, "penalty_last_n": 9, "mirostat": 0}, {"temperature": 0.5, "top_k": 20}),
        ({"penalty_repeat": 1.5}, {"repetition_penalty": 1.5, "repeat_last_n": 64}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 9}, {"repetition_penalty": 1.5, "repeat_last_n": 9}),
    ],
)
def test_the_files_sampling_settings_become_the_defaults(tmp_path, keys, sampling):
    assert text_of(tmp_path, {f"general.sampling.{key}": keys[key] for key in keys}).sampling == sampling


def test_a_sampler_that_infc_lacks_is_refused_until_it_is_overridden(tmp_path):
    keys = {"general.sampling.mirostat": 2}
    with pytest.raises(
        infc.InfcError, match=r"vocabulary\.gguf sets mirostat = 2.*--override-generation-config"
    ):
        text_of(tmp_path, keys)
    text = text_of(tmp_path, keys, {"mirostat": None, "top_p": 0.5, "stop_strings": ["<tool>"]})
    assert (text.sampling, text.stop_tokens) == ({"top_p": 0.5}, (257, 258, 259))


def suppressing(folder, tokens):
    """A model, its plain logits, and the same model without the tokens that it likes best after these."""
    metadata, tensors = plain_llama()
    plain = evaluated(write(folder / "plain.gguf", metadata, tensors), tokens)
    favourites = np.argsort(-plain[-1])[:2].tolist()
    keys = {"tokenizer.ggml.suppress_tokens": [*favourites, 9999]}
    return plain, favourites, write(folder / "model.gguf", metadata | keys, tensors)


def test_suppressed_tokens_have_no_probability_and_the_others_keep_their_logits(tmp_path):
    plain, favourites, path = suppressing(tmp_path, [5, 6, 7])
    found = evaluated(path, [5, 6, 7])
    assert not np.exp(found[:, favourites]).any()
    np.testing.assert_array_equal(np.delete(found, favourites, 1), np.delete(plain, favourites, 1))


@pytest.mark.slow
def test_a_compiled_model_never_writes_a_suppressed_token(tmp_path):
    plain, _, path = suppressing(tmp_path, [5, 6, 7])
    with infc.Engine(support.compile_for_here(path, "cpu", tmp_path / "artifact")) as engine:
        answer = engine.generate([5, 6, 7], max_tokens=1, temperature=0, ignore_eos=True)
    assert list(answer.token_ids) == [np.argsort(-plain[-1])[2]]
