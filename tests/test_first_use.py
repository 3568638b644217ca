"""Limits and mistakes that a first use runs into."""

import json
import resource
import subprocess
import sys
import urllib.error
import urllib.request
from functools import partial
from pathlib import Path

import pytest

import infc
import support
from infc.artifact.reader import Artifact
from infc.weights.loader import load_weight


def test_weights_hold_one_descriptor_for_each_file_and_only_while_they_live(cpu_artifact):
    def descriptors():
        links = (path.resolve() for path in Path("/proc/self/fd").iterdir())
        return sum(link.is_relative_to(cpu_artifact) for link in links)

    artifact, before = Artifact(cpu_artifact), descriptors()
    stored = artifact.manifest.program.weights
    weights = [load_weight(artifact, name) for name in stored]
    assert descriptors() - before == len({each.file for each in stored.values()}) < len(weights)
    weights.clear()
    assert descriptors() == before


def test_an_archive_a_file_or_an_artifact_in_the_wrong_place_is_named(cpu_artifact, tmp_path):
    (archive := tmp_path / "model.infc.tar.gz").touch()
    (file := tmp_path / "model.gguf").touch()
    for command in "serve", "inspect":
        support.assert_refused(support.infc_command(command, archive), "is an archive", "tar -xf")
    support.assert_refused(support.infc_command("inspect", file), "it is a file")
    with pytest.raises(infc.InfcError, match="there is no such folder"):
        infc.compile(tmp_path / "absent.infc")
    support.assert_refused(support.infc_command("compile", cpu_artifact, "--kv", "fp8"), "is an artifact")


def test_a_server_raises_its_limit_of_open_files_and_mends_a_base_url(cpu_artifact):
    command = [sys.executable, "-m", "infc", "serve", cpu_artifact, "--port", "0"]
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 2048))
    options = {"cwd": support.ROOT, "stdout": subprocess.PIPE, "text": True, "preexec_fn": limit}
    with subprocess.Popen(command, **options) as server:
        try:
            url = server.stdout.readline().strip()
            assert resource.prlimit(server.pid, resource.RLIMIT_NOFILE) == (2048, 2048)
            for path, advice in (
                ("/chat/completions", "end the client's"),
                ("/v1/v1/messages", "leave that out"),
            ):
                with pytest.raises(urllib.error.HTTPError) as refused:
                    urllib.request.urlopen(url + path, b"{}", timeout=60)
                assert refused.value.code == 404 and advice in json.load(refused.value)["error"]["message"]
        finally:
            server.terminate()
