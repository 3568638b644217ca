"""Nothing that makes the engine quicker changes an answer."""

import pytest

import infc
import support
from infc.artifact.reader import Artifact
from infc.selftest.fixtures.model_cases import ModelCase
from infc.simulator.driver import SimulatedDriver
from support import MIXED, alone, answers, kv_memory, scripted_drafts, together, total

BOTH = "model", "draft"
CACHEABLE = sum((len(fields["prompt"]) - 1) // 16 * 16 for fields in MIXED)


@pytest.fixture(scope="module")
def expected(whole_artifact):
    found = answers(alone(whole_artifact, MIXED, threads=1))
    assert len({tuple(answer[1]) for answer in found}) == len(found)
    return found


@pytest.fixture(params=["whole_artifact", "staged_artifact"])
def artifact(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def same(artifact, expected):
    """Runs the mixed set, checks its answers and returns them."""

    def run(engine):
        completions = together(engine, MIXED)
        assert answers(completions) == expected
        return completions

    return run


def test_batched_and_then_cached(artifact, same):
    with infc.Engine(artifact, threads=2, speculate="off") as engine:
        assert total(same(engine), "cached_tokens") == 2 * 32
        assert total(same(engine), "cached_tokens") == CACHEABLE


def test_chunked(artifact, same):
    with infc.Engine(artifact, step_budget=1e-6, speculate="off") as engine:
        same(engine)
        assert engine.statistics().steps > 200


@pytest.mark.parametrize("ram_cache", [0, "1MB"])
def test_preempted_and_recomputed_or_restored(artifact, same, ram_cache):
    with infc.Engine(
        artifact, kv_memory=kv_memory(artifact, 11), ram_cache=ram_cache, speculate="off"
    ) as engine:
        same(engine)
        assert engine.statistics().preemptions
        again = same(engine)
        assert bool(engine.statistics().pages_restored) == bool(ram_cache)
        assert not ram_cache or total(again, "cached_tokens") == CACHEABLE


def test_restored_from_disk_after_a_restart(artifact, same, tmp_path):
    for cached in 64, CACHEABLE:
        with infc.Engine(artifact, disk_cache=tmp_path) as engine:
            assert total(same(engine), "cached_tokens") == cached


@pytest.mark.parametrize("speculate", ["ngram", "draft"])
def test_speculated(artifact, same, speculate):
    with infc.Engine(artifact, speculate=speculate) as engine:
        # N-grams also come from finished answers, and the clock decides which those are in the first round.
        same(engine)
        completions = same(engine)
    assert total(completions, "accepted_tokens") > 10


@pytest.mark.parametrize("speculate", ["auto", "ngram", "draft"])
def test_everything_at_once(artifact, same, tmp_path, speculate):
    options = {"kv_memory": kv_memory(artifact, 12, BOTH[: 1 + (speculate != "ngram")]), "step_budget": 0.5}
    options |= {"ram_cache": kv_memory(artifact, 5), "disk_cache": tmp_path, "disk_cache_key": "secret"}
    with infc.Engine(artifact, speculate=speculate, **options) as engine:
        for _ in range(3):
            same(engine)
        assert engine.statistics().pages_read_from_disk


def test_a_model_as_its_own_draft_has_all_drafts_accepted(staged_artifact):
    with infc.Engine(staged_artifact, speculate="draft") as engine:
        # The second time, the draft model starts from cached pages.
        for completion in [*engine.generate_batch(MIXED), *engine.generate_batch(MIXED)]:
            assert completion.usage.accepted_tokens == completion.usage.drafted_tokens >= 25


def test_a_tiny_ram_cache_filled_three_times_over_restores_what_was_cold(staged_artifact):
    requests = [
        {"prompt": prompt.tolist(), "max_tokens": 3, "logprobs": True}
        for prompt in support.sequences(*[49] * 10)
    ]
    options = {"kv_memory": kv_memory(staged_artifact, 4), "ram_cache": kv_memory(staged_artifact, 7)}
    with infc.Engine(staged_artifact, speculate="off", **options) as engine:
        cold = [engine.generate(**fields) for fields in requests]
        restored, lost = (engine.generate(**requests[index]) for index in (-2, 0))
        assert engine.statistics().pages_in_ram == 7
    assert (restored.usage.cached_tokens, lost.usage.cached_tokens) == (48, 0)
    assert answers([restored, lost]) == answers([cold[-2], cold[0]])


@pytest.mark.parametrize("request_number", [0, 2, 3])
def test_two_stages_with_drafts_rejected_at_each_index_give_the_tokens_of_one(
    staged_artifact, expected, request_number
):
    fields, answer = MIXED[request_number], expected[request_number]
    # A budget that follows the clock could leave the prompt's last token a step of its own, with one draft more.
    with infc.Engine(staged_artifact, speculate="ngram", step_budget=60_000) as engine:
        for index in range(5):
            with scripted_drafts(answer[1], wrong_at=index):
                completion = engine.generate(**fields)
            assert answers([completion]) == [answer]
            assert completion.usage.accepted_tokens == 39 - 39 // (index + 1)


def test_an_end_at_each_index_of_an_accepted_draft_changes_no_text_or_count(cpu_artifact):
    letters = dict.fromkeys([*range(64, 90), support.END_OF_TURN], 100)
    base = {"prompt": "x", "max_tokens": 40, "temperature": 9, "logit_bias": letters}
    with (
        infc.Engine(cpu_artifact, speculate="off") as plain,
        infc.Engine(cpu_artifact, speculate="ngram") as drafting,
    ):
        cases, whole = [], plain.generate(seed=0, ignore_eos=True, **base)
        assert len(whole.text) >= 8 and support.END_OF_TURN not in whole.token_ids[:8]
        for length in range(2, 8):
            ended = (
                seed for seed in range(2000) if len(plain.generate(seed=seed, **base).token_ids) == length
            )
            cases += [{"seed": next(ended)}, {"seed": 0, "max_tokens": length}]
            cases.append({"seed": 0, "stop": whole.text[length - 2 : length]})
        for case in cases:
            with scripted_drafts(plain.generate(seed=case["seed"], ignore_eos=True, **base).token_ids):
                drafted = drafting.generate(**base | case)
            assert answers([drafted]) == answers([plain.generate(**base | case)])
            assert (
                drafted.usage.accepted_tokens == min(5, len(drafted.token_ids) - 1)
                and len(drafted.token_ids) < 8
            )


def test_quantised_weights_and_fp8_pages_are_as_exact(cards_artifact, tmp_path):
    options = {"kv_memory": kv_memory(cards_artifact, 14), "disk_cache": tmp_path, "speculate": "ngram"}
    with infc.Engine(cards_artifact, device="cpu", **options) as engine:
        twice = answers(engine.generate_batch(MIXED * 2))
    assert twice == answers(alone(cards_artifact, MIXED, device="cpu")) * 2


@pytest.mark.slow
def test_deterministic_kernels_on_two_different_cards(tmp_path):
    settings = {
        "hidden_size": 64,
        "intermediate_size": 1024,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    model = ModelCase("llama", "", "", settings | {"vocab_size": 64}).write_config(tmp_path / "model")
    options = {"quant": "q5_k", "kv": "fp8", "weights": "random", "draft": model, "deterministic": True}
    artifact = Artifact(
        support.compile_for_here(model, "rtx3090,rtx5090", tmp_path / "out", candidates=1, **options)
    )
    assert artifact.manifest.deterministic
    assert any(launch.config.get("splits", 1) > 1 for launch in artifact.manifest.cards["rtx5090"].launches)
    prompt = [number * 7 % 9 for number in range(34)]
    common = {"max_tokens": 4, "ignore_eos": True, "logprobs": True}
    longer = common | {"max_tokens": 6}
    requests = [
        {"prompt": prompt, **common},
        {"prompt": prompt[:16] + [40] * 14, "temperature": 0.9, "seed": 1, **common},
        {"prompt": [50] * 15, "temperature": 1.2, "seed": 2, "top_k": 9, "presence_penalty": 1, **longer},
    ]
    driver = SimulatedDriver.for_artifact(artifact)
    expected = answers(alone(artifact.path, requests, driver=driver))

    options = {"driver": driver, "disk_cache": tmp_path / "disk"}
    small_pool = {"kv_memory": kv_memory(artifact.path, 4), "step_budget": 1e6, "speculate": "off"}
    with infc.Engine(artifact.path, **small_pool, **options) as engine:
        assert answers(together(engine, requests)) == expected
        engine.generate([60] * 49, max_tokens=1)
        assert engine.generate(**requests[0] | {"max_tokens": 1}).logprobs == expected[0][3][:1]
        statistics = engine.statistics()
    assert statistics.most_steps_in_flight == 2 and statistics.steps_prepared_ahead and statistics.preemptions
    assert statistics.pages_restored >= 2 and not statistics.pages_read_from_disk

    with infc.Engine(artifact.path, speculate="draft", max_batch=3, **options) as engine:
        assert answers(completions := together(engine, requests)) == expected
        assert engine.statistics().pages_read_from_disk == 2 and total(completions, "cached_tokens") == 48
    assert total(completions, "accepted_tokens") == total(completions, "drafted_tokens") > 0
    assert driver.is_idle
