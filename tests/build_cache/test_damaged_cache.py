"""Weights change in the build cache or in a checkpoint. They are made again, or refused by name."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import infc
import support
from infc.build_cache.store import BuildCache, WatchedBuildCache
from infc.cli import infc as cli
from infc.errors import DamagedArtifact, DeviceError
from infc.files import hashes
from infc.files.folders import list_files, open_descriptor
from infc.files.safetensors import StoredTensor


@pytest.fixture(autouse=True)
def own_cache(fresh_cache, monkeypatch):
    """It treats the small test files as it treats large ones."""
    monkeypatch.setenv("INFC_CACHE", str(fresh_cache))
    monkeypatch.setattr(hashes, "_MIN_CACHED_BYTES", 1000)


@pytest.fixture(scope="module")
def linked(once, checkpoint):
    return once("linked", lambda folder: infc.compile(checkpoint("llama"), "cpu", folder, weights="link"))


def change_bytes(path):
    """With its size and modification time kept."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b"\x3c" * 1000)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rot(path):
    """As a failing disk changes it: nothing in the file's status tells."""
    known = BuildCache().describe(path)
    change_bytes(path)
    with open_descriptor(path) as descriptor:
        BuildCache().hashes.store(descriptor, hashes.file_stamp(descriptor), known)


def packed_layer():
    files = BuildCache().folder.glob("builds-v1/weights/*/files/*")
    return next(path for path in files if b"layers.0." in path.read_bytes()[:1000])


def answer(artifact, **options):
    return support.answers(
        support.alone(artifact, [{"prompt": "abc", "max_tokens": 8, "logprobs": True}], **options)
    )


def verify(artifact):
    return CliRunner().invoke(cli, ["inspect", str(artifact), "--verify"])


def test_changed_bytes_in_linked_weights_are_packed_again(linked, checkpoint, cpu_artifact):
    assert answer(linked, weights_from=checkpoint("llama")) == (expected := answer(cpu_artifact))
    change_bytes(packed_layer())
    assert answer(linked, weights_from=checkpoint("llama")) == expected


@pytest.mark.parametrize("damage", [change_bytes, rot])
def test_verify_objects_to_damaged_linked_weights_and_the_next_start_mends_them(linked, checkpoint, damage):
    expected = answer(linked, weights_from=checkpoint("llama"))
    assert "the 4 that the build cache has packed" in verify(linked).stderr
    damage(packed_layer())
    done = verify(linked)
    assert done.exit_code == 2 and "the hash of weights/layer0.safetensors does not match" in done.stderr
    assert answer(linked, weights_from=checkpoint("llama")) == expected
    assert verify(linked).exit_code == 0


def test_linked_weights_that_change_under_an_engine_stop_it(linked, checkpoint):
    with infc.Engine(linked, weights_from=checkpoint("llama")) as engine:
        change_bytes(packed_layer())
        with pytest.raises(DeviceError, match=r"packed\.safetensors was overwritten"):
            engine.generate("abc")


def test_what_verify_finds_in_an_artifact_is_not_forgotten(cpu_artifact, copy_of):
    artifact = copy_of(cpu_artifact)
    assert "files match" in verify(artifact).stderr
    rot(artifact / "weights/layer1.safetensors")
    assert CliRunner().invoke(cli, ["inspect", str(artifact)]).exit_code == 0
    done = verify(artifact)
    assert done.exit_code == 2 and "layer1.safetensors does not match" in done.stderr
    with pytest.raises(DamagedArtifact, match=r"layer1\.safetensors does not match"):
        infc.Engine(artifact)


def test_the_weights_of_another_artifact_are_refused_at_the_start(cpu_artifact, merged_artifact, copy_of):
    artifact = copy_of(cpu_artifact)
    assert answer(artifact) != answer(merged_artifact)
    for path in merged_artifact.glob("weights/*"):
        shutil.copy2(path, artifact / "weights")
    with pytest.raises(DamagedArtifact, match=r"layer0\.safetensors does not match"):
        infc.Engine(artifact)


