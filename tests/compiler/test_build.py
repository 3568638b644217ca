import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import infc
import support
from infc.artifact.reader import Artifact
from infc.files.folders import list_files
from infc.files.safetensors import write_tensors
from infc.ir.parser import parse_module
from infc.ir.verifier import verify
from infc.passes.pipeline import PASSES


def test_a_second_build_replaces_the_first_with_the_same_bytes_and_dumps_every_pass(
    checkpoint, cpu_artifact, copy_of, tmp_path
):
    artifact = copy_of(cpu_artifact)
    (artifact / "model.ir").write_text("stale")
    infc.compile(checkpoint("llama"), "cpu", artifact, dump=tmp_path / "dump")
    assert list_files(artifact) == list_files(cpu_artifact)
    dumps = sorted((tmp_path / "dump").glob("*.ir"))
    assert [path.stem[3:] for path in dumps] == [
        "trace",
        *(transform.__name__ for transform in PASSES["generate"]),
    ]
    for path in dumps:
        verify(parse_module(path.read_text()))
    source = (tmp_path / "dump/kernels/cpu/kernels.c").read_text()
    assert all(name in source for name in Artifact(artifact).manifest.cpu.kernels)
    assert "model.layers" not in source


@pytest.mark.slow
def test_an_interrupted_compile_leaves_the_old_artifact_whole(
    checkpoint, cpu_artifact, copy_of, tmp_path_factory, monkeypatch
):
    # With cached kernels the build could end before the signal.
    monkeypatch.setenv("INFC_CACHE", str(tmp_path_factory.mktemp("cache")))
    artifact = copy_of(cpu_artifact)
    command = [
        sys.executable,
        "-m",
        "infc",
        "compile",
        checkpoint("gpt2"),
        "--target",
        "rtx4090",
        "-o",
        artifact,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=support.ROOT) as process:
        assert any("Compiling GPU kernels" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert list_files(artifact) == list_files(cpu_artifact)
    assert list(artifact.parent.iterdir()) == [artifact]


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_a_folder_that_is_not_an_artifact_is_never_replaced(checkpoint, tmp_path, name):
    (tmp_path / name).write_text('{"files": ["manifest.json"]}')
    for output in tmp_path, tmp_path / name:
        with pytest.raises(infc.InfcError, match="is not an artifact, so it will not be replaced"):
            infc.compile(checkpoint("llama"), "cpu", output)
    assert (tmp_path / name).read_text() == '{"files": ["manifest.json"]}'


def test_the_current_folder_is_not_replaced_under_the_shell(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(infc.InfcError, match="cannot be the current one"):
        infc.compile(checkpoint("llama"), "cpu", ".")


def test_a_users_file_inside_an_artifact_is_not_lost(checkpoint, cpu_artifact, copy_of):
    artifact = copy_of(cpu_artifact)
    (artifact / "notes.txt").touch()
    with pytest.raises(infc.InfcError, match=r"notes\.txt, which is not part of the artifact"):
        infc.compile(checkpoint("llama"), "cpu", artifact)


def write_deep_model(folder, layers):
    """Each layer has 22 MB of weights."""
    width, wide = 1024, 2304
    shapes = {"model.embed_tokens.weight": (256, width), "model.norm.weight": (width,)}
    for layer in range(layers):
        parts = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
        parts |= {
            "mlp.gate_proj": (wide, width),
            "mlp.up_proj": (wide, width),
            "mlp.down_proj": (width, wide),
        }
        parts |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
    folder.mkdir()
    noise = np.random.default_rng(0).normal(0, 0.02, 100_003).astype(np.float16)
    header = {name: ("F16", shape) for name, shape in shapes.items()}
    write_tensors(
        folder / "model.safetensors", header, (np.resize(noise, shape) for shape in shapes.values())
    )
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": wide,
        "num_hidden_layers": layers,
    }
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 256, "tie_word_embeddings": True}))
    return folder


@pytest.mark.slow
@pytest.mark.exhaustive
def test_peak_memory_does_not_grow_with_the_number_of_layers(tmp_path):
    script = (
        "import sys, infc; infc.compile(sys.argv[1], 'cpu', sys.argv[2], quant='q8_0')\n"
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    peaks = [
        int(
            subprocess.check_output(
                [
                    sys.executable,
                    "-c",
                    script,
                    write_deep_model(tmp_path / str(layers), layers),
                    tmp_path / "out",
                ]
            )
        )
        for layers in (4, 40)
    ]
    # The 36 extra layers are 800 MB in the checkpoint, and 430 MB packed.
    assert peaks[1] - peaks[0] < 50 * 1024, peaks
