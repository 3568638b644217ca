"""On a real Ray cluster of local nodes. `make test-cluster` gives them the network namespace that they need."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
import psutil
import pytest

import infc
import local_cluster
import support
from fleet_support import INTERRUPTED, LONG, streams_through, wait_for_restart, workers
from infc.artifact.reader import Artifact
from infc.artifact.schema.program import argument_names
from infc.errors import DeviceError, InfcError
from infc.runtime.requests.outputs import Completion
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import cards
from support import MIXED, alone, answers, kv_memory, sequences, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.confined]


@pytest.fixture(scope="module")
def hidden(tmp_path_factory):
    """A folder that only the first node sees."""
    return tmp_path_factory.mktemp("hidden")


@pytest.fixture(scope="module")
def cluster(hidden):
    with local_cluster.LocalCluster() as nodes:
        nodes.add("first", environment={"TEST_CARD": "rtx5090"})
        nodes.add("second", hidden=hidden, environment={"TEST_CARD": "rtx3090"})
        yield nodes


def on(cluster, artifact, **options):
    return infc.Engine(artifact, cluster=cluster.address, **options)


def processes(engine, name):
    return [psutil.Process(number) for _, number in workers(engine)[name].processes]


def name_on(engine, machine):
    return next(name for name, worker in workers(engine).items() if worker.processes[0][0] == machine)


def sent_files(cluster, name):
    return {path: path.stat() for path in cluster.cache(name).glob("builds-v1/weights/*/files/file")}


def test_two_stages_give_the_tokens_of_one_process_and_each_gets_only_its_layers(
    cluster, hidden, staged_artifact, tmp_path
):
    artifact, expected = (
        shutil.copytree(staged_artifact, hidden / "staged"),
        answers(alone(staged_artifact, MIXED)),
    )
    tight = {
        "kv_memory": kv_memory(artifact, 12, ("model", "draft")),
        "ram_cache": "1MB",
        "disk_cache": tmp_path,
    }
    with on(cluster, artifact, speculate="draft", **tight) as engine:
        for _ in range(2):
            assert answers(engine.generate_batch(MIXED)) == expected
        counts, started = engine.statistics(), processes(engine, "replica-1")
    assert [stage.device.split(" on ")[1] for stage in counts.stages] == ["first", "second"]
    assert min(counts.pages_restored, counts.accepted_tokens, counts.most_steps_in_flight - 1) > 0
    assert not psutil.wait_procs(started, timeout=10)[1] or all(each.status() == "zombie" for each in started)

    program, sent = Artifact(artifact).manifest.program, sent_files(cluster, "second")
    contents = {path.read_bytes() for path in sent}
    files = {
        name: (artifact / weight.file).read_bytes() in contents for name, weight in program.weights.items()
    }
    own = argument_names(program.stage_blocks(*program.stages[1].layers), "weight")
    assert files == {name: name in own for name in files}
    assert not sent_files(cluster, "first")

    with on(cluster, artifact, **tight) as engine:
        assert answers(engine.generate_batch(MIXED)) == expected
        assert engine.statistics().pages_read_from_disk > 0
    assert {path: each.st_ino for path, each in sent_files(cluster, "second").items()} == {
        path: each.st_ino for path, each in sent.items()
    }


@pytest.mark.parametrize("model", ["hybrid_artifact", "window_artifact"])
def test_states_and_windows_cross_machines_in_stages_and_from_a_prefill_worker(cluster, model, request):
    artifact = request.getfixturevalue(model)
    with on(cluster, artifact, prefill=artifact, prefill_from=64) as engine:
        assert answers(engine.generate_batch(MIXED + LONG)) == answers(alone(artifact, MIXED + LONG))
        assert engine.statistics().page_hits["prefill"] >= 24


def test_a_sent_file_that_is_damaged_is_sent_again_unless_the_artifact_has_been_replaced(
    cluster, hidden, staged_artifact
):
    artifact, expected = (
        shutil.copytree(staged_artifact, hidden / "live"),
        answers(alone(staged_artifact, MIXED)),
    )
    layer = artifact / "weights/layer2.safetensors"

    def damage_the_copy():
        [sent] = (path for path in sent_files(cluster, "second") if path.read_bytes() == right)
        os.truncate(sent, 0)
        with pytest.raises(DeviceError, match="was overwritten"):
            engine.generate(**MIXED[0])

    right = layer.read_bytes()
    with on(cluster, artifact) as engine:
        for paths in artifact.glob("weights/*"), sent_files(cluster, "second"):
            for path in paths:
                path.touch()
            assert answers(engine.generate_batch(MIXED)) == expected
        assert workers(engine)["replica-1"].restarts == 0

        damage_the_copy()
        wait_for_restart(engine, "replica-1")
        assert answers(engine.generate_batch(MIXED)) == expected

        layer.write_bytes(right[::-1])
        damage_the_copy()
        wait_until(lambda: engine.client.health().stopped)
        assert "layer2.safetensors is damaged, or was replaced while it was served" in str(
            engine.client.health().stopped
        )


def test_two_replicas_give_the_tokens_of_one_process_and_survive_a_kill(cluster, whole_artifact):
    with on(cluster, whole_artifact, replicas=2, speculate="off") as engine:
        assert {worker.processes[0][0] for worker in workers(engine).values()} == {"first", "second"}
        assert answers(engine.generate_batch(MIXED)) == answers(alone(whole_artifact, MIXED))
        assert all(worker.statistics.answered_tokens for worker in workers(engine).values())

        requests = [fields | {"max_tokens": 900} for fields in INTERRUPTED]
        streams = streams_through(engine, requests, processes(engine, "replica-2")[0].kill, after=1)
        assert answers(Completion.fold(None, each) for each in streams) == answers(
            alone(whole_artifact, requests)
        )
        assert workers(engine)["replica-2"].resumed > 0
        wait_for_restart(engine, "replica-2")


def test_split_prefill_gives_the_tokens_of_one_process_and_survives_a_kill(cluster, whole_artifact):
    with on(cluster, whole_artifact, prefill=whole_artifact, prefill_from=64) as engine:
        assert name_on(engine, "second") == "prefill-1"
        assert answers(engine.generate_batch(LONG)) == answers(alone(whole_artifact, LONG))
        assert engine.statistics().page_hits["prefill"] == 24

        [reader], fields = processes(engine, "prefill-1"), LONG[0] | {"prompt": sequences(1, 500)[1].tolist()}
        reader.suspend()
        streams = streams_through(engine, [LONG[2]], lambda: None)
        job, deltas = support.submit(engine, fields, streamed=False)
        engine.generate(**LONG[2])
        reader.kill()
        wait_until(lambda: deltas and not job.num_unfinished)
        completions = [Completion.fold(None, each) for each in (*streams, deltas)]
        assert answers(completions) == answers(alone(whole_artifact, [LONG[2], fields]))
        wait_for_restart(engine, "prefill-1")


@contextmanager
def served(*arguments):
    command = [sys.executable, "-m", "infc", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=support.ROOT) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0


def get(url):
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]["message"]


def test_the_server_fails_clearly_without_its_only_stage_and_then_recovers(cluster, staged_artifact):
    fields = {"model": "any", "prompt": [1, 2, 3], "max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    with served(staged_artifact, "--cluster", cluster.address, "--speculate", "off") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        [stage] = (each for each in cluster.processes("second") if "StageActor" in " ".join(each.cmdline()))
        next(stream := client.completions.create(**fields, stream=True))
        stage.kill()
        began = time.monotonic()
        with pytest.raises(openai.APIError, match=r"replica-1 has stopped.*Stage 2 on second has ended"):
            list(stream)
        assert time.monotonic() - began < 10
        assert get(f"{url}/health")[0] == 503
        wait_until(lambda: get(f"{url}/health")[0] == 200)
        assert client.completions.create(**fields | {"max_tokens": 5}).usage.completion_tokens == 5
        metrics = get(f"{url}/metrics")[1]
        assert 'infc_worker_restarts_total{worker="replica-1"} 1.0' in metrics
        assert 'stage="replica-1/1"' in metrics


def test_a_server_that_is_paused_for_longer_than_a_silence_keeps_its_workers(cluster, staged_artifact):
    fields = {"model": "any", "prompt": [1, 2, 3], "max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    with served(staged_artifact, "--cluster", cluster.address, "--speculate", "off") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        [server] = (each for each in psutil.Process().children() if "serve" in each.cmdline())
        next(stream := client.completions.create(**fields, stream=True))
        server.suspend()
        time.sleep(12)
        server.resume()
        assert len(list(stream)) == 999
        assert 'infc_worker_restarts_total{worker="replica-1"} 0.0' in get(f"{url}/metrics")[1]


def test_a_machine_that_goes_silent_fails_its_requests_within_ten_seconds(cluster, staged_artifact):
    with on(cluster, staged_artifact, speculate="off") as engine:
        next(stream := engine.stream([1], max_tokens=1000, ignore_eos=True))
        frozen, began = cluster.processes("second"), time.monotonic()
        try:
            for process in frozen:
                process.suspend()
            with pytest.raises(DeviceError, match="Stage 2 on second does not answer"):
                list(stream)
            assert time.monotonic() - began < 10
        finally:
            for process in frozen:
                process.resume()


def test_each_stage_finds_the_machine_with_its_card(cluster, cards_artifact):
    def driver(artifacts):
        return SimulatedDriver([simulated_card(cards()[os.environ["TEST_CARD"]])], artifacts)

    fields = {"prompt": [1, 2, 3], "max_tokens": 2, "logprobs": True}
    with on(cluster, cards_artifact, driver=driver, kv_memory="1MB", ram_cache=0) as engine:
        found, stages = engine.generate(**fields), engine.statistics().stages
    assert ["3090" in stages[0].device, *(stage.device.split(" on ")[1] for stage in stages)] == [
        True,
        "second",
        "first",
    ]
    local = SimulatedDriver.for_artifacts
    assert answers([found]) == answers(
        alone(cards_artifact, [fields], driver=local, kv_memory="1MB", ram_cache=0)
    )


def test_mistakes_are_named(cluster, hidden, whole_artifact, cards_artifact):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        address = f"127.0.0.1:{closed.getsockname()[1]}"
    with pytest.raises(InfcError, match="No cluster answers at"):
        infc.Engine(whole_artifact, cluster=address)
    with pytest.raises(DeviceError, match=r"needs a card for each of rtx3090.*free cards are: none"):
        on(cluster, cards_artifact)
    damaged = shutil.copytree(whole_artifact, hidden / "damaged")
    for path in damaged.rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(InfcError, match=rf"{damaged}.*safetensors is damaged.*hash does not match"):
        on(cluster, damaged)


def test_an_actor_that_ray_ends_for_memory_is_reported_as_that(cluster):
    """The third node counts its memory as full from the start, so nothing has to fill it."""
    import ray

    from infc.runtime.cluster.actors import ActorRef, MonitoredActor, on_machine

    cluster.add("third", environment={"RAY_memory_usage_threshold": "0.0001"})
    try:
        with ray.init(cluster.address, log_to_driver=False):
            [node] = (each["NodeID"] for each in ray.nodes() if each["NodeName"] == "third")
            host = (
                ray.remote(concurrency_groups={"side": 1})(MonitoredActor)
                .options(**on_machine(node))
                .remote()
            )
            with pytest.raises(DeviceError, match=r"The engine on third was ended by Ray, because .* memory"):
                wait_until(lambda: not ActorRef(host, "The engine", "third").call("heartbeat"))
    finally:
        cluster.kill("third")


def test_a_replica_whose_machine_dies_starts_on_another(cluster, whole_artifact):
    """It comes last, since it takes a node away."""
    with on(cluster, whole_artifact, replicas=2, speculate="off") as engine:
        name, requests = name_on(engine, "second"), [fields | {"max_tokens": 900} for fields in INTERRUPTED]
        victims = cluster.processes("second")
        streams = streams_through(engine, requests, lambda: [each.kill() for each in victims[::-1]], after=1)
        assert answers(Completion.fold(None, each) for each in streams) == answers(
            alone(whole_artifact, requests)
        )
        assert workers(engine)[name].resumed > 0
        wait_for_restart(engine, name)
        assert workers(engine)[name].processes[0][0] == "first"
