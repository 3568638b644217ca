"""A pytest plugin. With `--strict-skips`, as in CI, a skip or an expected failure that is not declared here fails."""

import re
from pathlib import Path

import pytest

SAMPLE_DATA = Path(__file__).parents[3] / "shared" / "data"
"""Other projects' chat templates and vocabularies, which may lie beside the repository but are not part of it."""
NO_SAMPLE_DATA = "The sample data is not here."
NO_INSTRUCTION_SET = "This processor lacks the instruction set."
NO_BENCH_EXTRA = "It needs the newer llama.cpp of the bench extra, which takes too long to build in CI."
OUT_OF_TIME = "This exhaustive test could not start before the deadline."


def declared_reasons():
    """Patterns for the reasons that a test may give for a skip.

    No test needs a GPU, and those that need a network namespace are selected by their mark, so neither is listed.
    """
    reasons = [NO_INSTRUCTION_SET, NO_BENCH_EXTRA, OUT_OF_TIME]
    if not SAMPLE_DATA.is_dir():
        # The second is pytest's own, for a test that takes each sample file in turn.
        reasons += [NO_SAMPLE_DATA, r"got empty parameter set for \(path\)"]
    return reasons


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="Fail skips that are not declared.")


def _fail_if_undeclared(report, config):
    if not config.getoption("strict_skips"):
        return report
    if hasattr(report, "wasxfail"):
        reason = vars(report).pop("wasxfail")
    elif report.skipped:
        reason = report.longrepr[2].removeprefix("Skipped: ")
    else:
        return report
    if not any(re.fullmatch(pattern, reason) for pattern in declared_reasons()):
        report.outcome = "failed"
        report.longrepr = f"Undeclared skip: {reason}\nMake the test run, or declare the skip in {__file__}."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_undeclared((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _fail_if_undeclared((yield), collector.config)
