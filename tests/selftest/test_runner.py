"""The runner, the results and the report, with made-up cases."""

import getpass
import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import support
from infc.errors import InfcError
from infc.selftest.kit import kit_suite
from infc.selftest.report import SpeedFigures
from infc.selftest.results import ResultStore, SelftestResult, redacted
from infc.selftest.runner import RunLimits, TaskRunner
from infc.selftest.tasks import PHASES, SelftestTask, SpeedFigure, TaskContext
from infc.targets.catalog import cards


def fake(name, how="passes", marks=None, **fields):
    return SelftestTask(name, "fake_cases.case", None, {"how": how, "marks": marks}, **fields)


@pytest.fixture
def run(monkeypatch):
    def results(tasks, **limits):
        found = []
        TaskRunner(
            TaskContext("cards", (), 0, ""), {}, RunLimits(**{"jobs": 2} | limits), "key", found.append
        ).run(tasks)
        return {result.name.rpartition("/")[2]: result for result in found}

    monkeypatch.setenv("PYTHONPATH", str(support.ROOT / "tests/helpers"))
    return results


def test_each_way_to_fail_ends_only_its_own_case_and_keeps_its_figures(run):
    ways = "crashes", "raises", "skips", "is wrong", "passes"
    tasks = [
        fake("correctness/hangs", "hangs", seconds=2),
        *(fake(f"correctness/{way}", way) for way in ways),
    ]
    found = run(
        [*tasks, fake("speed/peer", packages=("no_such_package",)), fake("speed/large", card_gb=9)], card_gb=8
    )
    assert {name: result.status for name, result in found.items()} == {
        "hangs": "timed out",
        **dict.fromkeys(["crashes", "raises", "is wrong"], "failed"),
        **dict.fromkeys(["skips", "peer", "large"], "skipped"),
        "passes": "passed",
    }
    assert "linear_few with 7 rows" in found["hangs"].message and "status -9" in found["crashes"].message
    assert "absent.txt" in found["raises"].message
    assert not any(
        folder in found["raises"].message
        for folder in (str(Path.home()), str(support.ROOT), "secret folder/")
    )
    assert all(found[way].figures[0].work == "before" for way in (*ways, "hangs"))


def test_checks_run_side_by_side_where_memory_allows_and_timings_alone(run, tmp_path):
    marks = str(tmp_path), 2
    tasks = [
        fake(f"correctness/{name}", marks=marks, card_gb=size)
        for name, size in (("a", 5), ("large", 5), ("b", 2))
    ]
    found = run([*tasks, *(fake(f"speed/{name}", marks=marks) for name in "cd")], jobs=4, card_gb=8)
    # "a" ends only once another has started, and "large" does not fit beside it.
    assert list(found).index("a") < list(found).index("large") and found["a"].status == "passed"
    assert list(found)[-2:] == ["c", "d"] and [found[name].checks[0].count for name in "cd"] == [1, 1]


def test_the_budget_cuts_cases_short_and_the_sanitizer_leaves_time_for_the_rest(run, tmp_path):
    tasks = [
        fake("sanitizer/slow", "hangs"),
        fake("sanitizer/late"),
        fake("speed/slow too", "hangs"),
        fake("tuning/never"),
    ]
    found = run(tasks, jobs=1, budget=2)
    assert {name: result.status for name, result in found.items()} == dict.fromkeys(
        ["slow", "slow too"], "cut short"
    )
    assert not any(result.is_final for result in found.values())


