"""Files change under an engine. It gives the answers of the artifact that it opened, or an error that says why not."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext

import numpy as np
import openai
import pytest

import infc
import support
from fleet_support import wait_for_restart
from infc.artifact.reader import Artifact
from infc.errors import DamagedArtifact, DeviceError
from infc.evaluation.scoring import predictions
from infc.files import mappings, weight_files
from infc.runtime.devices.base import StoredWeight
from infc.runtime.devices.cuda.device import CudaDevice
from infc.runtime.executor.local import LocalStepHandle
from infc.simulator.driver import SimulatedDriver
from infc.weights.loader import load_weight, open_weight_file
from scripted import server_process
from support import alone, answers, wait_until

REQUESTS = [
    {"prompt": prompt.tolist(), "max_tokens": 20, "logprobs": True, "ignore_eos": True}
    for prompt in support.sequences(40, 70, 5)
]
LAYER = "weights/layer0.safetensors"


def copy_over(source, destination):
    subprocess.run(["cp", "-r", f"{source}/.", destination], check=True)


def write_in_place(path, data):
    """With no truncation, and with its size and modification time kept."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap(new, old):
    old.rename(aside := old.with_name("aside"))
    shutil.copytree(new, old)
    shutil.rmtree(aside)


@contextmanager
def around_step(monkeypatch, number, before, after=lambda: None):
    """`before` comes just before a step starts, and `after` once it has ended but has not been checked."""
    submit, count = LocalStepHandle.submit, iter(range(10**9))

    def interrupted(flight):
        if is_chosen := next(count) == number:
            before()
        submit(flight)
        if is_chosen:
            flight.ends[-1].synchronize()
            after()

    with monkeypatch.context() as patch:
        patch.setattr(LocalStepHandle, "submit", interrupted)
        yield
    assert next(count) > number


@pytest.fixture(scope="module")
def expected(cpu_artifact, merged_artifact):
    found = answers(alone(cpu_artifact, REQUESTS))
    assert found[0] != answers(alone(merged_artifact, REQUESTS[:1]))[0]
    return found


OVERWRITES = {
    "all": lambda a, b: copy_over(b, a),
    "weights": lambda a, b: copy_over(b / "weights", a / "weights"),
    "times kept": lambda a, b: write_in_place(a / LAYER, (b / LAYER).read_bytes()),
    "cut short": lambda a, b: [os.truncate(path, 0) for path in a.rglob("*.*")],
}


@pytest.mark.parametrize("how", OVERWRITES)
def test_a_copy_over_a_running_artifact_stops_it_and_leaves_no_mixed_page(
    cpu_artifact, merged_artifact, expected, copy_of, tmp_path, monkeypatch, how
):
    artifact, disk = copy_of(cpu_artifact), tmp_path / "pages"
    with infc.Engine(artifact, disk_cache=disk, threads=2) as engine:
        assert answers([engine.generate(**REQUESTS[0])]) == expected[:1]
        wait_until(lambda: len(list(disk.glob("*/" + "?" * 40))) == 3)
        with (
            around_step(monkeypatch, 0, lambda: OVERWRITES[how](artifact, merged_artifact)),
            pytest.raises(DeviceError, match=r"\.safetensors was overwritten"),
        ):
            engine.generate(**REQUESTS[1])
        assert "was overwritten" in str(engine.client.health().stopped)
    with infc.Engine(cpu_artifact, disk_cache=disk) as engine:
        completions = [engine.generate(**fields) for fields in REQUESTS]
    assert answers(completions) == expected
    assert [each.usage.cached_tokens for each in completions] == [32, 0, 0]


HARMLESS = {
    "touch": lambda a, b: [path.touch() for path in a.rglob("*")],
    "chmod": lambda a, b: [path.chmod(0o400) for path in a.rglob("*.*")],
    "backup": lambda a, b: shutil.copytree(a, a.with_name("backup"), copy_function=os.link),
    "rename": lambda a, b: swap(b, a),
    "compile": lambda a, b: infc.compile(b.with_name("merged-model"), "cpu", a),
    "same bytes": lambda a, b: copy_over(shutil.copytree(a, a.with_name("twin")), a),
    "all but weights": lambda a, b: [
        os.truncate(path, 0) for path in a.rglob("*.*") if "weights" not in path.parts
    ],
}


@pytest.mark.parametrize("how", HARMLESS)
def test_what_leaves_the_mapped_bytes_alone_changes_no_answer(
    cpu_artifact, merged_artifact, expected, copy_of, monkeypatch, how
):
    artifact = copy_of(cpu_artifact)
    with (
        infc.Engine(artifact) as engine,
        around_step(monkeypatch, 5, lambda: HARMLESS[how](artifact, merged_artifact)),
    ):
        assert answers(engine.generate_batch(REQUESTS)) == expected


