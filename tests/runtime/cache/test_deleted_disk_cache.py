"""Someone deletes the disk cache under a running engine."""

import shutil

import pytest

import infc
import support

FIRST, SECOND = ({"prompt": prompt.tolist(), "max_tokens": 1} for prompt in support.sequences(70, 40))


def pages(folder):
    return list(folder.glob("pages-v1/" + "?" * 40))


@pytest.mark.parametrize("deleted", [".", "pages-v1"])
def test_the_folder_is_made_again_and_pages_in_use_return_to_it(cpu_artifact, tmp_path, deleted):
    with infc.Engine(cpu_artifact, disk_cache=(folder := tmp_path / "disk")) as engine:
        expected = engine.generate(**FIRST).token_ids
        support.wait_until(lambda: len(pages(folder)) == 4)
        shutil.rmtree(folder / deleted)
        assert engine.generate(**FIRST).token_ids == expected
        engine.generate(**SECOND)
        support.wait_until(lambda: len(pages(folder)) == 6)
        assert not any(path.stat().st_mode & 0o077 for path in folder.rglob("*"))
        with pytest.raises(infc.InfcError, match="Another engine"):
            infc.Engine(cpu_artifact, disk_cache=folder)
    with infc.Engine(cpu_artifact, disk_cache=folder) as engine:
        assert [engine.generate(**each).usage.cached_tokens for each in (FIRST, SECOND)] == [64, 32]


def test_a_folder_that_another_engine_has_taken_since_is_left_to_it(cpu_artifact, tmp_path, caplog):
    with infc.Engine(cpu_artifact, disk_cache=tmp_path) as engine:
        shutil.rmtree(tmp_path / "pages-v1")
        with infc.Engine(cpu_artifact, disk_cache=tmp_path):
            engine.generate(**FIRST)
            support.wait_until(lambda: "another engine now uses its folder" in caplog.text)
            engine.close()
    assert not pages(tmp_path)