@pytest.mark.parametrize(
    ("script", "status", "phrase"),
    [
        ("echo ========= ERROR SUMMARY: 0 errors", "passed", ""),
        (
            'echo "========= Invalid __global__ read, found by $tool"; exit 1',
            "failed",
            "read, found by racecheck",
        ),
        ("echo ========= Error: Device not supported; exit 1", "skipped", "does not support this device"),
    ],
)
def test_the_sanitizers_verdict_is_the_cases(run, tmp_path, monkeypatch, script, status, phrase):
    program = tmp_path / "compute-sanitizer"
    program.write_text(
        f'#!/bin/sh\ntool=$2\nwhile [ "${{1#--}}" != "$1" ]; do shift 2; done\n"$@"\n{script}\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    [result] = run([fake("sanitizer/case", sanitizer="racecheck")]).values()
    assert result.status == status and phrase in result.message and result.checks[0].count == 3


def test_a_case_ends_when_its_runner_is_killed(tmp_path):
    order = [
        {"name": "a", "function": "fake_cases.case", "arguments": {"how": "hangs"}},
        vars(TaskContext("cpu", (), 0, "")),
    ]
    done = subprocess.run(
        [sys.executable, "-m", "infc.selftest.worker"],
        input=json.dumps([*order, str(tmp_path / "output")]).encode() + b"\n",
        env=os.environ | {"PYTHONPATH": f"{support.ROOT}:{support.ROOT / 'tests/helpers'}"},
        start_new_session=True,
        timeout=60,
    )
    assert done.returncode == -9


def test_results_and_tuning_records_go_on_from_one_file_whose_last_line_was_cut(tmp_path):
    with closing(ResultStore(tmp_path / "first", "key")) as first:
        first.add(SelftestResult(name="stale", key="other", status="passed"))
        first.records.write_text('{"job": "a"}\n')
        first.add(SelftestResult(name="tuning/a", key="key", status="cut short"))
        first.add(SelftestResult(name="cut", key="key", status="passed"))
        with pytest.raises(InfcError, match="Another run"):
            ResultStore(tmp_path / "first", "key")
    file = tmp_path / "first/results.jsonl"
    file.write_bytes(file.read_bytes()[:-30])
    for folder, earlier in ("second", file), ("second", file.parent), ("first", None), ("first", None):
        with closing(ResultStore(tmp_path / folder, "key", earlier)) as results:
            results.add(SelftestResult(name="new", key="key", status="failed"))
            assert (list(results.current), results.outdated) == (["tuning/a", "new"], 1)
            assert results.records.read_text() == '{"job": "a"}\n'
    assert (tmp_path / "second/results.jsonl").read_text().count("tuning/a") == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [("results.jsonl", "mine"), ("results.jsonl", '{"infc_result":1,}'), ("report.md", "mine")],
)
def test_a_file_that_no_run_wrote_is_refused_and_kept(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InfcError, match="another folder"):
        ResultStore(tmp_path, "key")
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_a_message_keeps_its_meaning_and_names_no_folder_or_user():
    user = getpass.getuser()
    text = f'File "/srv/{user}s models/infc/cuda.py", line 3: {user} lacks /mnt/private/model.gguf at 900 GB/s in a/b'
    assert (
        redacted(text, [f"/srv/{user}s models"])
        == 'File "…/cuda.py", line 3: … lacks …/model.gguf at 900 GB/s in a/b'
    )


def test_goals_are_held_against_the_best_bandwidth_and_the_peers_sum():
    figures = [
        SpeedFigure("bandwidth", "copy", 1, 1000),
        SpeedFigure("bandwidth", "sum", 1, 900),
        SpeedFigure("model", "", 2, 1700, format="f16", rows=1),
        SpeedFigure("model", "", 2, 1000, format="q5_k", rows=1),
        SpeedFigure("model", "", 2, 1900, format="q5_k", rows=16),
        *(SpeedFigure("matmul", "", seconds, 1, peer, "q4_k", 1) for peer, seconds in (("a", 1), ("b", 3))),
        *(SpeedFigure("peer", work, 6) for work in "ab"),
    ]
    assert [goal.cells[2:] for goal in SpeedFigures(figures).goals()][:5] == [
        ("85.0% of bandwidth", "met"),
        ("50.0% of bandwidth", "MISSED"),
        ("not measured", ""),
        ("3.00 times cuBLAS", "met"),
        ("not measured", ""),
    ]


def test_a_kits_cases_have_names_of_their_own_and_come_phase_by_phase():
    suite = kit_suite(cards()["h100"], True, "a/model")
    names, phases = [task.name for task in suite.tasks], [PHASES.index(task.phase) for task in suite.tasks]
    assert len(set(names)) == len(names) and phases == sorted(phases) and set(phases) == {0, 1, 2, 3}
    assert {task.model for task in suite.tasks} == {None, *suite.models}
