"""Records where llama.cpp cuts words, for each value of `tokenizer.ggml.pre` that its build knows.

With `llama-tokenize` on the PATH, run `python tests/helpers/models/record_llama_words.py`.
The record is of build 9222.
"""

import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel

from gguf_writer import ALPHABET, metadata_of, write
from infc.compiler.frontend.gguf.pre_tokenizers import PRE_TOKENIZERS

RECORD = Path(__file__).with_name("llama_words.json")
UNMERGED = "qz"
"""A token that no merge makes, so that only a pre-tokenizer that takes whole words gives it."""
TEXT = (
    f"{UNMERGED}\nI'LL don't camelCase ÉTÉé 1234567 12345x ٣½ a b\n\n1. b  \r\n\t#`$x ./\n/a (x|y),\n"
    "中文a。ア\u3000한ㄅ\xa0ไทย😀 <=>      z IMGIMGABZ <sentinel:7>!?  "
)


@cache
def vocabulary_for(text, spelling):
    """Every stretch of a text is a token, and any two neighbours merge, so that the tokens are the words."""
    if spelling == "bytes":
        [(text, _)] = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    else:
        text = text.replace(" ", "▁")
    stretches = sorted({text[first : first + size] for first in range(len(text)) for size in range(1, 15)})
    merged = (stretch for stretch in stretches if stretch != UNMERGED)
    tokens = ["<s>", *dict.fromkeys([*ALPHABET, *stretches])]
    return {
        "model": "gpt2",
        "tokens": tokens,
        "token_type": [3] + [1] * (len(tokens) - 1),
        "merges": [f"{each[:cut]} {each[cut:]}" for each in merged for cut in range(1, len(each))],
        "bos_token_id": 0,
        "eos_token_id": 0,
    }


def lengths(tokens, ids):
    """Those of the tokens, in hexadecimal, with a dash for the BOS."""
    return "".join(f"{len(tokens[token]):x}" if token else "-" for token in ids)


def llama_cpp_lengths(pre, text, folder):
    """None if llama.cpp does not know the pre-tokenizer."""
    keys = vocabulary_for(text, PRE_TOKENIZERS[pre].spelling) | {"pre": pre, "add_bos_token": None}
    path = write(
        folder / "a.gguf", metadata_of("llama") | {f"tokenizer.ggml.{key}": keys[key] for key in keys}
    )
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    if b"unknown pre-tokenizer" in done.stderr:
        return None
    done.check_returncode()
    return lengths(keys["tokens"], json.loads(done.stdout))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = {pre: llama_cpp_lengths(pre, TEXT, Path(folder)) for pre in sorted(PRE_TOKENIZERS)}
    RECORD.write_text(json.dumps({pre: answer for pre, answer in found.items() if answer}, indent=0) + "\n")
