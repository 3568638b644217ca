"""Paths that cannot be used, and files that are only Git LFS pointers: each message names the true cause."""

import errno
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

import infc
import support
from adapter_support import write_adapter
from infc.artifact.reader import Artifact
from infc.artifact.writer import atomic_folder
from infc.build_cache.store import BuildCache
from infc.cli import infc as command_line
from infc.compiler.backends.cpu.c_compiler import CCompiler, InstructionSet
from infc.compiler.frontend.lora.files import open_adapter
from infc.compiler.frontend.registry import open_model
from infc.errors import InfcError, explain_os_error
from infc.files.folders import file_names
from onnx_support import Decoder

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"


@pytest.fixture
def refusal(tmp_path, monkeypatch, hub, checkpoint, cpu_artifact):
    """`refusal(line)` is what a command says, in a folder with a model, an artifact, a file and a loop of links."""
    monkeypatch.chdir(tmp_path)
    for name, target in {"model": checkpoint("llama"), "artifact": cpu_artifact, "loop": "loop"}.items():
        Path(name).symlink_to(target)
    Path("file").write_text(POINTER)

    def run(line):
        result = CliRunner().invoke(command_line, line.split(), catch_exceptions=False)
        assert result.exit_code == 2, result.output
        return result.output

    return run


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compile model --target cpu -o file/out", "file: Not a directory"),
        ("compile model --target cpu -o loop", "loop: Too many levels of symbolic links"),
        (f"compile model --target cpu -o {'a' * 300}", "File name too long"),
        ("compile loop --target cpu -o out", "There is no folder loop"),
        ("compile model --chat-template loop", "loop: Too many levels of symbolic links"),
        ("tune artifact -o loop", "loop: Too many levels of symbolic links"),
        ("bench artifact --plot file/sweep.png", "file/sweep.png: Not a directory"),
        ("selftest --kit loop", "Too many levels of symbolic links"),
        ("run ~nobody-has-this-name.infc -p a", "no such folder"),
        ("compile model --target ~nobody-has-this-name.toml", "There is no target file"),
        ("compile model --target cpu -o out --tuning file", "file is a Git LFS pointer"),
        ("compile model --target cpu -o out --chat-template file", "file is a Git LFS pointer"),
    ],
)
def test_a_bad_path_is_named_with_its_cause(refusal, line, cause):
    said = refusal(line)
    assert cause in said and not any(word in said for word in ("space", "infc-partial", "Running"))


@pytest.mark.parametrize(
    ("number", "advice"),
    [(errno.EACCES, "permissions"), (errno.EROFS, "can be written"), (errno.ENOSPC, "space")],
)
def test_only_a_full_disk_is_called_full(refusal, monkeypatch, number, advice):
    """No permission stops root, which is how CI runs, so the system call is made to fail."""
    mkdir = os.mkdir

    def refusing(path, *arguments, **options):
        if Path(path).parent.name == "shut":
            raise OSError(number, os.strerror(number), path)
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(os, "mkdir", refusing)
    said = refusal("compile model --target cpu -o shut/out")
    assert f"shut: {os.strerror(number)}" in said and advice in said
    assert ("space" in said) == (number == errno.ENOSPC)


def test_a_full_disk_is_the_one_that_was_written_to(tmp_path):
    def fill(folder):
        Path("/dev/full").write_bytes(b"a")

    with (
        pytest.raises(OSError) as in_cache,
        atomic_folder(tmp_path / "out"),
        BuildCache(tmp_path / "cache").entry("weights", "a", fill),
    ):
        pass
    with pytest.raises(OSError) as in_output, atomic_folder(tmp_path / "out") as folder:
        fill(folder)
    copying = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "source", None, "destination")
    for error, place in (in_cache.value, "cache"), (in_output.value, "out"), (copying, "destination"):
        assert f"{place}: No space left on device. Free some space" in explain_os_error(error)


def test_an_output_may_have_the_longest_name_but_not_be_a_mount_point(tmp_path, monkeypatch):
    with atomic_folder(tmp_path / ("a" * 255)) as folder:
        (folder / "file").touch()
    assert (tmp_path / ("a" * 255) / "file").exists()
    (tmp_path / "volume").mkdir()
    monkeypatch.setattr(Path, "is_mount", lambda path: True)
    with pytest.raises(InfcError, match=r"mount point.*-o .*volume/NAME"), atomic_folder(tmp_path / "volume"):
        pass


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("kill -9 $$", "memory"), ("echo No space left on device >&2; exit 1", "disk is full")],
)
def test_a_compiler_that_lacks_memory_or_disk_is_not_called_missing(tmp_path, monkeypatch, ending, cause):
    (tmp_path / "cc").write_text(f'[ "$1" = --version ] && exit\n{ending}\n')
    monkeypatch.setenv("CC", f"sh {tmp_path / 'cc'}")
    with pytest.raises(InfcError, match=cause) as raised:
        CCompiler().build("", tmp_path / "library.so", InstructionSet("portable"), BuildCache(tmp_path))
    assert "Install" not in str(raised.value)


def assert_each_pointer_is_named(folder, read):
    for name in file_names(folder):
        whole = (folder / name).read_bytes()
        (folder / name).write_text(POINTER)
        with pytest.raises(InfcError, match=f"{name} is a Git LFS pointer"):
            read(name)
        (folder / name).write_bytes(whole)


def test_a_pointer_in_place_of_any_file_of_an_artifact_is_named(cpu_artifact, copy_of):
    artifact = copy_of(cpu_artifact)
    assert_each_pointer_is_named(artifact, lambda name: Artifact(artifact).file(name))


@pytest.mark.parametrize("kind", ["shards", "onnx"])
def test_a_pointer_in_place_of_any_file_of_a_model_is_named(llama, tmp_path, kind):
    if kind == "onnx":
        Decoder().save(tmp_path / "model.onnx", external="model.data")
    else:
        llama.save_pretrained(tmp_path, max_shard_size=llama.get_memory_footprint() // 2)
    support.save_tokenizer(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    for name in "chat_template.jinja", "additional_chat_templates/tool_use.jinja":
        (tmp_path / name).write_text("{{ messages }}")
    assert_each_pointer_is_named(tmp_path, lambda name: open_model(str(tmp_path), True, BuildCache()))


def test_a_pointer_in_place_of_any_file_of_an_adapter_is_named(checkpoint, tmp_path):
    write_adapter(tmp_path / "adapter")
    base = open_model(str(checkpoint("llama")), True, BuildCache())
    assert_each_pointer_is_named(
        tmp_path, lambda name: open_adapter("a", str(tmp_path / "adapter"), base, BuildCache())
    )


@pytest.mark.slow
def test_a_pointer_in_place_of_linked_weights_is_named(checkpoint, copy_of, tmp_path, monkeypatch):
    artifact = infc.compile(model := copy_of(checkpoint("llama")), "cpu", tmp_path / "out", weights="link")
    (model / "model.safetensors").write_text(POINTER)
    monkeypatch.setenv("INFC_CACHE", str(tmp_path / "empty"))
    with pytest.raises(InfcError, match=r"model\.safetensors is a Git LFS pointer"):
        infc.Engine(artifact, weights_from=[model])
