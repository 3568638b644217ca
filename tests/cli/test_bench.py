import json

import pytest
from safetensors.numpy import load_file

from infc.bench.metrics import summarize
from infc.bench.workload import RequestTiming
from support import assert_refused, infc_command


def test_figures_are_what_arithmetic_gives():
    outcomes = [
        RequestTiming(0, [1, 1.1, 1.3], 100, 3, cached_tokens=80, drafted_tokens=4, accepted_tokens=1),
        RequestTiming(1, [4, 4.6], 60, 2),
        RequestTiming(2, [9], error="refused"),
    ]
    figures = summarize(outcomes, concurrency=2, seconds=10, joules=500)
    assert (figures.failed, figures.prompt_tokens_per_second, figures.output_tokens_per_second) == (
        1,
        16,
        0.5,
    )
    assert (figures.cache_hit_rate, figures.acceptance_rate, figures.output_tokens_per_joule) == (
        0.5,
        0.25,
        0.01,
    )
    latencies = (
        figures.first_token_ms_median,
        figures.gap_ms_median,
        figures.gap_ms_p99,
        figures.token_ms_median,
    )
    assert latencies == pytest.approx((2000, 200, 592, 375))
    unreported = summarize(outcomes[1:], 1, 1, None)
    assert (
        unreported.cache_hit_rate is unreported.acceptance_rate is unreported.output_tokens_per_joule is None
    )


def test_a_sweep_of_an_artifact_is_printed_and_plotted(staged_artifact, tmp_path):
    load = (
        "-c",
        3,
        "--prompt-tokens",
        80,
        "--shared-prefix",
        64,
        "--output-tokens",
        "10-20",
        "--speculate",
        "draft",
    )
    done = infc_command(
        "bench", staged_artifact, *load, "--sweep", "--plot", tmp_path / "sweep.svg", "--json"
    )
    sweep = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(each["concurrency"], each["acceptance_rate"]) for each in sweep] == [(1, 1), (2, 1), (3, 1)]
    assert [each["cache_hit_rate"] for each in sweep] == pytest.approx(
        [0.8 * 3 / 4, 0.8 * 3 / 4, 0.8 * 5 / 6]
    )
    assert "Time to first token" in (tmp_path / "sweep.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["a", "--prompt-tokens", "9-3"], "a range like 100-500"),
        (["a", "--shared-prefix", 999], "cannot be longer"),
        (["localhost:8000"], "write http://localhost:8000"),
        (["a", "--plot", "sweep.txt"], ".png"),
        (["http://localhost:8000", "--profile"], "cannot take a URL"),
        (["a", "--profile", "--sweep"], "leave out --sweep"),
    ],
)
def test_a_mistake_exits_2(arguments, phrase):
    assert_refused(infc_command("bench", *arguments), phrase)


def profile_of(artifact, *options):
    done = infc_command("bench", artifact, "--profile", "--json", *options)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_profile_counts_the_work_that_the_model_has(staged_artifact, deep_checkpoint):
    times = profile_of(staged_artifact, "-c", 3, "--prompt-tokens", 40, "--output-tokens", 20)
    config = json.loads((deep_checkpoint / "config.json").read_text())
    tensors = load_file(deep_checkpoint / "model.safetensors")
    in_layers = sum(each.size for name, each in tensors.items() if name.endswith("_proj.weight"))
    query = tensors["model.layers.0.self_attn.q_proj.weight"].shape[0]
    head = config["vocab_size"] * config["hidden_size"]
    for step, tokens, samples, seen in (
        ("Decode of 3 at a context of 50", 3, 3, 3 * 50),
        ("Prefill of 40 up to a context of 40", 40, 1, 40 * 41 // 2),
    ):
        own = [each for each in times if each["step"] == step]
        assert {each["stage"] for each in own} == {0, 1}
        assert sum(each["multiply_adds"] for each in own) == (
            tokens * in_layers + samples * head + config["num_hidden_layers"] * 2 * query * seen
        )
        assert all(each["seconds"] > 0 and each["floor_seconds"] > 0 for each in own)


def test_a_profile_counts_only_the_chosen_experts_and_the_window(window_artifact):
    times = profile_of(window_artifact, "-c", 2, "--prompt-tokens", 90, "--output-tokens", 20)
    work = {
        (each["stage"], each["what"]): each["multiply_adds"]
        for each in times
        if each["step"] == "Decode of 2 at a context of 100"
    }
    assert work[0, "3 of 5 experts, 192 x 64 f32"] == 2 * 3 * 192 * 64
    assert work[1, "3 of 5 experts, 64 x 96 f32"] == 2 * 3 * 64 * 96
    assert [work[stage, "attention"] for stage in (0, 1)] == [2 * 2 * 64 * seen for seen in (32, 100)]


@pytest.mark.slow
def test_a_card_s_floor_comes_from_its_datasheet(cards_artifact):
    load = "-c", 1, "--prompt-tokens", 4, "--output-tokens", 2
    times = profile_of(cards_artifact, "--device", "simulated", *load)
    assert all("simulated" in each["device"].lower() for each in times)
    rates = {
        (each["stage"], round(each["bytes"] / each["floor_seconds"] / 1e9))
        for each in times
        if each["limit"] == "bytes"
    }
    assert rates == {(0, 936), (1, 1792)}
