"""Rules for the templates' files."""

import shutil
from pathlib import Path

from infc.templates import jobs

FOLDER = Path(jobs.__file__).parent


def test_all_inline_ptx_is_in_the_intrinsics():
    files = [*FOLDER.rglob("*.j2"), *FOLDER.rglob("*.py")]
    assert [file.name for file in files if "inline_asm" in file.read_text()] == ["intrinsics.py.j2"]


def test_a_record_goes_stale_with_its_own_back_ends_templates_or_their_python(tmp_path, monkeypatch):
    copy = shutil.copytree(FOLDER, tmp_path / "templates")
    monkeypatch.setattr(jobs, "__file__", str(copy / "jobs.py"))
    digest = jobs.templates_digest.__wrapped__
    for name in "matmul/candidate.py", "matmul/loops/f16.py.j2":
        triton, c = digest("triton"), digest("c")
        (copy / "triton" / name).write_text("")
        assert digest("triton") != triton and digest("c") == c
