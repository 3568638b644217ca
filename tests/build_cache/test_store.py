import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from infc.build_cache.store import BuildCache, pinned
from infc.cli import infc as cli
from infc.files import hashes

MB = 1 << 20


def fetch(store, key, made, size=10):
    def make(folder):
        made.append(key)
        time.sleep(0.02)
        (folder / "data").write_bytes(key.encode() * size)

    with store.entry("kernels", key, make) as folder:
        assert (folder / "data").read_bytes() == key.encode() * size
        return folder


def test_builds_that_run_together_make_each_entry_once(tmp_path):
    made = []
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: fetch(BuildCache(tmp_path), key, made), "ab" * 8))
    assert sorted(made) == ["a", "b"]


def test_entries_stay_whole_while_another_thread_prunes(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(fetch, BuildCache(tmp_path), key, []) for key in "ab" * 20]
        removed = 0
        while not all(reader.done() for reader in readers):
            removed += BuildCache(tmp_path).prune(0)[0]
    assert all(reader.result() for reader in readers) and removed + BuildCache(tmp_path).prune(0)[0] >= 2


@pytest.mark.parametrize("size", [10, 2 * MB])
@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / "data", 5),
        lambda folder: (folder / "data").write_bytes(b"b" * (folder / "data").stat().st_size),
        lambda folder: (folder / "data").unlink(),
        lambda folder: os.truncate(folder.parent / "index.json", 5),
    ],
)
def test_a_damaged_entry_is_made_again(tmp_path, damage, size):
    made = []
    folder = fetch(BuildCache(tmp_path), "a", made, size)
    time.sleep(0.02)
    damage(folder)
    for _ in range(2):
        fetch(BuildCache(tmp_path), "a", made, size)
    assert made == ["a", "a"]


def test_half_an_entry_from_a_killed_build_is_not_used(tmp_path):
    script = (
        "import os, sys; from infc.build_cache.store import BuildCache\n"
        "with BuildCache(sys.argv[1]).entry('kernels', 'a', lambda f: ((f / 'a').touch(), os.kill(os.getpid(), 9))): 0"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    fetch(BuildCache(tmp_path), "a", made := [])
    assert made == ["a"]


def test_a_large_files_hash_is_remembered_until_it_is_written_even_with_its_time_set_back(
    tmp_path, monkeypatch
):
    (file := tmp_path / "weights").write_bytes(bytes(2 * MB))
    first, status = BuildCache(tmp_path).describe(file), file.stat()
    with monkeypatch.context() as patch:
        patch.setattr(hashes, "_digest", None)
        assert BuildCache(tmp_path).describe(file) == first
    time.sleep(0.02)
    file.write_bytes(bytes(2 * MB - 1) + b"\1")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert BuildCache(tmp_path).describe(file) != first


def test_prune_takes_the_longest_unused_and_leaves_what_is_in_use(tmp_path, monkeypatch):
    def command(*arguments):
        return CliRunner().invoke(cli, ["cache", *arguments], catch_exceptions=False).stdout

    monkeypatch.setenv("INFC_CACHE", str(tmp_path))
    store = BuildCache()
    for days, key in enumerate("abc"):
        folder = fetch(store, key, [], 17 * MB)
        os.utime(folder.parent, (0, time.time() - 86400 * (days + 0.5)))
    assert json.loads(command("info", "--json"))["kernels"]["entries"] == 3
    assert command("prune", "--size", "40MB") == "Removed 1 entries of 17.0 MB. 34.0 MB remain.\n"
    assert [entry.path.name for entry in store.usage()] == ["b", "a"]
    # A build trims to the limit, but not what was used today.
    monkeypatch.setenv("INFC_CACHE_SIZE", "1MB")
    store.trim()
    with store.entry("kernels", "a", None) as folder:
        assert command("prune", "--all").startswith("Removed 0 entries")
    with pinned(folder), store.entry("kernels", "a", None):
        pass
    with pinned(folder):
        assert command("prune", "--all").startswith("Removed 0 entries")
    assert "Removed 1 entries" in command("prune", "--all") and "0.0 KB of 1.0 MB" in command("info")
