"""The prefix cache and its tiers, in a real engine."""

import ctypes
import errno
import hashlib
import json
import os
import struct
import zlib
from pathlib import Path

import pytest

import infc
import support
from infc.artifact.reader import Artifact
from infc.errors import DeviceError, RequestError
from infc.runtime.cache.disk import ChecksumCodec
from infc.runtime.devices.cpu.device import CpuDevice
from support import MIXED, answers, kv_memory, together

LONG = {"prompt": support.sequences(130)[0].tolist(), "max_tokens": 3, "logprobs": True}


def ask(artifact, fields=LONG, **options):
    with infc.Engine(artifact, **options) as engine:
        return engine.generate(**fields)


@pytest.fixture(scope="module")
def cold(cpu_artifact):
    return ask(cpu_artifact, speculate="off")


@pytest.fixture
def hits(cpu_artifact, cold, tmp_path):
    """Starts an engine on the disk cache, checks its answer, and gives the tokens that were cached."""

    def run(**options):
        answer = ask(cpu_artifact, disk_cache=tmp_path, **options)
        assert answers([answer]) == answers([cold])
        return answer.usage.cached_tokens

    return run


def files(folder):
    """The last page first."""
    return sorted((folder / "pages-v1").iterdir(), key=lambda file: file.stat().st_mtime_ns)


def fill_with_nan(engine, pages):
    pipeline = engine.client.executor
    for group in pipeline.stages[0].ranks[0].cache_groups:
        for cache in range(group.caches):
            for page in pages:
                ctypes.memset(
                    group.address + cache * group.pitch + page * group.page_bytes, 0xFF, group.page_bytes
                )


def test_a_next_turn_reuses_the_prompt_and_the_answer_but_another_tenant_does_not(cpu_artifact):
    with infc.Engine(cpu_artifact) as engine:
        first = engine.generate([5] * 20, max_tokens=30, ignore_eos=True, tenant="a")
        turn = {"prompt": [5] * 20 + first.token_ids + [6], "max_tokens": 2, "logprobs": True}
        completions = [engine.generate(tenant=tenant, **turn) for tenant in ("a", "b", "", None)]
    assert [each.usage.cached_tokens for each in completions] == [48, 0, 0, 0]
    assert answers(completions) == answers(completions[:1]) * 4


def test_freed_pages_may_hold_nan(cpu_artifact):
    with infc.Engine(cpu_artifact, kv_memory=kv_memory(cpu_artifact, 14)) as engine:
        for number, fields in enumerate(MIXED):
            expected = engine.generate(**fields, tenant=f"clean {number}")
            fill_with_nan(engine, range(14))
            assert answers([engine.generate(**fields, tenant=str(number))]) == answers([expected])


def test_a_request_whose_logits_turn_nan_fails_alone_and_its_pages_are_never_hits(
    cpu_artifact, cold, tmp_path
):
    with infc.Engine(cpu_artifact, disk_cache=tmp_path, speculate="off") as engine:
        bystander = engine.generate(**LONG | {"prompt": [9] * 20})
        engine.generate(**LONG)
        support.wait_until(lambda: not engine.statistics().moving)
        pool = engine.client.kv_manager.pool
        fill_with_nan(engine, [list(pool.idle)[-2]])
        victim, spared = together(engine, [LONG, LONG | {"prompt": [9] * 20}])
        assert isinstance(victim, RequestError) and "not finite" in str(victim)
        assert answers([spared]) == answers([bystander])
        support.wait_until(lambda: len(files(tmp_path)) == 1)
        assert engine.generate(**LONG) == cold


def test_a_prompt_that_turns_nan_midway_shares_nothing(cpu_artifact):
    with infc.Engine(cpu_artifact, step_budget=1e-6) as engine:
        stage = engine.client.executor.stages[0]
        [table] = [name for name in stage.program.blocks[0].calls[0].arguments if "weight" in name]
        weights = stage.device._held[stage.addresses[table]].copy()
        # Eight rows are interleaved, so this spoils tokens 0 to 7.
        weights.reshape(-1)[: 8 * 64] = 0xFFFFFFFF
        stage.addresses[table] = stage.device.place(weights)
        program = stage.program
        stage._bodies = [stage.segment(call for block in program.blocks[:-1] for call in block.calls).run]
        results = together(engine, [{"prompt": [20] * 40 + [3] + [20] * 40}] * 2)
        assert all(isinstance(result, RequestError) for result in results)
        assert engine.statistics().pages_cached == 0


