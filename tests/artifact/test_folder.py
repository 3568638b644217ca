import json
import os
import signal
import subprocess
import sys

import pytest
import safetensors.numpy

import infc
import support
from infc.artifact.reader import Artifact
from infc.artifact.writer import atomic_folder
from infc.files.folders import list_files


def test_weights_are_ordinary_safetensors(cpu_artifact, llama):
    tensors = safetensors.numpy.load_file(cpu_artifact / "weights/head.safetensors")
    assert (tensors["model.norm.weight"] == llama.model.norm.weight.detach().numpy()).all()


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "name", ["weights/layer1.safetensors", "kernels/cpu/*.so", "tokenizer.json", "manifest.json"]
)
@pytest.mark.parametrize("damage", [flip_a_byte, os.unlink, lambda path: os.truncate(path, 100)])
def test_damage_is_named_even_after_a_good_load(cpu_artifact, copy_of, name, damage):
    artifact = copy_of(cpu_artifact)
    infc.Engine(artifact).close()
    for path in artifact.glob(name):
        damage(path)
    with pytest.raises(infc.InfcError, match=rf"{name.partition('*')[0]}.*infc compile"):
        infc.Engine(artifact)


def test_a_newer_format_asks_for_an_upgrade(cpu_artifact, copy_of):
    manifest = copy_of(cpu_artifact) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(infc.InfcError, match=r"format version 99.*Upgrade infc"):
        Artifact(manifest.parent)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_format_that_was_never_released_asks_for_its_model(cpu_artifact, copy_of, version):
    support.rewrite_manifest(
        old := copy_of(cpu_artifact), lambda document: document.update(format_version=version)
    )
    with pytest.raises(infc.InfcError, match=rf"format version {version}.*infc compile MODEL"):
        infc.Engine(old)


def test_an_artifact_that_lacks_a_kernel_exits_2_and_names_it(cards_artifact, copy_of):
    artifact = copy_of(cards_artifact)
    name, [launch, *_] = next(iter(Artifact(artifact).manifest.cards["rtx5090"].kernels.items()))
    (artifact / launch.cubin).unlink()
    support.assert_refused(support.infc_command("run", artifact, "-p", "a"), f"{launch.cubin} is missing")
    support.rewrite_manifest(artifact, lambda document: document["kernels"]["rtx5090"]["kernels"].pop(name))
    support.assert_refused(
        support.infc_command("run", artifact, "-p", "a"), f"lacks the kernel {name} for rtx5090"
    )


def test_a_manifest_with_other_line_ends_still_opens(cpu_artifact, copy_of):
    manifest = copy_of(cpu_artifact) / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert Artifact(manifest.parent).manifest == Artifact(cpu_artifact).manifest


def test_a_manifest_with_sorted_keys_generates_the_same(whole_artifact, copy_of):
    manifest = copy_of(whole_artifact) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), sort_keys=True))
    with infc.Engine(whole_artifact) as original, infc.Engine(manifest.parent) as resaved:
        expected = original.generate("abc", max_tokens=4).token_ids
        assert resaved.generate("abc", max_tokens=4).token_ids == expected


def test_a_killed_writer_leaves_the_old_artifact_and_the_next_one_tidies_up(cpu_artifact, copy_of):
    artifact = copy_of(cpu_artifact)
    script = (
        "import os, pathlib, sys; from infc.artifact.writer import atomic_folder\n"
        "with atomic_folder(pathlib.Path(sys.argv[1])) as folder: (folder / 'half').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, artifact]).returncode == -signal.SIGKILL
    assert list_files(artifact) == list_files(cpu_artifact)
    assert len(list(artifact.parent.iterdir())) == 2
    with atomic_folder(artifact) as folder:
        (folder / "new").touch()
    assert [path.name for path in artifact.parent.rglob("*")] == [artifact.name, "new"]


def test_a_build_that_is_under_way_is_not_tidied_up(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path / "out") as first:
        with atomic_folder(tmp_path / "out") as second:
            (second / "file").touch()
            assert first.exists()
        raise KeyboardInterrupt
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
