"""Runs an installed llama.cpp as the reference for GGUF files. Without its programs, a test is skipped."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from declared_skips import NO_BENCH_EXTRA


def find(program):
    return Path(
        shutil.which(program) or pytest.skip(f"It needs llama.cpp's {program} on the path.")
    ).resolve()


def run(*command, input=b""):
    done = subprocess.run(list(map(str, command)), input=input, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def tokenize(path, text):
    return json.loads(
        run(find("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape", input=text.encode())
    )


def quantize(source, target, quant):
    run(find("llama-quantize"), source, target, quant, 1)
    return target


def bench_extra():
    """The prefix of the newer llama.cpp that `pip install ".[bench]"` builds."""
    spec = importlib.util.find_spec("llama_cpp") or pytest.skip(NO_BENCH_EXTRA)
    return Path(spec.origin).parents[1]


def build_logits_program(program, prefix=None):
    """None of llama.cpp's programs gives the logits of chosen tokens, so a small one is linked to its library."""
    prefix, source = prefix or find("llama-tokenize").parents[1], Path(__file__).with_name("llama_logits.c")
    libraries = prefix / "lib"
    run(
        "cc",
        source,
        f"-I{prefix}/include",
        f"-L{libraries}",
        f"-Wl,-rpath,{libraries}",
        "-lllama",
        "-o",
        program,
    )


def logits(program, path, tokens):
    """One row for each token."""
    return np.frombuffer(run(program, path, *tokens), np.float32).reshape(len(tokens), -1)
