"""Tokenizers, templates and stop tokens from GGUF, and `infc tokenize`."""

import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

import llama_cpp_tools
import support
from declared_skips import NO_SAMPLE_DATA, SAMPLE_DATA
from gguf_writer import ALPHABET, BYTE_TOKENS, metadata_of, write
from infc import InfcError
from infc.cli import infc as cli
from infc.compiler.frontend.gguf.frontend import GgufFrontend
from infc.compiler.frontend.gguf.importer import read_text
from infc.compiler.frontend.gguf.model import read_gguf_model
from infc.compiler.frontend.interface import ReadOptions
from infc.compiler.frontend.registry import open_tokenizer
from infc.tokenizer.chat_template import ChatTemplate
from support import BEGIN, END_OF_TEXT, END_OF_TURN

VECTORS = SAMPLE_DATA / "vocab"
AWKWARD = (
    "I'LL don't camelCase ÉTÉé 12345 ٣½\n\n1. b  \r\n\t~#`$x ./\n/a e\u0301 कि 中文。ア\u3000한\xa0ა😀 <=>  "
)
WORDS = {
    "gpt-2": "11242a865111124141311122437333323442",
    "llama-bpe": "1342a813214211241414222437665442",
    "qwen2": "1342a8111111122211241414222437665442",
    "qwen35": "1342a81111111222112414142477665442",
    "smollm": "11242a811111112221124141311122437333323442",
    "starcoder": "11242a811111112221124141311122437333323442",
    "deepseek-llm": "112411a31415141111221151311123616333323442",
    "deepseek-coder": "112411a811111112211112211212131112213316333323a",
    "deepseek-v3": "1342a813214211241414247163365442",
    "falcon": "112411a813251111254112111224373333234132",
    "tekken": "13426481111111222112414151477665442",
    "gpt-4o": "46648132142112414151477665442",
    "default": "112411a813214111125211112111224373333234132",
}
"""The bytes in each word of AWKWARD, in base 36, by llama-cpp-python 0.3.38."""
MENDED_AFTER_B9222 = {"deepseek-v3": "~", "tekken": "\u0301\u093f", "gpt-4o": "\u0301\u093f"}
"""The llama.cpp that CI installs is older, and cuts words at these characters. It is given the text between them."""


def vocabulary(folder, others=(), **keys):
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return str(write(folder / "vocabulary.gguf", metadata_of("llama") | changes | dict(others)))


def whole_words(folder, pre):
    """Every stretch of AWKWARD is a token, and any two neighbours merge, so the tokens are the words."""
    [(text, _)] = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(AWKWARD)
    stretches = sorted(
        {text[first : first + size] for first in range(len(text) - 1) for size in range(2, 15)}
    )
    merges = [f"{stretch[:cut]} {stretch[cut:]}" for stretch in stretches for cut in range(1, len(stretch))]
    return vocabulary(
        folder, pre=pre, tokens=ALPHABET + stretches, token_type=None, merges=merges, add_bos_token=False
    )


def lengths(tokenizer, ids):
    return "".join("0123456789abcdefghijklmnopqrstuvwxyz"[len(tokenizer.id_to_token(token))] for token in ids)


@pytest.mark.parametrize("pre", WORDS)
def test_a_pre_tokenizer_cuts_words_where_llama_cpp_does(tmp_path, pre):
    tokenizer = Tokenizer.from_str(open_tokenizer(path := whole_words(tmp_path, pre)).to_str())
    ids = tokenizer.encode(AWKWARD).ids
    assert (lengths(tokenizer, ids), tokenizer.decode(ids)) == (WORDS[pre], AWKWARD)
    for text in re.split(f"[{MENDED_AFTER_B9222[pre]}]", AWKWARD) if pre in MENDED_AFTER_B9222 else [AWKWARD]:
        assert llama_cpp_tools.tokenize(path, text) == tokenizer.encode(text).ids


def tokenize(model, texts, *flags):
    done = CliRunner().invoke(cli, ["tokenize", str(model), *flags], input="\n".join(map(json.dumps, texts)))
    assert done.exit_code == 0, done.output
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "starcoder"])
def test_llama_cpps_own_vectors_match(name):
    if not (path := VECTORS / f"{name}.gguf").is_file():
        pytest.skip(NO_SAMPLE_DATA)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    assert tokenize(path, texts, "--no-special") == expected


