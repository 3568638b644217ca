"""Reloads that come early, and pauses of the whole process."""

import configparser
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import openai
import pytest

import raw_http
import support
from infc.runtime import timeouts

# The process tells itself to reload at an exact moment of its start.
RELOADING = """
import os, pathlib, runpy, signal, sys
module, keys = sys.argv.pop(1), pathlib.Path(sys.argv[-3])
def reload(event, arguments):
    if event == "import" and arguments[0] == module or event == "open" and str(arguments[0]).endswith(module):
        if keys.read_text() == "old":
            keys.write_text("new")
            os.kill(os.getpid(), signal.SIGHUP)
sys.addaudithook(reload)
runpy.run_module("infc", run_name="__main__")
"""
# So that a pause falls within a step, which then still has work to do.
SLOW_STEPS = """
import time, infc.cli, infc.runtime.core.model_runner as module
wait = module.ModelRunner.wait
module.ModelRunner.wait = lambda *arguments: [time.sleep(0.02) for _ in range(10)] and wait(*arguments)
infc.cli.main()
"""


@contextmanager
def started(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=support.ROOT, **options) as process:
        try:
            url = process.stdout.readline().strip()
            assert url
            yield process, url
        finally:
            process.kill()


@contextmanager
def notifications(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0", 1))
        manager.settimeout(120)
        yield manager


@pytest.mark.parametrize("moment", [pytest.param("click", marks=pytest.mark.slow), "tokenizer.json"])
def test_a_key_is_replaced_during_the_imports_or_while_the_model_loads(chat_artifact, tmp_path, moment):
    (keys := tmp_path / "keys").write_text("old")
    address = f"@infc-test-{os.getpid()}" if moment == "click" else str(tmp_path / "notify")
    arguments = moment, "serve", chat_artifact(), "--api-key-file", keys
    with (
        notifications(address) as manager,
        started(RELOADING, *arguments, env=os.environ | {"NOTIFY_SOCKET": address}) as (_, url),
        openai.DefaultHttpxClient(base_url=url, trust_env=False) as http,
    ):
        found = [http.get("/v1/models", headers={"x-api-key": key}).status_code for key in ("old", "new")]
        assert found == [401, 200] and manager.recv(100) == b"READY=1"


def test_systemd_reloads_only_a_ready_server_and_fails_on_a_bad_file(tmp_path):
    from click.testing import CliRunner

    from infc.cli import infc

    text = (support.ROOT / "deploy/infc.service").read_text()
    (unit := configparser.ConfigParser(strict=False, interpolation=None)).read_string(text)
    assert (unit["Service"]["Type"], unit["Service"]["NotifyAccess"]) == ("notify", "all")
    check = next(line for line in text.splitlines() if line.startswith("ExecReload="))
    arguments, before = check.replace("/etc/infc", str(tmp_path)).split()[1:], signal.getsignal(signal.SIGHUP)
    for keys, status in ('[keys.a]\nkey = "a"', 0), ("[keys]", 0), ("[keys.a]\nkey = a", 2):
        (tmp_path / "infc.toml").write_text(f'artifact = "nowhere"\n{keys}')
        assert CliRunner().invoke(infc, arguments).exit_code == status
    signal.signal(signal.SIGHUP, before)


def test_a_timeout_counts_a_pause_as_a_tenth_of_its_limit(monkeypatch):
    now = 0
    monkeypatch.setattr(timeouts, "time", type("Clock", (), {"monotonic": lambda: now}))
    watchdog, seen = timeouts.StepWatchdog(120), []
    for now, step in (1, 1), (6, 1), (9000, 1), (9001, 1), (9002, 9002), (9003, None):  # noqa: B007
        seen.append(watchdog.stalled_seconds(step))
    assert seen == [0, 5, 17, 18, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_open_streams_finish_after_a_pause_that_outlasts_the_step_timeout(chat_artifact, replicas):
    options = "--step-timeout", 3, "--replicas", replicas, "--speculate", "off"
    body = {"prompt": [7], "max_tokens": 10, "temperature": 0, "ignore_eos": True, "stream": True}
    with (
        started(SLOW_STEPS, "serve", chat_artifact(), *options, stderr=subprocess.PIPE) as (process, url),
        raw_http.connect(url) as connection,
    ):
        stream = raw_http.response(raw_http.post(connection, "/v1/completions", body))
        first = stream.readline()
        process.send_signal(signal.SIGSTOP)
        time.sleep(3.5)
        process.send_signal(signal.SIGCONT)
        assert sum(line.startswith(b'data: {"id"') for line in [first, *stream]) == 10
        process.terminate()
        assert process.wait(60) == 0 and "has stopped" not in process.stderr.read()