@pytest.mark.parametrize("model", ["staged_artifact", "hybrid_artifact", "window_artifact"])
def test_a_step_that_read_other_bytes_is_computed_again_once_they_are_back(
    model, copy_of, monkeypatch, request
):
    artifact = copy_of(request.getfixturevalue(model))
    right, wanted = (artifact / LAYER).read_bytes(), answers(alone(artifact, REQUESTS))
    changes = (lambda data=data: write_in_place(artifact / LAYER, data) for data in (right[::-1], right))
    spoil, mend = changes
    with infc.Engine(artifact) as engine:
        for number in 0, 1, 9, 14:
            with around_step(monkeypatch, number, spoil, mend):
                requests = [fields | {"tenant": str(number)} for fields in REQUESTS]
                assert answers(engine.generate_batch(requests)) == wanted
        assert answers(engine.generate_batch(requests)) == wanted


def test_a_page_that_cannot_be_read_is_blamed_on_the_disk(cpu_artifact, copy_of, monkeypatch):
    """A failing disk raises the signal that a truncation does, and changes no file's status."""
    with infc.Engine(artifact := copy_of(cpu_artifact)) as engine:
        stamps = {file.descriptor: file._checked for file in engine.client.executor.watcher._files}
        monkeypatch.setattr(weight_files, "file_stamp", stamps.get)
        os.truncate(artifact / LAYER, 0)
        with pytest.raises(DeviceError, match=r"layer0\.safetensors could not be read"):
            engine.generate(**REQUESTS[0])


def test_an_evaluation_outlasts_a_touch(cpu_artifact, copy_of, monkeypatch):
    artifact, chunks = Artifact(copy_of(cpu_artifact)), np.array(support.sequences(40, 40))

    def logits():
        with predictions(artifact, chunks) as rows:
            return [row.tolist() for row in rows]

    wanted = logits()
    with around_step(monkeypatch, 3, artifact.path_of(LAYER).touch):
        assert logits() == wanted


def test_a_corpus_index_that_is_cut_short_costs_only_drafts(cpu_artifact, expected, shared, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("some text to draft from " * 400)
    infc.Engine(cpu_artifact, ngram_corpus=corpus).close()
    index, faults = max(shared.glob("cache/ngrams-v1/*"), key=os.path.getmtime), len(mappings.faulted_files)
    with infc.Engine(cpu_artifact, ngram_corpus=corpus, speculate="ngram") as engine:
        os.truncate(index, 0)
        assert answers(engine.generate_batch(REQUESTS)) == expected
    assert mappings.faulted_files[faults:] == [index]


def test_an_overwritten_draft_is_noticed_too(whole_artifact, copy_of):
    artifact = copy_of(whole_artifact)
    with infc.Engine(artifact, speculate="draft") as engine:
        os.truncate(artifact / "weights/draft/layer1.safetensors", 64)
        with pytest.raises(DeviceError, match=r"draft/layer1\.safetensors was overwritten"):
            engine.generate(**REQUESTS[0])


def test_files_of_a_network_file_system_are_copied_and_so_may_change(
    cpu_artifact, merged_artifact, expected, copy_of, monkeypatch
):
    monkeypatch.setattr(weight_files, "is_local", lambda descriptor: False)
    artifact = copy_of(cpu_artifact)
    with infc.Engine(artifact) as engine:
        copy_over(merged_artifact / "weights", artifact / "weights")
        assert answers(engine.generate_batch(REQUESTS)) == expected
    with pytest.raises(DamagedArtifact, match=r"the hash of .*layer0\.safetensors does not match"):
        infc.Engine(artifact)
    monkeypatch.setattr(weight_files, "usable_memory", lambda: 200_000)
    with pytest.raises(infc.InfcError, match=r"network file system.*Copy the artifact to a local disk"):
        infc.Engine(cpu_artifact)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("all", "was replaced after it was opened"),
        ("weights", "is damaged: the hash of"),
        ("cut short", "has 0"),
    ],
)
def test_a_copy_in_mid_load_fails_the_load(cpu_artifact, merged_artifact, copy_of, how, message):
    artifact, done = copy_of(cpu_artifact), []

    def progress(task, *counts):
        if task == "Loading weights" and not done:
            done.append(OVERWRITES[how](artifact, merged_artifact))

    with pytest.raises(DamagedArtifact, match=f"{message}|was overwritten"):
        infc.Engine(artifact, progress=progress)


