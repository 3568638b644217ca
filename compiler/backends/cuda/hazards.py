"""Scans a cubin's machine code for known miscompilations. docs/miscompilations.md has their causes.

A wgmma is asynchronous: until its group has been waited for, it reads its operands and owns its accumulator.
In SASS, `gsb0` on a wgmma closes the group, and `WARPGROUP.DEPBAR.LE gsb0, N` waits until at most N groups run.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from infc.compiler.backends.cuda.sass import SassCode, SassInstruction
from infc.targets.cuda.cubin import Cubin

Scan = Callable[[SassCode, Cubin], Iterator[str]]
"""A check for one miscompilation. It yields a sentence for each instruction at fault."""

_WAIT = "WARPGROUP.DEPBAR"
_WARP_GROUP_THREADS = 128
_MERGE = re.compile(
    r"PRMT (R\d+), (\S+, 0x76.., \1\b|\1\S*, 0x(54|76)10,)"
    r"|U?P2U?R |U?LOP3.LUT (U?R\d+), \4\S*, 0x(?=\w{8},)f*[7bde]f*, U?RZ, 0xc0"
)
"""These write half a register, or bits for spilled predicates, by merging with whatever the rest holds."""


def _while_running(code: SassCode, start: int) -> set[int]:
    """Every instruction that some path reaches before the wgmma at `start` has been waited for."""
    waits = {
        index: int(each.operands.split(",")[1], 0)
        for index, each in enumerate(code.instructions)
        if each.name.startswith(_WAIT) and not each.guard
    }
    oldest = max(waits.values(), default=0) + 1
    # Each state has the number of groups closed since, counting the wgmma's own.
    seen: set[tuple[int, int]] = set()
    todo = [(start, 0)]
    while todo:
        index, closed = todo.pop()
        if closed > waits.get(index, oldest):
            continue
        instruction = code.instructions[index]
        # Another wgmma under a predicate may be skipped, which leaves this group younger.
        is_sure = not instruction.guard or (index, closed) == (start, 0)
        if instruction.is_wgmma and "gsb0" in instruction.operands and is_sure:
            closed = min(closed + 1, oldest)
        new = {(following, closed) for following in code.successors[index]} - seen
        seen |= new
        todo += new
    return {index for index, _ in seen}


def busy_registers(code: SassCode, cubin: Cubin) -> Iterator[str]:
    """An instruction writes a running wgmma's left operand, or uses its accumulator."""
    found = {}
    for start, running in enumerate(code.instructions):
        if not running.is_wgmma:
            continue
        # Descriptors, in uniform registers, are read when it starts.
        left = {name for name in running.read if name.startswith("R")}
        for index in _while_running(code, start):
            other = code.instructions[index]
            # The hardware runs products on one accumulator in order.
            is_chained = other.is_wgmma and other.written == running.written
            if other.written & left:
                found[index] = f"{other} overwrites the left operand of the wgmma at {running.address:#x}"
            elif running.written & (other.read if is_chained else other.read | other.written):
                found[index] = f"{other} uses the accumulator of the wgmma at {running.address:#x}"
    return (found[index] for index in sorted(found))


def _indices_where(code: SassCode, accepts: Callable[[SassInstruction], bool]) -> list[int]:
    return [index for index, each in enumerate(code.instructions) if accepts(each)]


def _reverse_postorder(successors: Sequence[Sequence[int]]) -> list[int]:
    """Each instruction comes after all that lead to it, other than by a loop's next turn."""
    seen, finished, path = {0}, [], [0]
    while path:
        if new := [index for index in successors[path[-1]] if index not in seen]:
            seen.add(new[-1])
            path.append(new[-1])
        else:
            finished.append(path.pop())
    return finished[::-1]


def unwritten_registers(code: SassCode, cubin: Cubin) -> Iterator[str]:
    """An instruction reads a register that no path to it has written, when it first runs."""
    successors, written = list(code.successors), [each.written for each in code.instructions]
    # A call counts as one instruction that writes all that its function does.
    for index in _indices_where(code, lambda each: each.operation == "CALL"):
        called = code.reached([index], lambda each: each.operation == "RET")
        successors[index] = [index + 1, *successors[index]]
        written[index] = frozenset(name for each in called for name in each.written)
    for index in _indices_where(code, lambda each: each.operation == "RET"):
        successors[index] = [index + 1] if code.instructions[index].guard else []
    before: dict[int, frozenset[str]] = {0: frozenset()}
    for index in _reverse_postorder(successors):
        each, known = code.instructions[index], before.pop(index)
        if missing := each.read - known - (each.written if _MERGE.match(str(each)) else frozenset()):
            yield f"{each} reads {min(missing)}, which nothing has written"
        after = known | written[index]
        for following in successors[index]:
            before[following] = before[following] | after if following in before else after


def missing_fences(code: SassCode, cubin: Cubin) -> Iterator[str]:
    """A wgmma follows a store to shared memory, or the wait for a copy there, with no proxy fence between."""
    writes = _indices_where(code, lambda each: each.operation in ("STS", "STSM", "DEPBAR"))
    for each in code.reached(writes, lambda each: each.name.startswith("FENCE.VIEW.ASYNC")):
        if each.is_wgmma:
            yield f"{each} may read shared memory that was written since the last proxy fence"


def missing_barriers(code: SassCode, cubin: Cubin) -> Iterator[str]:
    """Shared memory is written after a wait that covers only one of the program's warp groups."""
    if cubin.threads > _WARP_GROUP_THREADS:
        waits = _indices_where(code, lambda each: each.name.startswith(_WAIT))
        for each in code.reached(waits, lambda each: each.name.startswith("BAR.SYNC")):
            if each.operation in ("STS", "STSM", "LDGSTS"):
                yield f"{each} may overwrite what another warp group's wgmma still reads"


def packed_additions(code: SassCode, cubin: Cubin) -> Iterator[str]:
    for each in code.instructions:
        if each.operation == "VIADD" and "16x2" in each.name:
            yield f"{each} may have lost its constant"


def fused_clamps(code: SassCode, cubin: Cubin) -> Iterator[str]:
    for each in code.instructions:
        if cubin.capability == 90 and each.operation == "VIMNMX" and ".RELU" in each.name:
            yield f"{each} is a fused clamp, which ptxas gets wrong on sm_90"


SCANS: tuple[Scan, ...] = (
    busy_registers,
    unwritten_registers,
    missing_fences,
    missing_barriers,
    packed_additions,
    fused_clamps,
)


def find_hazards(code: SassCode, cubin: Cubin) -> dict[Scan, str]:
    """The first fault of each scan that finds any."""
    return {scan: fault for scan in SCANS if (fault := next(scan(code, cubin), None))}