@pytest.mark.parametrize(
    ("keys", "text", "pieces"),
    [
        ({}, "abc", ["<s>", "▁a", "bc"]),
        ({}, "</s>a é", ["<s>", "</s>", "▁a", "▁", "<0xC3>", "<0xA9>"]),
        ({}, "    ", ["<s>", "▁▁▁", "▁▁"]),
        (
            {"add_space_prefix": False, "add_eos_token": True},
            "abc",
            ["<s>", "a", "bc", "</s>"],
        ),
        ({"others": {"general.name": "Phi 3"}}, "</s>\na", ["<s>", "</s>", "▁", "<0x0A>", "a"]),
        ({"others": {"general.name": "Phi3"}}, "</s>\na", ["<s>", "</s>", "▁a"]),
    ],
)
def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(tmp_path, keys, text, pieces):
    scored = {"ab": -3.0, "bc": -1.0, "▁a": -2.0, "▁▁": -9.0, "▁▁▁": -9.0} | dict.fromkeys("▁abc", -5.0)
    tokens = ["<unk>", "<s>", "</s>", "<|endoftext|>", *(f"<0x{byte:02X}>" for byte in range(256)), *scored]
    kinds, scores = [2, 3, 3, 3] + [6] * 256 + [1] * len(scored), [0.0] * 260 + list(scored.values())
    bare = dict.fromkeys(["bos_token_id", "eos_token_id", "add_bos_token", "merges", "pre"])
    path = vocabulary(tmp_path, model="llama", tokens=tokens, token_type=kinds, scores=scores, **bare | keys)
    assert [tokens[token] for token in tokenize(path, [text])[0]] == pieces
    assert [tokens[token] for token in llama_cpp_tools.tokenize(path, text)] == pieces


@pytest.mark.parametrize(
    ("pre", "expected"), [("llama-bpe", [BEGIN, 260]), ("tekken", [BEGIN, 260]), ("qwen2", [64, 65])]
)
def test_llama_3_and_tekken_add_a_bos_and_take_whole_words_unasked(tmp_path, pre, expected):
    assert tokenize(vocabulary(tmp_path, pre=pre, merges=["x y"], add_bos_token=None), ["ab"]) == [expected]


def text_of(path, template=None):
    return read_text(
        read_gguf_model(*GgufFrontend().locate(path)), support.VOCABULARY, ReadOptions(chat_template=template)
    )


@pytest.mark.parametrize(
    ("opening", "add_bos", "count"), [("{{ bos_token }}", True, 1), ("", True, 1), ("", False, 0)]
)
def test_markers_in_a_template_are_one_id_each_and_a_chat_has_one_bos(tmp_path, opening, add_bos, count):
    source = opening + "{% for message in messages %}<tool>{{ message.content }}<end>{% endfor %}"
    text = text_of(vocabulary(tmp_path, {"tokenizer.chat_template": source}, add_bos_token=add_bos))
    tokenizer = Tokenizer.from_str(text.tokenizer)
    prompt = ChatTemplate(text.chat_templates["default"], text.special_tokens).render(
        [{"role": "user", "content": "ab"}]
    )
    ids = tokenizer.encode(prompt, add_special_tokens=False).ids
    assert ids == [BEGIN] * count + [259, 260, END_OF_TURN]
    assert text.stop_tokens == (END_OF_TEXT, END_OF_TURN)
    # An answer shows user-defined tokens, but neither control tokens nor padding.
    assert tokenizer.decode([*ids, 299]) == "<tool>ab"


def test_declared_and_well_known_endings_stop_an_answer_even_if_marked_as_text(tmp_path):
    tokens = [text.replace("[PAD261]", "<|im_end|>") for text in BYTE_TOKENS["tokenizer.ggml.tokens"]]
    text = text_of(
        vocabulary(
            tmp_path, {"tokenizer.chat_template": None}, tokens=tokens, token_type=None, eot_token_id=259
        )
    )
    assert (text.stop_tokens, text.chat_templates.get("default")) == ((END_OF_TEXT, 259, 261), None)
    assert Tokenizer.from_str(text.tokenizer).encode("<|im_end|>").ids == [BEGIN, 261]


BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
HARMONY = ["<|endoftext|>", "<|return|>", "<|call|>", "<|end|>", "<|channel|>"]


@pytest.mark.parametrize(
    ("keys", "kinds", "text", "pieces", "stops"),
    [
        (
            {"model": "llama", "add_space_prefix": False},
            {"<end_of_turn>": 3, "  ": 4, "\n\n": 4},
            "ab   a\n\n<end_of_turn>",
            ["ab", "  ", "▁a", "\n\n", "<end_of_turn>"],
            ["<eos>", "<end_of_turn>"],
        ),
        (
            {"model": "gemma4", "add_bos_token": False, "merges": ["b \n", "a b", "▁ a", "\n \n"]},
            {"<turn|>": 3, "<|tool_response>": 4, '<|"|>': 4, "\n\n": 1, "b\n": 1},
            'a ab\n\n<|"|>é',
            ["a", "▁", "ab", "\n\n", '<|"|>', "<0xC3>", "<0xA9>"],
            ["<eos>", "<turn|>", "<|tool_response>"],
        ),
    ],
    ids=["gemma-3", "gemma-4"],
)
def test_gemmas_tokens_and_endings_are_llama_cpps(tmp_path, keys, kinds, text, pieces, stops):
    kinds = {"<unk>": 2, "<bos>": 3, "<eos>": 3} | dict.fromkeys(BYTES, 6) | kinds
    kinds |= dict.fromkeys(["ab", "▁a", "▁", "a", "b", "\n"], 1)
    tokens, scores = list(kinds), [-float(rank) for rank in range(len(kinds))]
    common = {"bos_token_id": 1, "eos_token_id": 2, "pre": None, "merges": None, "scores": scores}
    others = {"tokenizer.chat_template": None}
    path = vocabulary(tmp_path, others, tokens=tokens, token_type=list(kinds.values()), **common | keys)
    read = text_of(path)
    tokenizer = Tokenizer.from_str(read.tokenizer)
    ids = tokenizer.encode(text).ids
    assert [tokens[token] for token in ids] == ["<bos>", *pieces]
    assert [tokens[token] for token in read.stop_tokens] == stops
    assert tokenizer.decode(ids) == text.replace("<end_of_turn>", "").replace('<|"|>', "")
    assert llama_cpp_tools.tokenize(path, text) == ids


