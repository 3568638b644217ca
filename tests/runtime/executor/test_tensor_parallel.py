"""Stages whose devices share every layer."""

import logging
from contextlib import closing

import pytest

import infc
import support
from infc.artifact.reader import Artifact
from infc.errors import StuckError
from infc.formats.weights import ROW_MULTIPLE
from infc.runtime.executor import mailboxes
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver

# Three KV heads, five blocks of columns and five experts: nothing divides evenly.
UNEVEN = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 32,
    "intermediate_size": 320,
    "initializer_range": 0.1,
}
DELTA = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
MODELS = {
    "dense": ("qwen3", UNEVEN | {"tie_word_embeddings": True}),
    "mixture": ("qwen3_moe", UNEVEN | support.EXPERTS | {"num_experts": 5}),
    "hybrid": ("qwen3_5_text", support.HYBRID | support.MROPE | UNEVEN | DELTA),
}
TARGETS = "rtx3090+rtx3090", "rtx4090+rtx5090", "rtx3090+rtx3090,rtx5090"


@pytest.fixture(scope="session")
def joined(once, shared):
    def artifact(kind, target, **options):
        def save(folder):
            support.random_model(*MODELS[kind]).save_pretrained(folder)
            support.save_tokenizer(folder)

        model, name = once(f"uneven-{kind}", save), f"joined-{kind}-{target}-{'-'.join(options)}"
        return once(name, lambda out: support.compile_for_here(model, target, out, candidates=1, **options))

    return artifact


def simulated(path, peer_memory="absent", runs_first=None):
    driver = SimulatedDriver.for_artifact(Artifact(path))
    driver.peer_memory, driver.runs_first = peer_memory, runs_first
    return driver


@pytest.mark.parametrize("kind", ["hybrid", support.exhaustive("dense"), support.exhaustive("mixture")])
def test_two_cpus_match_transformers(joined, kind):
    support.assert_matches(joined(kind, "cpu+cpu"), support.random_model(*MODELS[kind]), threads=2)


@pytest.mark.slow
def test_three_cpus_before_a_second_stage_match_transformers(joined):
    support.assert_matches(joined("mixture", "cpu+cpu+cpu,cpu"), support.random_model(*MODELS["mixture"]))


def test_batches_caches_on_disk_and_drafts_change_no_token(joined, tmp_path):
    path = joined("hybrid", "cpu+cpu")
    expected = support.answers(support.alone(path, support.MIXED, threads=2))
    for is_warm in False, True:
        with infc.Engine(path, threads=4, speculate="ngram", disk_cache=tmp_path) as engine:
            assert support.answers(support.together(engine, support.MIXED)) == expected
            assert bool(engine.statistics().pages_read_from_disk) == is_warm


@pytest.mark.slow
def test_a_prefill_worker_and_a_replica_may_share_heads_out_in_different_ways(joined):
    whole, halves = joined("hybrid", "cpu"), joined("hybrid", "cpu+cpu")
    fields = {
        "prompt": support.sequences(100)[0].tolist(),
        "max_tokens": 8,
        "temperature": 0,
        "ignore_eos": True,
    }
    expected = support.alone(whole, [fields])[0].token_ids
    for replica, worker in (whole, halves), (halves, whole):
        with infc.Engine(replica, prefill=worker, prefill_from=16) as engine:
            assert engine.generate(**fields).token_ids == expected
            assert engine.statistics().page_hits["prefill"] > 0


ONE_OF_EACH = {("dense", TARGETS[2]), ("mixture", TARGETS[0])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "target"),
    [
        each if each in ONE_OF_EACH else support.exhaustive(*each)
        for each in ((k, t) for k in MODELS for t in TARGETS)
    ],
)
def test_joined_cards_match_transformers_through_either_memory_whichever_runs_first(joined, kind, target):
    path, model = joined(kind, target), support.random_model(*MODELS[kind])
    for peer_memory in "absent", "working":
        for first in 0, 1:
            driver = simulated(path, peer_memory, first)
            support.assert_matches(path, model, (25, 1, 47), driver=driver, check=False)
            assert driver.is_idle
    support.assert_matches(path, model, device="cpu")


