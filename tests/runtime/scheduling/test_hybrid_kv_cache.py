"""Hybrids, windows and experts: nothing that makes the engine quicker changes an answer, and memory is bounded."""

import pytest

import infc
import support
from fake_engine import FakeEngine
from infc.artifact.reader import Artifact
from infc.runtime.executor.local import LocalCopyBatch
from support import MIXED, alone, answers, kv_memory, scripted_drafts, together, total

CACHEABLE = sum((len(fields["prompt"]) - 1) // 16 * 16 for fields in MIXED)
SHORT = {"max_tokens": 12, "ignore_eos": True, "logprobs": True}


OTHER_STATES = (
    "nemotron_h",
    "kimi_linear",
    "llama4_text",
    "qwen4_exp_text",
    "deepseek_v32",
    "glm5_next",
    "deepseek_v4",
)
"""Mamba2; KDA and latent attention; chunked attention; n-grams and sparse blocks; sparse latents; and pooling."""


@pytest.fixture(
    scope="module",
    params=[
        "hybrid_artifact",
        "window_artifact",
        *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_STATES),
    ],
)
def artifact(request, family_artifact):
    return (
        family_artifact(request.param)
        if request.param in OTHER_STATES
        else request.getfixturevalue(request.param)
    )


@pytest.fixture(scope="module")
def expected(artifact):
    found = answers(alone(artifact, MIXED, threads=1))
    assert len({tuple(answer[1]) for answer in found}) == len(found)
    return found


@pytest.fixture
def same(expected):
    def run(engine):
        completions = together(engine, MIXED)
        assert answers(completions) == expected
        return completions

    return run


def test_batched_and_then_cached(artifact, same):
    with infc.Engine(artifact, threads=4, speculate="off") as engine:
        # Three prompts start with the same two pages, which one of them reads.
        assert total(same(engine), "cached_tokens") == 2 * 32
        assert total(same(engine), "cached_tokens") == CACHEABLE
        assert not any(pool.in_use for pool in engine.statistics().other_pools.values())


def test_chunked(artifact, same):
    with infc.Engine(artifact, step_budget=1e-6, speculate="off") as engine:
        same(engine)
        assert engine.statistics().steps > 200


@pytest.mark.parametrize("ram_cache", [0, "4MB"])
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
        with infc.Engine(artifact, disk_cache=tmp_path, speculate="off") as engine:
            assert total(same(engine), "cached_tokens") == cached


def test_everything_at_once(artifact, same, tmp_path):
    options = {"kv_memory": kv_memory(artifact, 30), "ram_cache": kv_memory(artifact, 5), "step_budget": 0.5}
    with infc.Engine(
        artifact, speculate="ngram", disk_cache=tmp_path, disk_cache_key="key", **options
    ) as engine:
        assert sum(total(same(engine), "accepted_tokens") for _ in range(3))


def test_drafts_rejected_at_each_index_change_nothing(artifact, expected):
    with infc.Engine(artifact, speculate="ngram") as engine:
        for index in range(5):
            with scripted_drafts(expected[0][1], wrong_at=index):
                completion = engine.generate(**MIXED[0])
            assert answers([completion]) == expected[:1]
            assert completion.usage.accepted_tokens == 39 - 39 // (index + 1)


def test_a_hybrid_with_drafts_is_the_same_warm_and_cold_at_every_length_up_to_three_pages(hybrid_artifact):
    [tokens] = support.sequences(49)
    requests = [{"prompt": tokens[:length].tolist(), **SHORT} for length in range(1, 50)]
    with infc.Engine(hybrid_artifact, speculate="ngram") as engine:
        for length, (fields, plain) in enumerate(
            zip(requests, alone(hybrid_artifact, requests), strict=True), 1
        ):
            with scripted_drafts(plain.token_ids, wrong_at=2 + length % 3):
                cold, warm = (engine.generate(tenant=str(length), **fields) for _ in range(2))
                # The next turn starts from a state that a draft left, wherever the answer crossed a page's end.
                longer = engine.generate(
                    fields["prompt"] + plain.token_ids, tenant=str(length), max_tokens=1, logprobs=True
                )
            assert answers([cold]) == answers([warm]) == answers([plain])
            assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, (length - 1) // 16 * 16)
            assert cold.usage.accepted_tokens >= 7 and longer.usage.cached_tokens == (length + 11) // 16 * 16
            afresh = engine.generate(
                fields["prompt"] + plain.token_ids, tenant=f"-{length}", max_tokens=1, logprobs=True
            )
            assert answers([longer]) == answers([afresh])


