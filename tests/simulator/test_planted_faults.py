"""Edits of the PTX that Triton made for our kernels. Each is a pattern, so that it outlives changes to templates."""

import re
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from infc.artifact.reader import Artifact
from infc.runtime.checks.kernels import KernelCheck, kernel_functions, random_step, step_limits
from infc.runtime.devices.cuda.device import CudaDevice
from infc.runtime.devices.cuda.driver import CudaError
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import cards

pytestmark = pytest.mark.slow


def number(change):
    return lambda found: f"{found[1]}{change(int(found[2], 0))}{found[3]}"


def until(text):
    """Looks ahead to some text, with no barrier on the way."""
    return rf"(?=(?:(?!bar\.sync).)*?{text})"


STORE, LOAD, ANY = r"(?:st\.shared|stmatrix)", r"(?:ld\.shared|ldmatrix)", r"[^;]*"
# A pattern, what replaces it, and what the fault must say. With nothing there, wrong numbers will do.
EDITS = {
    "no barrier between a store and a load": (
        rf"({STORE}{ANY};[\s\w/]*)bar\.sync\s+0;{until(LOAD)}",
        r"\1",
        "race",
    ),
    "no barrier between a load and a store": (
        rf"({LOAD}{ANY};\s*)bar\.sync\s+0;{until(STORE)}",
        r"\1",
        "race",
    ),
    "no barrier after the wait for copies": (
        r"(cp\.async\.wait_group\s+[1-9]\d*;\s*)bar\.sync\s+0;",
        r"\1",
        "race|before the wait",
    ),
    "no barrier before a buffer is filled again": (
        rf"((?:ldmatrix|wgmma\.wait)(?:(?!bar\.sync|ldmatrix|wgmma).)*)bar\.sync\s+0;{until('cp.async.c[ag]')}",
        r"\1",
        "race|wgmma reads",
    ),
    "a barrier for too few threads": (
        r"bar\.sync\s+0;",
        "bar.sync 0, 32;",
        "race|unwritten|counts|before the wait",
    ),
    "no wait for copies": (r"cp\.async\.wait_group\s+\d+;", "", "before the wait"),
    "a wait that leaves one more group of copies": (
        r"(cp\.async\.wait_group\s+)([1-9]\d*)(;)",
        number(lambda n: n + 1),
        "before the wait",
    ),
    "copies that are not committed": (r"cp\.async\.commit_group;", "", "before the wait"),
    "no wait for a wgmma": (r"wgmma\.wait_group\S*\s+0;", "", "wgmma"),
    "a wait that leaves one more wgmma": (
        r"(wgmma\.wait_group\S*\s+)(\d+)(;)",
        number(lambda n: n + 1),
        "wgmma",
    ),
    "a wgmma that is not committed": (r"wgmma\.commit_group\S*;", "", "wgmma"),
    "no proxy fence": (r"fence\.proxy\.async\S*;", "", "fence.proxy.async"),
    "no wait for the launch before": (r"griddepcontrol\.wait;", "", "the launch that it overlaps"),
    "a store to shared memory left out": (rf"(?:@%p\d+ )?{STORE}{ANY};", "", "unwritten"),
    "a misaligned load from shared memory": (
        rf"(ld\.shared\.v[24]\.b32{ANY}\+)(\d+)(\])",
        number(lambda n: n + 4),
        "MISALIGNED",
    ),
    "a misaligned store": (
        r"(st\.global\.v[24]\.b32 \[ %rd\d+ \+ )(\d+)( \])",
        number(lambda n: n + 4),
        "MISALIGNED",
    ),
    "a load beyond shared memory": (rf"({LOAD}{ANY}\+)(\d+)(\])", number(lambda n: n + 2**17), "outside"),
    "a store with no predicate": (r"@%p\d+ (st\.global)", r"\1", ""),
    "a store with the opposite predicate": (r"@(%p\d+ st\.global)", r"@!\1", ""),
    "a load with the opposite predicate": (r"@(%p\d+ ld\.global)", r"@!\1", ""),
    "a store to shared memory by the other lanes": (r"@(%p\d+ st\.shared)", r"@!\1", ""),
    "the opposite branch": (r"@(%p\d+ bra)", r"@!\1", ""),
    "a bound that is one too high": (r"setp\.lt\.s32", "setp.le.s32", ""),
    "a choice the wrong way round": (r"(selp\.f32\s+%r\d+), (\S+), (\S+),", r"\1, \3, \2,", ""),
    "a sum from the wrong lane": (
        r"(shfl\.sync\.bfly\.b32\s+%r\d+, %r\d+, )(\d+)(, 31, -1;\s*add\.f32)",
        number(lambda n: n ^ 3),
        "",
    ),
    "a shuffle the wrong way": (
        r"shfl\.sync\.bfly(\S*\s+%r\d+, %r\d+, \d+, 31, -1;\s*add\.f32)",
        r"shfl.sync.down\1",
        "",
    ),
    "the lane for the thread": (r"%tid\.x", "%laneid", ""),
    "another axis of the grid": (r"%ctaid\.y", "%ctaid.x", ""),
    "a longer shift left": (r"(shl\.b32\s+%r\d+, %r\d+, )(\d+)(;)", number(lambda n: n + 1), ""),
    "a longer shift right": (r"(shr\.u32\s+%r\d+, %r\d+, )(\d+)(;)", number(lambda n: n + 1), ""),
    "a narrower field": (r"(bfe\.u32\s+%r\d+, %r\d+, \d+, )(\d+)(;)", number(lambda n: n - 1), ""),
    "a mask without its top bit": (
        r"(and\.b32\s+%r\d+, %r\d+, )([1-9]\d*)(;)",
        number(lambda n: n - 2 ** (n.bit_length() - 1)),
        "",
    ),
    "other bytes": (r"(prmt\.b32\s+%r\d+, \S+ \S+ )(0x\w{4})U?(;)", number(lambda n: n ^ 1), ""),
    "a longer stride": (r"(mul\.lo\.s32\s+%r\d+, %r\d+, )(\d\d+)(;)", number(lambda n: n + 16), ""),
    "elements of twice the size": (
        r"(mad\.wide\.[su]32\s+%rd\d+, %r\d+, )([24])(,)",
        number(lambda n: 2 * n),
        "",
    ),
    "a copy that reads half": (r"(cp\.async\.cg[^;]*0x10), %r\d+;", r"\1, 8;", ""),
    "fragments that are not transposed": (r"(ldmatrix\S*)\.trans", r"\1", ""),
    "an mma with its registers out of order": (r"(mma\.sync[^}]*\}, \{ )(%r\d+), (%r\d+)", r"\1\3, \2", ""),
    "an mma of unsigned bytes": (r"(mma\.sync\S*)\.s8\.s8", r"\1.u8.s8", ""),
    "a wgmma that forgets its totals": (r"(wgmma\.mma_async[^;]*%rd\d+), %p\d+", r"\1, 0", ""),
    "a difference for a sum": (r"add\.f32", "sub.f32", ""),
    "the halves of a pair swapped": (r"(cvt\.rn\.f16x2\.f32\s+%r\d+), (%r\d+), (%r\d+)", r"\1, \3, \2", ""),
}
TRIES = 8