@pytest.mark.parametrize(("markers", "stops"), [(HARMONY, HARMONY[:3]), (["<|end|>"], ["<|end|>"])])
def test_the_end_of_a_message_ends_an_answer_except_in_harmony(tmp_path, markers, stops):
    source = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    tokens, kinds = ALPHABET + markers, [1] * 256 + [3] * len(markers)
    keys = {
        "pre": "gpt-4o",
        "eos_token_id": 256,
        "eot_token_id": tokens.index("<|end|>"),
        "add_bos_token": None,
    }
    text = text_of(
        vocabulary(tmp_path, {"tokenizer.chat_template": source}, tokens=tokens, token_type=kinds, **keys)
    )
    assert [tokens[token] for token in text.stop_tokens] == stops


def test_a_template_that_iterates_tool_arguments_renders_as_in_transformers(tmp_path):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = """{{ bos_token }}{% for message in messages %}{{ message.content }}
        {% for call in message.tool_calls %}{% for name, value in call.function.arguments | items %}
            {{ name }}={{ value | tojson }}
        {% endfor %}{{ call.function.arguments.items() | list }}{% endfor %}{% endfor %}{{ eos_token }}"""
    call = {"function": {"name": "find", "arguments": {"city": "Köln", "days": [1, 2]}}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    text = text_of(vocabulary(tmp_path, {"tokenizer.chat_template": source}))
    [expected], _ = render_jinja_template([messages], chat_template=source, bos_token="<s>", eos_token="</s>")
    assert (
        "Köln" in expected
        and ChatTemplate(text.chat_templates["default"], text.special_tokens).render(messages) == expected
    )


def test_a_broken_template_in_the_file_is_refused_and_can_be_replaced(tmp_path):
    path = vocabulary(tmp_path, {"tokenizer.chat_template": "{% for %}"})
    with pytest.raises(InfcError, match=r"broken at line 1.*--chat-template"):
        text_of(path)
    (template := tmp_path / "own.jinja").write_text(support.CHAT_TEMPLATE)
    assert text_of(path, template).chat_templates["default"] == support.CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("keys", "line", "message"),
    [
        ({"pre": "novel"}, '"a"', "unknown pre-tokenizer 'novel'"),
        ({"model": "bert"}, '"a"', "'bert' tokenizer"),
        ({"model": "none"}, '"a"', "has no tokenizer"),
        ({"merges": None}, '"a"', "merges are missing"),
        ({"token_type": [1]}, '"a"', "1 entries for 300 tokens"),
        ({}, "bare words", "Line 1 is not a JSON string"),
        ({}, '"a"\n[1]', "Line 2 is not a JSON string"),
        ({}, r'"\ud800"', "Line 1 is not a JSON string"),
    ],
)
def test_tokenize_refuses_what_it_would_have_to_guess(tmp_path, keys, line, message):
    done = CliRunner().invoke(cli, ["tokenize", vocabulary(tmp_path, **keys)], input=line)
    assert done.exit_code == 2 and message in done.stderr


def test_a_gguf_a_checkpoint_and_an_artifact_give_the_same_ids(tmp_path, checkpoint, cpu_artifact):
    for model in vocabulary(tmp_path), checkpoint("llama"), cpu_artifact:
        assert tokenize(model, ["A<end>", ""]) == [[BEGIN, 32, END_OF_TURN], [BEGIN]]
        assert tokenize(model, ["A<end>", ""], "--no-special") == [[32, END_OF_TURN], []]


@pytest.mark.slow
def test_150_000_tokens_open_without_torch(tmp_path, cpu_artifact):
    letters = ALPHABET[:53]
    merges = [f"{a} {b}" for a in letters for b in letters] + [
        f"{a}{b} {c}" for a in letters for b in letters for c in letters
    ]
    tokens = ALPHABET + [merge.replace(" ", "") for merge in merges]
    assert len(tokens) > 150_000
    path = vocabulary(
        tmp_path, pre="qwen2", tokens=tokens, token_type=None, merges=merges, add_bos_token=False
    )
    assert tokenize(path, ["ABC"]) == [[tokens.index("ABC")]]
    blocked = (
        "import sys; sys.modules.update(torch=None, transformers=None); from infc.cli import main; main()"
    )
    for model in vocabulary(tmp_path), cpu_artifact:
        command = [sys.executable, "-c", blocked, "tokenize", model]
        done = subprocess.run(
            command, input=b'\xef\xbb\xbf"A"\r\n\r\n', capture_output=True, cwd=support.ROOT
        )
        assert done.stdout == b"[256, 32]\n", done.stderr
