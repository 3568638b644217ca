"""The executable of `make binary`, run with no Python on its path and next to nothing in its environment."""

import base64
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

import raw_http
import support

pytestmark = pytest.mark.slow

LIBCUDA = r"""
#include <stdlib.h>
#include <string.h>

static int init(unsigned flags) { return atoi(getenv("INIT_STATUS")); }
static int version(int *out) { *out = 13000; return 0; }
static int count(int *out) { *out = 1; return 0; }
static int device(int *out, int ordinal) { *out = ordinal; return 0; }
static int name(char *out, int size, int device) { strncpy(out, "Stand-in Card", size); return 0; }
static int memory(size_t *out, int device) { *out = 8ul << 30; return 0; }
// 75 is the major compute capability.
static int attribute(int *out, int which, int device) { *out = which == 75 ? 6 : 1; return 0; }

int cuEventElapsedTime(void) { abort(); }

int cuGetProcAddress_v2(const char *wanted, void **function, int release, unsigned long long flags, int *status) {
  struct { const char *name; void *function; } known[] = {
    {"cuInit", init}, {"cuDriverGetVersion", version}, {"cuDeviceGetCount", count}, {"cuDeviceGet", device},
    {"cuDeviceGetName", name}, {"cuDeviceTotalMem", memory}, {"cuDeviceGetAttribute", attribute}, {0, 0},
  }, *each = known;
  while (each->name && strcmp(each->name, wanted)) each++;
  *function = each->function;
  if (status) *status = !*function;
  return 0;
}
"""


@pytest.fixture(scope="module")
def binary(once):
    def build(folder):
        command = [sys.executable, "-m", "PyInstaller", "--distpath", folder, "--workpath", folder / "work"]
        # The quickest compression, which only makes the file larger.
        environment = os.environ | {"PYINSTALLER_ZLIB_COMPRESSION_LEVEL": "1"}
        subprocess.run([*command, support.ROOT / "deploy/infc.spec"], env=environment, check=True)

    return once("binary", build) / "infc"


