import json

import pytest

from infc.bench.figures import summarize
from infc.bench.load import Outcome
from support import assert_refused, infc_command


def test_figures_are_what_arithmetic_gives():
    outcomes = [
        Outcome(0, [1, 1.1, 1.3], 100, 3, cached_tokens=80, drafted_tokens=4, accepted_tokens=1),
        Outcome(1, [4, 4.6], 60, 2),
        Outcome(2, [9], error="refused"),
    ]
    figures = summarize(outcomes, concurrency=2, seconds=10, watts=50)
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
    ],
)
def test_a_mistake_exits_2(arguments, phrase):
    assert_refused(infc_command("bench", *arguments), phrase)
