"""infc away from its development set-up: installed elsewhere, and as a bare checkout."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import huggingface_hub.constants
import pytest

import manual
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
    run(
        command,
        "compile",
        checkpoint("llama"),
        "--target",
        target,
        "--candidates=1",
        "-o",
        "out",
        cwd=tmp_path,
    )
    question = "-p", "hi", "-n", "8", "--json", "--device", "cpu"
    assert (
        run(command, "run", "out", *question, cwd=tmp_path)
        == support.infc_command("run", cpu_artifact, *question).stdout
    )


def follow(script, checkout, home):
    """Run a page's commands in a new clone and home folder, on a free port. pip finds the dependencies installed."""
    packages = Path(sysconfig.get_path("purelib", vars={"base": home / "infc-env"}))
    # Made after the dependencies were visible, it would get no pip, and the page would install with the developer's.
    run(sys.executable, "-m", "venv", home / "infc-env")
    assert (home / "infc-env/bin/pip").exists()
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = script.replace("8000", str(listener.getsockname()[1]))
    run("git", "clone", checkout, home / "infc")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "HOME": home,
        "HF_HOME": huggingface_hub.constants.HF_HOME,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    options = {"cwd": home / "infc", "env": environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        ["bash", "-exo", "pipefail", "-c", script], start_new_session=True, **options
    ) as shell:
        try:
            printed = shell.communicate(timeout=480)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, printed
    return printed


def test_the_commands_of_the_readme_work(checkout, tmp_path):
    """The server goes to the background, until its page has been fetched."""
    prelude = """
        python3 -m venv ~/infc-env; . ~/infc-env/bin/activate
        infc() {
            [ "$1" = serve ] || { command infc "$@"; return; }
            ~/infc-env/bin/infc "$@" --port 8000 > /dev/null &
            curl --retry 120 --retry-delay 1 --retry-connrefused --silent --fail http://localhost:8000
            kill $! && wait $!
        }
    """
    printed = follow(prelude + "".join(manual.code_blocks("README.md", "sh")), checkout, tmp_path)
    assert printed.count("is Paris") == 2 and "</html>" in printed and "sm_120" in printed


def test_the_rehearsal_of_the_tutorial_works(checkout, tmp_path):
    """Its step with an agent is in `test_real_agents.py`."""
    steps = [step for step in manual.code_blocks("docs/tutorial.md", "sh") if "claude " not in step]
    printed = follow("".join(steps), checkout, tmp_path)
    for phrase in (
        "is Paris",
        "is Rome",
        '"model":"office"',
        "route=/v1/chat/completions",
        "infc_output_tokens_total",
    ):
        assert phrase in printed.replace('": "', '":"')
    assert list((tmp_path / "office/kv-cache").glob("pages-v1/*"))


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
