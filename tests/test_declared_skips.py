"""`--strict-skips`, on small test files that skip in each way that pytest has."""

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


@pytest.fixture
def fails(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)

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