@pytest.fixture
def start(binary, tmp_path):
    """Starts the executable in a process group of its own. It unpacks itself in `tmp_path / "unpacked"`."""
    (tmp_path / "unpacked").mkdir()
    bare = {"PATH": tmp_path, "TMPDIR": tmp_path / "unpacked", "INFC_CACHE": tmp_path / "cache"}

    @contextmanager
    def started(*arguments, env=(), **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} | streams
        with subprocess.Popen(
            [binary, *map(str, arguments)],
            env=bare | dict(env),
            cwd=tmp_path,
            text=True,
            start_new_session=True,
            # A job in the background inherits an ignored SIGINT.
            preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
            **streams,
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    return started


@pytest.fixture
def run(start):
    def finished(*arguments, **options):
        with start(*arguments, stderr=subprocess.PIPE, **options) as process:
            output = process.communicate(timeout=120)
            return subprocess.CompletedProcess(arguments, process.returncode, *output)

    return finished


def test_it_is_small_and_holds_the_runtime_alone(binary):
    from PyInstaller.archive.readers import CArchiveReader

    assert binary.stat().st_size < 100e6
    archive = CArchiveReader(str(binary))
    modules = set(archive.open_embedded_archive("PYZ.pyz").toc)
    assert {"huggingface_hub.file_download", "hf_xet", "ml_dtypes"} <= modules
    assert any(name.startswith("hf_xet-") and name.endswith("/METADATA") for name in archive.toc)
    assert not modules & {"torch", "triton", "transformers", "matplotlib", "pytest"}
    assert not modules & {"infc.compiler", "infc.passes", "infc.templates", "infc.simulator"}
    records = [path for kind in ("*.toml", "*.jsonl") for path in (support.ROOT / "targets").rglob(kind)]
    assert records and all(f"infc/{path.relative_to(support.ROOT)}" in archive.toc for path in records)


def test_it_answers_as_infc_does_with_an_empty_environment(binary, cpu_artifact, tmp_path):
    question = "run", cpu_artifact, "-p", "hi", "-n", "8", "--json"
    done = subprocess.run([binary, *question], env={}, cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads(support.infc_command(*question).stdout)


def test_it_lists_targets_and_refuses_to_compile(run, checkpoint):
    assert "sm_89" in run("targets").stdout
    for command in ["compile", checkpoint("llama")], ["run", checkpoint("llama"), "-p", "a"], ["selftest"]:
        support.assert_refused(run(*command), "only runs artifacts")


def test_it_calls_the_driver_through_the_bindings(run, cards_artifact, tmp_path):
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", "libcuda.so.1"]
    subprocess.run(command, input=LIBCUDA, text=True, cwd=tmp_path, check=True)
    for status, phrase in ("803", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"), ("0", "Stand-in Card (sm_61"):
        environment = {"LD_LIBRARY_PATH": tmp_path, "INIT_STATUS": status}
        support.assert_refused(run("serve", cards_artifact, "--port", 0, env=environment), phrase)


def test_it_serves_measures_and_cleans_up(start, run, cpu_artifact, tmp_path):
    options = "--port", 0, "--disk-cache", tmp_path / "disk"
    with start("serve", cpu_artifact, *options, env={"INFC_DISK_CACHE_KEY": "a passphrase"}) as server:
        url = server.stdout.readline().strip()
        body = json.dumps({"model": "any", "prompt": "hi" * 20, "regex": "[xy]{8}"}).encode()
        request = urllib.request.Request(url + "/v1/completions", body, {"Content-Type": "application/json"})
        fetch = partial(urllib.request.build_opener(urllib.request.ProxyHandler({})).open, timeout=60)
        server.send_signal(signal.SIGHUP)
        with fetch(request) as reply, fetch(url) as page, fetch(url + "/metrics") as metrics:
            assert re.fullmatch("[xy]{8}", json.load(reply)["choices"][0]["text"])
            assert b"<title>infc" in page.read() and b"infc_output_tokens_total 8.0" in metrics.read()
        load = "-c", 1, "--requests", 40, "--prompt-tokens", 8
        done = run("bench", url, *load, "--json", env={"LD_LIBRARY_PATH": support.nvml_stand_in(tmp_path)})
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["output_tokens_per_joule"] > 0
        server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 0
    assert not any((tmp_path / "unpacked").iterdir())


def test_it_reads_a_pdf_in_a_copy_of_itself(run, cpu_artifact, tmp_path):
    file = {"file_data": base64.b64encode(b"%PDF-1.4 and no more").decode()}
    request = {"messages": [{"role": "user", "content": [{"type": "file", "file": file}]}]}
    (tmp_path / "batch.jsonl").write_text(json.dumps(request))
    assert "it is damaged" in run("run", cpu_artifact, "--batch", "batch.jsonl").stdout


def test_it_survives_a_reload_during_its_imports_and_logs_why_a_request_failed(start, cpu_artifact):
    with start("serve", cpu_artifact, "--port", 0, stderr=subprocess.PIPE) as server:
        children = Path(f"/proc/{server.pid}/task/{server.pid}/children")
        support.wait_until(children.read_text)
        # The entry point loads it after it has seen to SIGHUP, and before it imports the command line.
        support.wait_until(lambda: "/_ssl." in Path(f"/proc/{int(children.read_text())}/maps").read_text())
        server.send_signal(signal.SIGHUP)
        with raw_http.connect(server.stdout.readline().strip()) as connection:
            assert raw_http.response(raw_http.post(connection, "/v1/completions", b"[]")).status == 400
        server.send_signal(signal.SIGTERM)
        assert 'cause="The body must be a JSON object."' in server.communicate(timeout=60)[1]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_the_server_ends_with_its_launcher(start, cpu_artifact, number, status):
    with start("serve", cpu_artifact, "--port", 0) as server:
        assert server.stdout.readline().startswith("http://127.0.0.1:")
        server.send_signal(number)
        # The pipe closes only once both processes have ended.
        server.communicate(timeout=30)
        assert server.returncode == status


def test_ctrl_c_stops_an_answer_and_not_the_chat(start, cpu_artifact):
    (keyboard, terminal), (screen, output) = pty.openpty(), os.pipe()
    with start("run", cpu_artifact, "-n", 4, stdin=terminal, stdout=output) as chat:
        assert select.select([screen], [], [], 60)[0] and os.read(screen, 100) == b"> "
        # A full pipe holds the answer up.
        filler = os.open(f"/proc/self/fd/{output}", os.O_WRONLY | os.O_NONBLOCK)
        os.write(filler, bytes(1 << 20))
        os.write(keyboard, b"hi\n")
        time.sleep(1)
        # As a terminal does, but apart, so that the two signals cannot merge.
        [child] = Path(f"/proc/{chat.pid}/task/{chat.pid}/children").read_text().split()
        os.kill(int(child), signal.SIGINT)
        time.sleep(0.02)
        chat.send_signal(signal.SIGINT)
        time.sleep(0.3)
        os.write(keyboard, b"\x04")
        for descriptor in filler, output:
            os.close(descriptor)
        with os.fdopen(screen, "rb") as shown:
            assert shown.read().endswith(b"\n> \n")
        assert chat.wait(30) == 0
    for descriptor in keyboard, terminal:
        os.close(descriptor)