@pytest.mark.slow
def test_every_kernel_of_a_shard_gives_the_evaluators_numbers(joined):
    artifact = Artifact(path := joined("mixture", TARGETS[0]))
    results = [each for own in support.check_artifact(artifact, simulated(path)).values() for each in own]
    assert {"send", "receive"} <= {each.kernel.partition("_")[0] for each in results}
    results += [
        each
        for own in support.check_artifact(Artifact(joined("hybrid", "cpu+cpu")), None).values()
        for each in own
    ]
    assert [each for each in results if not each.passed] == []


@pytest.mark.slow
def test_each_card_holds_only_its_share_of_the_weights_and_the_kv_cache(joined):
    artifact = Artifact(path := joined("mixture", TARGETS[0]))
    whole = artifact.manifest.program
    with closing(load_executor(artifact, max_batch=1, driver=simulated(path), check=False)) as executor:
        ranks = executor.stages[0].members
        held = [
            {
                name[7:]: rank.device._sizes[at]
                for name, at in rank.addresses.items()
                if name.startswith("weight:")
            }
            for rank in ranks
        ]
    assert [[cache.heads for _, cache in rank.caches] for rank in ranks] == [[2] * 4, [1] * 4]
    for name, weight in whole.weights.items():
        # A router is one tile, which every card needs.
        if weight.format != "table" and weight.shape[0] > ROW_MULTIPLE:
            parts = [size for own in held for part, size in own.items() if part.startswith(name)]
            assert len(parts) == 2 and max(parts) < 0.75 * weight.bytes and sum(parts) < 1.4 * weight.bytes, (
                name
            )


@pytest.mark.slow
def test_sums_take_peer_memory_only_where_it_works(joined, caplog):
    path = joined("mixture", TARGETS[0])
    for peer_memory, pairs in ("absent", 2), ("working", 0), ("broken", 2):
        caplog.clear()
        driver = simulated(path, peer_memory)
        with closing(load_executor(Artifact(path), max_batch=1, driver=driver, check=False)) as executor:
            assert len(executor.stages[0].mailboxes.through_host) == pairs
        warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
        assert any("although the driver allows it" in each for each in warnings) == (peer_memory == "broken")
    support.assert_matches(path, support.random_model(*MODELS["mixture"]), (9,), driver=driver, check=False)


@pytest.mark.parametrize("target", ["cpu+cpu", pytest.param(TARGETS[0], marks=pytest.mark.slow)])
@pytest.mark.parametrize("silent", [0, 1])
def test_a_device_that_never_answers_is_an_error(joined, monkeypatch, target, silent):
    path = joined("hybrid" if target == "cpu+cpu" else "mixture", target)
    monkeypatch.setattr(mailboxes, "TICK_SECONDS", 0.002)
    placement = {} if target == "cpu+cpu" else {"driver": simulated(path), "check": False}
    [(_, step)] = support.ragged_steps(support.sequences(5), 23)
    with closing(load_executor(Artifact(path), max_batch=1, **placement)) as executor:
        executor.stages[0]._bodies[silent] = lambda rows: None
        with pytest.raises(StuckError, match="has not answered the other"):
            executor.run(step)


@pytest.mark.slow
def test_the_real_bindings_map_host_memory_and_enable_peers(joined, tmp_path, monkeypatch):
    path, answers = joined("mixture", TARGETS[0]), set()
    for peer_memory in "absent", "working":
        monkeypatch.setenv("STUB_PEER_MEMORY", peer_memory)
        arguments = "run", path, "-p", "Hi", "-n", 3, "--temperature", 0, "--kv-memory", "1MB"
        done = support.with_stub_driver(tmp_path, "rtx3090,rtx3090", *arguments)
        assert done.returncode == 0, done.stderr
        answers.add(done.stdout)
    assert answers == {support.infc_command(*arguments, "--device", "cpu").stdout}


def test_an_artifact_is_joined_and_parted_again_with_no_source_model(joined, tmp_path):
    path = joined("hybrid", "cpu+cpu")
    assert (
        Artifact(support.compile_for_here(path, output=tmp_path / "same")).checksum == Artifact(path).checksum
    )
    parted = support.compile_for_here(path, "cpu", tmp_path / "parted")
    again = support.compile_for_here(parted, "cpu+cpu", tmp_path / "again")
    assert (
        not Artifact(parted).manifest.shards
        and Artifact(again).manifest.shards == Artifact(path).manifest.shards
    )
