"""Every file in `examples/`, run as a user would run it, on real weights from the hub."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tarfile
import urllib.request

import pytest
import yaml

import support

pytestmark = pytest.mark.slow
EXAMPLES = support.ROOT / "examples"
COMPILING = EXAMPLES / "compile_and_run.py"
"""It makes the artifact. Every other script takes that as its first argument."""
PRINTED = {
    "generate.py": {"Paris": 1, "The capital of ": 3},
    "many_users.py": {"(0 tokens were cached)": 1, "(48 tokens were cached)": 2},
    "replicas.py": {"calm": 1, "replica-": 2, "7 pages from the prefill worker": 1},
}


def run(*command, cwd, env=()):
    environment = os.environ | {"PYTHONPATH": str(support.ROOT)} | dict(env)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def compiled(once):
    def build(folder):
        folder.mkdir(exist_ok=True)
        (folder / "printed").write_text(run(sys.executable, COMPILING, cwd=folder).stdout)

    return once("examples", build)


@pytest.fixture
def artifact(compiled):
    return compiled / "SmolLM2-135M-Instruct.infc"


def test_a_model_is_compiled_from_python_and_answers(compiled):
    assert "Paris" in (compiled / "printed").read_text()


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py") if path != COMPILING))
def test_a_script_runs_on_an_artifact(artifact, tmp_path, name):
    printed = run(sys.executable, EXAMPLES / name, artifact, cwd=tmp_path).stdout
    assert printed.strip()
    for phrase, least in PRINTED.get(name, {}).items():
        assert printed.count(phrase) >= least, printed


def test_every_line_of_the_batch_is_answered(artifact):
    done = support.infc_command("run", artifact, "--batch", EXAMPLES / "requests.jsonl")
    answers = {answer["id"]: answer for answer in map(json.loads, done.stdout.splitlines())}
    assert list(answers) == ["chat", "sampled", "raw", "logprobs"], done.stderr
    assert all(answer.get("text") for answer in answers.values())
    assert len(answers["logprobs"]["logprobs"][0]["top_logprobs"]) == 3


def test_the_canaries_pass(artifact):
    done = support.infc_command("eval", artifact, "--canaries", EXAMPLES / "canaries.jsonl")
    assert done.returncode == 0 and "3 of 3 passed" in done.stdout, done.stdout + done.stderr


def test_the_settings_serve_once_their_keys_are_filled_in(artifact, tmp_path):
    flags = artifact, "--port", "0", "--disk-cache", tmp_path / "pages", "--config"
    support.assert_refused(support.infc_command("serve", *flags, EXAMPLES / "infc.toml"), "keys.chat")
    settings = (EXAMPLES / "infc.toml").read_text()
    while 'key = ""' in settings:
        settings = settings.replace('key = ""', f'key = "{(key := secrets.token_hex(24))}"', 1)
    (config := tmp_path / "infc.toml").write_text(settings)
    command = [sys.executable, "-m", "infc", "serve", *flags, config]
    with subprocess.Popen(command, cwd=support.ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            body = {"prompt": "1, 2, 3, 4, 5,", "stop": ",", "temperature": 0}
            url = server.stdout.readline().strip() + "/v1/completions"
            request = urllib.request.Request(url, json.dumps(body).encode(), {"x-api-key": key})
            with urllib.request.urlopen(request, timeout=60) as response:
                answer = json.load(response)
        finally:
            server.terminate()
    assert (answer["model"], answer["choices"][0]["text"], server.returncode) == ("office", " 6", 0)


def check_out(step, model, workspace):
    """As actions/checkout does with this step's inputs, from a repository that has the model's files in Git LFS."""
    shutil.copytree(model, (origin := workspace.with_name("origin")) / "toy")
    commands = f"""
        git lfs install; git init --quiet; git lfs track 'toy/*'; git add .
        git -c user.name=Test -c user.email=test@example.com commit --quiet --message Model
        GIT_LFS_SKIP_SMUDGE=1 git clone --quiet "file://$PWD" "$0"; cd "$0"
        {"git lfs pull" if step["with"].get("lfs") else ""}"""
    home = {"HOME": workspace.parent, "GIT_CONFIG_GLOBAL": workspace.with_name("gitconfig")}
    run("bash", "-ec", commands, workspace, cwd=origin, env=home)


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="It needs git-lfs.")
def test_the_workflow_packs_a_model_from_git_lfs_and_then_takes_it_from_its_cache(
    checkpoint, fresh_cache, tmp_path
):
    """Its own shell steps but the install, on a toy."""
    workflow = yaml.safe_load((EXAMPLES / "compile.yml").read_text())
    steps = {step["name"]: step["run"] for step in workflow["jobs"]["compile"]["steps"] if "run" in step}
    del steps["Install infc"]
    (program := tmp_path / "infc").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m infc "$@"\n')
    program.chmod(0o755)
    check_out(
        workflow["jobs"]["compile"]["steps"][0], checkpoint("llama"), workspace := tmp_path / "workspace"
    )

    def run_steps(runner, *names):
        runner.mkdir()
        own = {"MODEL": "toy", "TARGET": "cpu", "QUANT": "", "INFC_CACHE": fresh_cache}
        given = {"RUNNER_TEMP": runner, "GITHUB_OUTPUT": runner / "output"}
        env = workflow["env"] | own | given | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = [run("bash", "-eo", "pipefail", "-c", steps[name], cwd=workspace, env=env) for name in names]
        return (runner / "output").read_text(), "".join(each.stderr for each in done)

    key, log = run_steps(tmp_path / "first", *steps)
    assert key.startswith("key=") and "Compiled" in log and "files match" in log
    with tarfile.open(workspace / "model.infc.tar.gz") as packed:
        assert "model.infc/manifest.json" in packed.getnames()
    same_key, log = run_steps(tmp_path / "second", "Compute the build key", "Compile")
    assert same_key == key and "from the cache" in log


@pytest.mark.parametrize(("view_status", "verb"), [(0, "upload"), (1, "create")])
def test_the_workflow_gives_a_release_its_file_in_one_command(tmp_path, view_status, verb):
    """An immutable release takes no file after the command that made it."""
    workflow = yaml.safe_load((EXAMPLES / "compile.yml").read_text())
    stand_in = f'gh() {{ [ "$2" != view ] || return {view_status}; echo "$2 ${{*: -2}}"; }}\n'
    step = workflow["jobs"]["release"]["steps"][-1]["run"]
    done = run("bash", "-ec", stand_in + step, cwd=tmp_path, env=workflow["env"] | {"GITHUB_REF_NAME": "v1"})
    assert done.stdout == f"{verb} v1 model.infc.tar.gz\n"
