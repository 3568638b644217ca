"""Choosing the model among the other GGUF files that folders and repositories hold."""

import logging

import numpy as np
import pytest

from gguf_writer import plain_llama, write
from infc import InfcError
from infc.build_cache.store import BuildCache
from infc.compiler.frontend.registry import open_model

METADATA, TENSORS = plain_llama()
VECTOR = np.ones(64, "f4")
LORA = {f"blk.0.attn_q.weight.lora_{side}": np.ones((4, 64), "f4") for side in "ab"}
MTP = {name.replace("blk.1.", "blk.2."): data for name, data in TENSORS.items() if "blk.0." not in name}
SIDE_FILES = {
    "an importance matrix": ({"general.type": "imatrix"}, {"blk.0.attn_q.weight.in_sum2": VECTOR}),
    "a multimodal projector": ({"general.architecture": "clip"}, {"v.post_ln.weight": VECTOR}),
    "a LoRA adapter": ({"general.type": "adapter", "adapter.type": "lora"}, LORA),
    "a control vector": ({"general.architecture": "controlvector"}, {"direction.1": VECTOR}),
    "a draft": (METADATA | {"general.architecture": "gemma4-assistant"}, TENSORS),
    "A vocabulary alone": (METADATA, {}),
    "only a multi-token": (METADATA | {"llama.block_count": 3, "llama.nextn_predict_layers": 1}, MTP),
}


def chosen(model):
    return open_model(str(model), False, BuildCache()).main


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "tiny-F16.gguf", METADATA, TENSORS)


@pytest.mark.parametrize("kind", SIDE_FILES)
def test_a_side_file_is_passed_over_whatever_its_name_and_is_named_when_alone(tmp_path, model, kind):
    for name in "tiny.imatrix.gguf", "a-F16.gguf", "F16.gguf":
        write(tmp_path / name, *SIDE_FILES[kind])
    assert chosen(tmp_path) == chosen(f"{tmp_path}:F16") == "tiny-F16.gguf"
    model.unlink()
    for given in tmp_path, tmp_path / "a-F16.gguf":
        with pytest.raises(InfcError, match=rf"a-F16\.gguf .*{kind}"):
            chosen(given)


@pytest.mark.parametrize("name", ["imatrix-tiny-Q4_K_M.gguf", "tiny-MTP-lora.gguf", "tiny-no-mmproj.gguf"])
def test_a_model_is_a_model_whatever_its_name(tmp_path, model, name):
    model.rename(tmp_path / name)
    assert chosen(tmp_path) == name


def test_hidden_files_and_unfinished_downloads_are_no_models(tmp_path, model):
    (tmp_path / ".Trash").mkdir()
    for name in "._tiny-F16.gguf", ".Trash/old.gguf", "tiny-Q8_0.gguf.part", "tiny-Q4_0.gguf.incomplete":
        (tmp_path / name).write_bytes(model.read_bytes())
    assert chosen(tmp_path) == "tiny-F16.gguf"


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("is truncated", lambda data: data[:-100]),
        ("is a Git LFS pointer", lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
        ("is not fully downloaded", lambda data: data),
    ],
)
def test_an_incomplete_file_yields_to_a_whole_one_unless_the_tag_asks_for_it(
    tmp_path, model, caplog, monkeypatch, cause, change
):
    monkeypatch.setattr(logging.getLogger("infc"), "propagate", True)
    (tmp_path / "tiny-Q4_K.gguf").write_bytes(change(model.read_bytes()))
    if "downloaded" in cause:
        (tmp_path / "tiny-Q4_K.gguf.aria2").touch()
    model.rename(tmp_path / "tiny-UD-Q4_K.gguf")
    assert chosen(tmp_path) == "tiny-UD-Q4_K.gguf"
    assert "tiny-Q4_K.gguf" in caplog.text
    with pytest.raises(InfcError, match=rf"tiny-Q4_K\.gguf {cause}"):
        chosen(f"{tmp_path}:Q4_K")


def test_two_splits_of_one_name_are_two_models_and_a_side_file_is_no_choice(tmp_path):
    for most in 7, 11:
        write(tmp_path / "tiny.gguf", METADATA, TENSORS, split_max_tensors=most)
    write(tmp_path / "a.gguf", *SIDE_FILES["an importance matrix"])
    with pytest.raises(InfcError, match=r"choices: tiny-00001-of-00002\.gguf, tiny-00001-of-00003\.gguf\.$"):
        chosen(tmp_path)
    assert chosen(f"{tmp_path}:tiny-00001-of-00003.gguf") == "tiny-00001-of-00003.gguf"
    (tmp_path / "tiny-00002-of-00002.gguf").unlink()
    assert chosen(tmp_path) == "tiny-00001-of-00003.gguf"


def test_a_file_that_was_cut_into_pieces_says_how_to_join_them(tmp_path, model):
    for piece in 1, 2:
        (tmp_path / f"tiny.Q8_0.gguf.part{piece}of2").touch()
    with pytest.raises(InfcError, match=r"cut into pieces: tiny\.Q8_0\.gguf\.part1of2.*`cat`"):
        chosen(f"{tmp_path}:Q8_0")
