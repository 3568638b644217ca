"""Defaults follow a container's limits. The cgroup trees are made up, in the layout of the kernel's documentation."""

import math
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

import infc
import support
from infc.artifact.schema.stages import StagePlan
from infc.host import cgroups, processor
from infc.host.processor import usable_memory
from infc.runtime.core.builder import _ram_slots
from infc.runtime.loading import sizing
from infc.runtime.loading.sizing import host_pool
from infc.targets.traits import CUDA_TRAITS
from infc.utils.sizes import GB

V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "35 30 0:30 {top} /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    "36 30 0:31 {top} /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
    "37 30 0:32 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
V1_GROUPS = "5:cpuset:/\n4:memory:{0}\n3:cpu,cpuacct:{0}\n0::/\n"
DOCKER = V2, "0::/\n", {"memory.max": 2 * GB, "memory.high": "max", "cpu.max": "150000 100000"}
TREES = {
    "docker": (*DOCKER, 2 * GB, 1.5),
    "systemd's MemoryMax and CPUQuota": (
        V2,
        "0::/system.slice/infc.service\n",
        {
            "system.slice/infc.service/memory.max": 3 * GB,
            "system.slice/infc.service/cpu.max": "400000 100000",
            "system.slice/other.service/memory.max": GB,
        },
        3 * GB,
        4,
    ),
    "a tighter parent, and memory.high": (
        V2,
        "0::/pod/app\n",
        {
            "pod/app/memory.max": 8 * GB,
            "pod/app/cpu.max": "max 100000",
            "pod/memory.high": 4 * GB,
            "pod/cpu.max": "50000 100000",
        },
        4 * GB,
        0.5,
    ),
    "version 1, with only its own group mounted": (
        V1.format(top="/docker/1f"),
        V1_GROUPS.format("/docker/1f"),
        {
            "memory/memory.limit_in_bytes": 6 * GB,
            "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {5 * GB}\nhierarchical_memsw_limit 1",
            "cpu,cpuacct/cpu.cfs_quota_us": 200000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
        5 * GB,
        2,
    ),
    "version 1, nested": (
        V1.format(top="/a\\040b"),
        V1_GROUPS.format("/a b/job/step"),
        {
            "memory/job/step/memory.limit_in_bytes": 9223372036854771712,
            "memory/job/memory.limit_in_bytes": 2 * GB,
            "cpu,cpuacct/job/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
        },
        2 * GB,
        math.inf,
    ),
    "no cgroups": ("", "", {}, math.inf, math.inf),
}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """On a machine with 512 GB and 64 cores."""

    def write(mounts, groups, limits):
        files = {
            "proc/self/mountinfo": "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts,
            "proc/self/cgroup": groups,
        }
        for name, text in (
            files | {f"sys/fs/cgroup/{name}": f"{each}\n" for name, each in limits.items()}
        ).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    sysconf = os.sysconf
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(10_000, 10_064))
    monkeypatch.setattr(
        os,
        "sysconf",
        lambda name: 512 * GB // sysconf("SC_PAGE_SIZE") if name == "SC_PHYS_PAGES" else sysconf(name),
    )
    return write


@pytest.mark.parametrize("tree", TREES)
def test_the_tightest_limit_counts(confine, tree):
    *files, memory, cores = TREES[tree]
    confine(*files)
    assert (processor.usable_memory(), processor.usable_cores()) == (
        min(memory, 512 * GB),
        math.ceil(min(cores, 64)),
    )


@pytest.mark.parametrize(("memory", "workers"), [(2 * GB, 1), (6 * GB, 5), ("max", 16)])
def test_the_compiler_starts_the_workers_that_fit(confine, memory, workers):
    confine(V2, "0::/\n", {"memory.max": memory})
    with processor.worker_threads() as pool:
        assert pool._max_workers == workers


@pytest.mark.parametrize(
    ("stated", "weights", "pool"),
    [(None, 0.1, 1), (None, 1, 0.5), (None, 3, 0.25), (64 * GB, 1, 0.5), (GB, 0.5, 0.5)],
)
def test_the_pool_leaves_room_for_the_weights_and_the_process(confine, stated, weights, pool):
    confine(*DOCKER)
    assert (
        host_pool(
            StagePlan(target="cpu", memory=stated, layers=(0, 1), kv_tokens=None),
            int(weights * GB),
            usable_memory(),
            1,
        )
        == pool * GB
    )


def test_the_kv_pool_and_the_ram_cache_fit_a_container(cpu_artifact, confine, monkeypatch):
    confine(*DOCKER)
    # As a model with a long context would, it asks for more than there is.
    monkeypatch.setattr("infc.runtime.loading.sizing._wanted_pages", lambda *arguments: 1 << 24)
    with infc.Engine(cpu_artifact) as engine:
        pipeline = engine.client.executor
        assert 0.9 * GB < support.kv_memory(cpu_artifact, pipeline.pages) <= GB
        assert len(engine.generate("abc", max_tokens=3, ignore_eos=True).token_ids) == 3

        pipeline.stage_infos = [replace(stage, traits=CUDA_TRAITS) for stage in pipeline.stage_infos]
        slots = _ram_slots(SimpleNamespace(ram_cache=None), pipeline, sharers=1, is_staging=False)
        assert 0.24 * GB < support.kv_memory(cpu_artifact, slots["pages"]) <= 0.25 * GB


def test_a_stated_size_may_take_the_room_of_mapped_weights(cpu_artifact, confine, monkeypatch, caplog):
    confine(*DOCKER)
    # As if the weights took 1 GB.
    monkeypatch.setattr(
        sizing, "host_pool", lambda stage, _, *rest, **named: host_pool(stage, GB, *rest, **named)
    )
    with infc.Engine(cpu_artifact, kv_memory=0.9 * GB) as engine:
        assert support.kv_memory(cpu_artifact, engine.client.executor.pages) == pytest.approx(
            0.9 * GB, rel=0.01
        )
    assert "for the weights, which may be read from disk again" in caplog.text