class Bench:
    """Runs one launch of an artifact with its PTX edited."""

    def __init__(self, artifact, target):
        self.artifact, self.target = artifact, target
        self.driver = SimulatedDriver([simulated_card(cards()[target])], [artifact])
        self.launches = {}
        with closing(self.device(self.driver)) as device:
            for function in kernel_functions(artifact):
                for rows in device.check_sizes(function.name):
                    for launch in device.launches(function.name, rows):
                        self.launches[launch.cubin] = launch, function, rows

    def device(self, driver):
        return CudaDevice(driver, driver.cards()[0], self.artifact, self.target)

    def sites(self, pattern):
        """The middle match in each launch."""
        for launch, function, rows in self.launches.values():
            ptx = self.artifact.ptx(launch).decode()
            if matches := list(re.finditer(pattern, ptx, re.DOTALL)):
                yield self, (launch, function, rows), matches[len(matches) // 2]

    def outcome(self, launch, function, rows, ptx):
        """The fault's message, or the kernel check's finding."""
        driver = SimulatedDriver(self.driver.cards())
        cubin = self.artifact.file(launch.cubin).read_bytes()
        driver.images = self.driver.images | {cubin: replace(self.driver.images[cubin], ptx=ptx.encode())}
        driver.instruction_limit = 10**7
        step = random_step(function, rows, *step_limits(self.artifact))
        try:
            with closing(self.device(driver)) as device, KernelCheck(function, step, device) as trial:
                # The first run shows the simulator which allocations the kernel writes.
                trial.run(function.name)
                return trial.check()
        except CudaError as fault:
            return str(fault)


@pytest.fixture(scope="module")
def benches(toy, cards_artifact):
    return Bench(toy("h100"), "h100"), Bench(Artifact(cards_artifact), "rtx3090")


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_caught_unless_it_leaves_the_result_as_it_was(benches, name):
    pattern, new, message = EDITS[name]
    sites, counts = [site for bench in benches for site in bench.sites(pattern)], Counter()
    sample = sites[:: -(-len(sites) // TRIES) or 1]

    def is_caught():
        return counts["fault"] or (counts["wrong numbers"] and not message)

    # Some matches are in code that a trial does not reach, so the rest are tried until one counts.
    for bench, trial, match in *sample, *sites:
        if counts.total() >= len(sample) and is_caught():
            break
        ptx, edit = match.string, new(match) if callable(new) else match.expand(new)
        found = bench.outcome(*trial, ptx[: match.start()] + edit + ptx[match.end() :])
        if isinstance(found, str):
            assert "INVALID_PTX" not in found
            counts["fault" if re.search(message, found) else "another fault"] += 1
        elif not found.passed:
            counts["wrong numbers"] += 1
        else:
            assert found.error <= 2 * bench.outcome(*trial, ptx).error, (trial[0].name, match[0])
            counts["no change"] += 1
    print(f"{name}: {dict(counts)}")
    assert is_caught()