def test_three_turns_under_a_template_that_strips_reasoning_each_reuse_all_before_the_last_header(
    hybrid_artifact,
):
    messages, header, before = (
        [{"role": "system", "content": "Be brief. " * 5}],
        len("_assistant\n<think>"),
        0,
    )
    with infc.Engine(hybrid_artifact, speculate="off") as engine:
        for turn in range(3):
            messages.append({"role": "user", "content": f"Question {turn}, at some length."})
            usage = engine.generate(messages=messages, max_tokens=40, ignore_eos=True).usage
            assert usage.cached_tokens >= before // 16 * 16
            before = usage.prompt_tokens - header
            messages.append({"role": "assistant", "content": "Let me see.</think>An answer."})
        assert before > 200
        other = engine.generate(messages=[messages[0], {"role": "user", "content": "Another."}], max_tokens=1)
        assert other.usage.cached_tokens >= 48


def test_a_hybrid_that_is_evicted_restored_by_late_copies_and_hit_again_answers_alike(
    hybrid_artifact, monkeypatch
):
    monkeypatch.setattr(LocalCopyBatch, "done", lambda batch: False)
    first, *others = ({"prompt": prompt.tolist(), **SHORT} for prompt in support.sequences(*[70] * 5))
    options = {"kv_memory": kv_memory(hybrid_artifact, 8), "ram_cache": "4MB", "speculate": "off"}
    with infc.Engine(hybrid_artifact, **options) as engine:
        cold = engine.generate(**first)
        list(engine.generate_batch(others))
        restored, hit = engine.generate(**first), engine.generate(**first)
        assert engine.statistics().page_hits["ram"] == engine.statistics().page_hits["device"] == 4
    assert answers([cold]) == answers([restored]) == answers([hit])
    assert restored.usage.cached_tokens == hit.usage.cached_tokens == 64


def test_the_states_of_two_thousand_prompts_count_against_the_caps(hybrid_artifact, tmp_path):
    caps = {"kv_memory": 1 << 20, "ram_cache": 2 << 20, "disk_cache_size": 3 << 20}
    with infc.Engine(hybrid_artifact, speculate="off", disk_cache=tmp_path, **caps) as engine:
        prompts = ([number % 250, number // 250] * 9 for number in range(2000))
        assert (
            total(
                engine.generate_batch({"prompt": each, "max_tokens": 1} for each in prompts), "prompt_tokens"
            )
            == 36_000
        )
        found = engine.statistics()
    states, page = found.other_pools["state"], sum(stage.page_bytes for stage in found.stages)
    assert states.unit_bytes == 2 * 4 * (4 * 16 * 32 + 3 * 192) and states.cached > 10 and states.in_ram > 10
    assert found.pages * page + states.size * states.unit_bytes <= caps["kv_memory"]
    assert found.pages_in_ram * page + states.in_ram * states.unit_bytes <= caps["ram_cache"]
    files = [file.stat().st_size for file in tmp_path.glob("*/*")]
    assert max(files) > states.unit_bytes and sum(files) <= caps["disk_cache_size"]


def test_a_prompt_far_longer_than_the_window_is_a_hit_after_a_long_answer(window_artifact):
    fields = {"prompt": support.sequences(200)[0].tolist(), "max_tokens": 100, "ignore_eos": True}
    with infc.Engine(window_artifact) as engine:
        first, again = engine.generate(**fields), engine.generate(**fields)
    assert again.token_ids == first.token_ids and again.usage.cached_tokens == 192


def test_a_window_layers_memory_stops_growing_at_its_window(window_artifact):
    with infc.Engine(window_artifact, speculate="off") as engine:
        pool, touched = engine.client.kv_manager.window.pool, []
        for number, length in enumerate((100, 1000)):
            engine.generate([number], max_tokens=length, ignore_eos=True)
            touched.append(pool._touched)
        assert engine.statistics().pages_cached == 6 + 62
    # Two pages of window, the one being written and the next. The first answer's last two stay cached.
    assert touched[0] <= 4 and touched[1] <= 6
    assert Artifact(window_artifact).manifest.program.window == 32


def test_a_long_prompt_is_resumed_at_intervals_and_then_where_prompts_part():
    engine, text = FakeEngine(2000, states=40, checked=False), list(range(5000))

    def cached(prompt):
        sequence = engine.add(prompt, 1)
        engine.run_out()
        return sequence.num_cached

    assert [cached(text), cached([*text[:4500], -1] * 2), cached([*text[:4500], -2] * 2)] == [0, 4096, 4496]