def test_files_with_the_same_status_are_told_apart_by_samples(cpu_artifact, merged_artifact, monkeypatch):
    """As in two disk images that were built with fixed times."""
    paths = [each / "weights/layer0.safetensors" for each in (cpu_artifact, merged_artifact)]
    same = hashes.file_stamp(paths[0])
    monkeypatch.setattr(hashes, "file_stamp", lambda file: same)
    monkeypatch.setattr(hashes, "_SAMPLE_BYTES", 20_000)
    assert BuildCache().describe(paths[0]) != BuildCache().describe(paths[1])


@pytest.mark.slow
def test_a_build_that_has_rotted_in_the_cache_is_made_again(checkpoint, cpu_artifact, tmp_path):
    infc.compile(checkpoint("llama"), "cpu", tmp_path / "first")
    rot(packed_layer())
    assert list_files(infc.compile(checkpoint("llama"), "cpu", tmp_path / "second")) == list_files(
        cpu_artifact
    )
    # An artifact shares no file with the cache.
    change_bytes(tmp_path / "second/weights/layer0.safetensors")
    assert list_files(infc.compile(checkpoint("llama"), "cpu", tmp_path / "second")) == list_files(
        cpu_artifact
    )


def on_first(wanted, action):
    """A progress callback."""
    done = []

    def progress(task, *counts):
        if task == wanted and not done:
            done.append(action())

    return progress


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "name", "change"),
    [
        ("Packing weights", "model.safetensors", change_bytes),
        ("Packing weights", "model.safetensors", lambda path: os.truncate(path, 3000)),
        (
            "Tracing the model",
            "config.json",
            lambda path: path.write_text(path.read_text().replace("1e-06", "1e-02")),
        ),
    ],
)
def test_a_checkpoint_that_changes_during_a_compile_leaves_nothing_under_its_key(
    checkpoint, cpu_artifact, copy_of, tmp_path, task, name, change
):
    model = copy_of(checkpoint("llama"))
    with pytest.raises(infc.InfcError, match=f"{name} changed while infc was reading it"):
        infc.compile(model, "cpu", tmp_path / "out", progress=on_first(task, lambda: change(model / name)))
    assert not (tmp_path / "out").exists()
    # A link or another mode is no change.
    shutil.copy(checkpoint("llama") / name, model)
    harmless = on_first(task, lambda: (tmp_path / "backup").hardlink_to(model / name))
    assert list_files(infc.compile(model, "cpu", tmp_path / "out", progress=harmless)) == list_files(
        cpu_artifact
    )


def test_a_checkpoint_that_changes_while_it_is_packed_for_a_link_is_refused(
    linked, checkpoint, cpu_artifact, copy_of
):
    model = copy_of(checkpoint("llama"))
    change = on_first("Packing weights", lambda: change_bytes(model / "model.safetensors"))
    with pytest.raises(infc.InfcError, match=r"model\.safetensors changed while infc was reading it"):
        infc.Engine(linked, weights_from=model, progress=change)
    assert answer(linked, weights_from=checkpoint("llama")) == answer(cpu_artifact)


def test_a_page_that_cannot_be_read_is_not_taken_for_zeros(tmp_path):
    """The file gets its bytes and its time back, as after a disk's passing fault."""
    (path := tmp_path / "weights").write_bytes(data := b"\1" * 20_000)
    store, before = WatchedBuildCache(), path.stat()
    store.describe(path)
    with pytest.raises(infc.InfcError, match="or its disk failed"), store.unchanged():
        mapped = StoredTensor("tensor", path, 0, "U8", (len(data),)).map()
        os.truncate(path, 0)
        assert mapped.sum() == 0
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("folder", [None, "/dev/shm"])
def test_a_checkpoint_that_is_edited_through_a_mapping_is_hashed_again(folder):
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.truncate(100_000)
        BuildCache().describe(path := Path(file.name))
        np.memmap(path, mode="r+")[5] ^= 1
        assert BuildCache().describe(path).sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