def test_the_disk_survives_a_restart_and_stays_under_its_cap(cpu_artifact, hits, tmp_path):
    assert (hits(), hits()) == (0, 128)
    room = -(-files(tmp_path)[0].stat().st_size // 4096) * 4096
    # A cap keeps the start of a prompt, which is the part that is of use alone.
    assert hits(disk_cache_size=3 * room) == hits(disk_cache_size=3 * room) == 48
    ask(cpu_artifact, LONG | {"prompt": [1] * 100}, disk_cache=tmp_path, disk_cache_size=3 * room)
    assert len(files(tmp_path)) == 3 and hits() == 0


@pytest.mark.parametrize("key", [None, "secret"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda file, other: file.write_bytes(file.read_bytes()[:-1]),
        lambda file, other: file.write_bytes(b""),
        lambda file, other: file.write_bytes(file.read_bytes()[:99] + b"\x5a\xa5" + file.read_bytes()[101:]),
        lambda file, other: file.write_bytes(file.read_bytes().replace(b"infc-kv\1", b"infc-kv\2")),
        lambda file, other: file.write_bytes(other.read_bytes()),
        lambda file, other: (file.unlink(), file.mkdir()),
    ],
)
def test_a_damaged_file_costs_only_a_miss(hits, tmp_path, damage, key):
    hits(disk_cache_key=key)
    damage(file := files(tmp_path)[-3], files(tmp_path)[0])
    assert 32 <= hits(disk_cache_key=key) < 128
    assert file.is_dir() or hits(disk_cache_key=key) == 128


def test_a_full_disk_costs_only_a_miss_and_one_notice(hits, tmp_path, monkeypatch, caplog):
    def full(self, key, page):
        yield b"the first bytes fit"
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(ChecksumCodec, "encode", full)
        assert hits() == 0
    assert caplog.text.count("No space left") == 1 and not files(tmp_path)
    assert (hits(), hits()) == (0, 128)


def test_with_a_key_neither_names_nor_bytes_show_and_only_that_key_hits(hits, tmp_path, monkeypatch):
    hits()
    plain = {file.name: file.read_bytes() for file in files(tmp_path)}
    assert [hits(disk_cache_key=key) for key in ("one", "one", "two", None)] == [0, 128, 0, 128]
    monkeypatch.setenv("INFC_DISK_CACHE_KEY", "three")
    assert (hits(), hits(disk_cache_key="three")) == (0, 128)
    sealed = [file.read_bytes() for file in files(tmp_path) if file.name not in plain]
    assert len(sealed) == 24 and not any(page[200:216] in data for page in plain.values() for data in sealed)
    assert not (tmp_path / "pages-v1").stat().st_mode & 0o077


def test_version_1_names_and_files_are_as_documented(cpu_artifact, hits, tmp_path):
    """A change that fails this makes users' caches useless, and needs a new version with a reader for this one."""

    def digest(data):
        return hashlib.blake2b(data, digest_size=20).digest()

    hits()
    key = digest(digest(json.dumps([Artifact(cpu_artifact).checksum, [[False, 0, 2]]]).encode()))
    for first in range(0, 128, 16):
        key = digest(key + struct.pack("<16i", *LONG["prompt"][first : first + 16]))
        data = (tmp_path / "pages-v1" / key.hex()).read_bytes()
        assert data[:12] == b"infc-kv\1" + struct.pack("<I", zlib.crc32(key + data[12:]))
        assert len(data) == 12 + kv_memory(cpu_artifact, 1)


@pytest.mark.slow
def test_other_weights_kv_format_or_rope_scaling_find_no_hits(checkpoint, hits, copy_of, tmp_path):
    changed = copy_of(checkpoint("llama"))
    with (changed / "model.safetensors").open("r+b") as file:
        file.seek(-4000, os.SEEK_END)
        file.write(struct.pack("<f", 0.123))
    hits()
    for model, options in (
        (changed, {}),
        (checkpoint("llama"), {"kv": "int8"}),
        (
            checkpoint("llama"),
            {"rope_scaling": {"rope_type": "linear", "factor": 2}, "max_context": support.CONTEXT},
        ),
    ):
        artifact = support.compile_for_here(model, "cpu", tmp_path / "other", **options)
        assert ask(artifact, disk_cache=tmp_path).usage.cached_tokens == 0
    assert hits() == 128


def test_one_engine_owns_the_folder_and_leaves_other_files_alone(cpu_artifact, hits, tmp_path):
    with (
        infc.Engine(cpu_artifact, disk_cache=tmp_path),
        pytest.raises(infc.InfcError, match="Another engine"),
    ):
        hits()
    for name in "notes.txt", "pages-v1/notes.txt":
        Path(tmp_path, name).write_text("mine")
    hits(disk_cache_size="16KB")
    assert len(list(tmp_path.rglob("notes.txt"))) == 2


def test_ram_that_cannot_be_pinned_costs_only_a_miss(cpu_artifact, cold, monkeypatch, caplog):
    def refuse(device, size, must_pin=False, allocate_host=CpuDevice.allocate_host):
        if must_pin:
            raise DeviceError("out of memory")
        return allocate_host(device, size)

    monkeypatch.setattr(CpuDevice, "allocate_host", refuse)
    with infc.Engine(
        cpu_artifact, kv_memory=kv_memory(cpu_artifact, 10), ram_cache="1MB", speculate="off"
    ) as engine:
        engine.generate(**LONG)
        engine.generate([2] * 159)
        assert engine.generate(**LONG) == cold
    assert caplog.text.count("No more RAM can be pinned") == 1
