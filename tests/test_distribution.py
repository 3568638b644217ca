"""infc away from its development set-up: installed elsewhere, and as a bare checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import support

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree as a new repository, without what git ignores."""
    folder = tmp_path_factory.mktemp("checkout")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=support.ROOT, text=True).splitlines():
        if os.path.lexists(support.ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(support.ROOT / name, folder / name, follow_symlinks=False)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Test"],
    ):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def python(tmp_path, monkeypatch):
    """An interpreter that has infc's dependencies, but not infc."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    interpreter = tmp_path / "env/bin/python"
    assert subprocess.run([interpreter, "-c", "import infc"], cwd=tmp_path, capture_output=True).returncode
    return interpreter


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=480, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("source", "target"), [("wheel", "rtx4090"), ("git", "cpu")])
def test_an_installed_copy_compiles_and_runs(
    checkout, python, checkpoint, cpu_artifact, tmp_path, source, target
):
    package = f"git+file://{checkout}"
    if source == "wheel":
        run(
            sys.executable,
            "-m",
            "build",
            "--no-isolation",
            "--outdir",
            tmp_path,
            shutil.copytree(checkout, tmp_path / "copy", symlinks=True),
        )
        shutil.rmtree(tmp_path / "copy")
        [package] = tmp_path.glob("*.whl")
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        package,
        cwd=tmp_path,
    )
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    assert {path.name for path in packages.iterdir() if not path.suffix} == {"infc"}
    command = python.with_name("infc")
    run(command, "compile", checkpoint("llama"), "--target", target, "-o", "out", cwd=tmp_path)
    question = "-p", "hi", "-n", "8", "--json", "--device", "cpu"
    assert (
        run(command, "run", "out", *question, cwd=tmp_path)
        == support.infc_command("run", cpu_artifact, *question).stdout
    )


def test_selftest_rehearses_offline_from_a_bare_checkout(checkout, python):
    output = run(
        python,
        "-m",
        "infc",
        "selftest",
        "--device",
        "simulated",
        "--target",
        "rtx4090",
        "--quick",
        cwd=checkout,
    )
    for phrase in (
        "end to end on rtx4090:3GB,rtx4090:3GB",
        "rtx3090 kernels from PTX",
        "0 failed",
        "not on a GPU",
    ):
        assert phrase in output


def test_the_gpu_benchmark_rehearses_offline_from_a_bare_checkout(checkout, python, tmp_path):
    output = run(
        python,
        "benchmarks/gpu.py",
        "--simulated",
        "rtx3090",
        "--json",
        tmp_path / "figures.json",
        cwd=checkout,
    )
    assert output.startswith("SIMULATED")
    rows = {row["work"]: row for row in json.loads((tmp_path / "figures.json").read_text())["rows"]}
    for phrase in (
        "model, decode, 1 at once",
        "model, prefill",
        "linear 640 x 256, 20",
        "decode attention",
        "prefill attention",
    ):
        [row] = [row for work, row in rows.items() if phrase in work]
        assert row["seconds"] > 0 and row["pytorch_seconds"] > 0