def test_a_link_that_is_turned_in_mid_load_leaves_the_load_alone(
    cpu_artifact, merged_artifact, expected, tmp_path
):
    (current := tmp_path / "current").symlink_to(cpu_artifact)

    def progress(*report):
        current.unlink()
        current.symlink_to(merged_artifact)

    with infc.Engine(current, progress=progress) as engine:
        assert answers(engine.generate_batch(REQUESTS)) == expected


def break_replica(engine, index):
    engine.client.supervisors[index].connection.worker.core.executor.stages[0].device.fault = DeviceError(
        "broken"
    )


def test_a_replica_never_restarts_on_another_artifact_than_its_peers(
    cpu_artifact, merged_artifact, expected, copy_of
):
    artifact = copy_of(cpu_artifact)
    with infc.Engine(artifact, replicas=2, threads=2) as engine:
        swap(merged_artifact, artifact)
        for index in 0, 1:
            break_replica(engine, index)
            assert answers(engine.generate_batch(REQUESTS)) == expected
            wait_for_restart(engine, f"replica-{index + 1}")
        assert answers(engine.generate_batch(REQUESTS)) == expected


def test_replicas_whose_weights_are_overwritten_end_the_engine(cpu_artifact, merged_artifact, copy_of):
    artifact = copy_of(cpu_artifact)
    with infc.Engine(artifact, replicas=2, threads=2) as engine:
        copy_over(merged_artifact, artifact)
        with pytest.raises(DeviceError, match="was overwritten"):
            engine.generate(**REQUESTS[0])
        wait_until(lambda: engine.client.health().stopped)
        assert "was replaced after it was opened" in str(engine.client.health().stopped)


@pytest.mark.parametrize("mended", [True, False])
def test_a_card_never_keeps_what_it_read_of_a_file_in_mid_write(
    cards_artifact, cpu_artifact, copy_of, mended
):
    source, name = Artifact(copy_of(cpu_artifact)), "model.layers.0.input_layernorm.weight"
    right, wanted, reads = source.path_of(LAYER).read_bytes(), load_weight(source, name).copy(), []

    def read():
        reads.append(data := load_weight(source, name))
        if len(reads) == 1:
            write_in_place(source.path_of(LAYER), bytes(len(right)))
            data = data.copy()
            if mended:
                write_in_place(source.path_of(LAYER), right)
        return data

    weight = StoredWeight(LAYER, wanted.nbytes, read, lambda: open_weight_file(source, name, "model"))
    driver = SimulatedDriver.for_artifacts([cards := Artifact(cards_artifact)])
    refusal = nullcontext() if mended else pytest.raises(DamagedArtifact, match=r"hash of .* does not match")
    with closing(CudaDevice(driver, driver.cards()[0], cards, "rtx3090")) as card, refusal:
        with card.loading([weight], lambda size: None) as [address]:
            pass
        card.read(address, found := np.empty_like(wanted))
        card.synchronize()
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_server_under_load_answers_rightly_until_it_exits_2(
    cpu_artifact, merged_artifact, copy_of, replicas
):
    artifact, texts = copy_of(cpu_artifact), []
    [right] = alone(
        cpu_artifact, [{"prompt": "abc", "max_tokens": 100, "ignore_eos": True, "temperature": 0}]
    )

    def ask_until_refused():
        with pytest.raises(openai.APIError):
            for _ in range(10_000):
                asked = {
                    "prompt": "abc",
                    "max_tokens": 100,
                    "temperature": 0,
                    "extra_body": {"ignore_eos": True},
                }
                texts.append(client.completions.create(model="any", **asked).choices[0].text)

    with (
        server_process(artifact, "--replicas", replicas, "--threads", 2, stderr=subprocess.PIPE) as (
            process,
            client,
        ),
        ThreadPoolExecutor(3) as pool,
    ):
        asking = [pool.submit(ask_until_refused) for _ in range(3)]
        wait_until(lambda: texts)
        copy_over(merged_artifact, artifact)
        assert [each.result() for each in asking] and set(texts) == {right.text}
        assert process.wait(60) == 2
        assert "was overwritten" in (log := process.stderr.read()) and "Traceback" not in log


def test_a_bus_error_outside_infcs_mappings_still_ends_the_process(tmp_path):
    script = (
        "import mmap, sys; from pathlib import Path; from infc.files.mappings import MappedFile\n"
        "file = open(sys.argv[1], 'w+b'); file.truncate(8192)\n"
        "ours, other = MappedFile.of(file.fileno(), Path()), mmap.mmap(file.fileno(), 0); file.truncate(0)\n"
        "print(ours[5000], ours.has_faulted, flush=True); other[5000]"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "file"], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("0 True\n", -signal.SIGBUS)
