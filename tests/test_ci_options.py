"""CI's options `--strict-skips` and `--deadline`, on small test files."""

import pytest

import declared_skips

SKIPS = {
    "mark": "@pytest.mark.skip(reason=REASON)\ndef test(): pass",
    "call": "def test(): pytest.skip(REASON)",
    "fixture": "@pytest.fixture\ndef tool(): pytest.skip(REASON)\ndef test(tool): pass",
    "module": "pytest.skip(REASON, allow_module_level=True)",
    "import": "pytest.importorskip('absent_module', reason=REASON)",
    "expected failure": "@pytest.mark.xfail(reason=REASON)\ndef test(): assert False",
    "unexpected pass": "@pytest.mark.xfail(reason=REASON)\ndef test(): pass",
}


@pytest.fixture(autouse=True)
def _no_other_plugins(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


@pytest.fixture
def fails(pytester):
    def run(source, reason, *flags):
        pytester.makepyfile(
            test_skip=f"import pytest\nREASON = {reason!r}\n{source}", test_other="def test(): pass"
        )
        result = pytester.runpytest_inprocess("-p", "declared_skips", *flags)
        assert bool(result.ret) == ("Undeclared skip" in result.stdout.str())
        return bool(result.ret)

    return run


@pytest.mark.parametrize("kind", SKIPS)
def test_only_an_undeclared_skip_fails_and_only_with_the_flag(fails, kind):
    assert fails(SKIPS[kind], "It needs a program.", "--strict-skips")
    assert not fails(SKIPS[kind], "It needs a program.")
    assert not fails(SKIPS[kind], declared_skips.NO_INSTRUCTION_SET, "--strict-skips")


@pytest.mark.parametrize(
    "source", [SKIPS["call"], "@pytest.mark.parametrize('path', [])\ndef test(path): pass"]
)
@pytest.mark.parametrize("is_there", [False, True])
def test_a_skip_for_sample_data_fails_if_the_data_is_there(fails, monkeypatch, tmp_path, source, is_there):
    monkeypatch.setattr(declared_skips, "SAMPLE_DATA", tmp_path if is_there else tmp_path / "absent")
    assert fails(source, declared_skips.NO_SAMPLE_DATA, "--strict-skips") == is_there


@pytest.mark.parametrize(
    ("deadline", "ran"), [(1, ["slow", "quick"]), (2**40, ["slow", "quick", "exhaustive"])]
)
def test_slow_files_run_first_and_only_exhaustive_tests_give_way_to_the_deadline(pytester, deadline, ran):
    pytester.makeini("[pytest]\nmarkers =\n slow\n exhaustive\n xdist_group")
    pytester.makepyfile(
        test_a="import pytest\n@pytest.mark.exhaustive\ndef test_exhaustive(): pass\ndef test_quick(): pass",
        test_b="import pytest\n@pytest.mark.slow\ndef test_slow(): pass",
    )
    recorded = pytester.inline_run(
        "-p", "declared_skips", "-p", "ci_schedule", "--strict-skips", f"--deadline={deadline}"
    )
    passed, skipped, failed = recorded.listoutcomes()
    assert [each.nodeid.partition("::test_")[2] for each in passed] == ran
    assert (len(skipped), failed) == (3 - len(ran), [])
