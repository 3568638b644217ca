"""Rewrites the PTX of a miscompiled cubin, and assembles it again. No rewrite changes what the PTX computes."""

import re
from collections.abc import Callable

from infc.compiler.backends.cuda import hazards
from infc.compiler.backends.cuda.sass import disassemble, parse
from infc.targets.cuda.cubin import read_cubin

_AT_RISK = re.compile(r"\.target sm_90|\.e4m3x2|\.e5m2x2|\.[su]16x2")
"""The disassembler adds a quarter of a second, so only PTX that can meet a known fault pays for it."""
_OVERLAPS_WITH_OLD_PTXAS = re.compile(r"\.version (8\.|9\.[012]\b).*wgmma\.wait_group\S*\s+[1-9]", re.DOTALL)
_ZERO = "%opaque_zero"
_NAME = re.compile(r"%\w+")
_LEFT = re.compile(r"(?<=wgmma\.mma_async)\S+ \{[^}]*\}, \{([^}]*)\}")
"""A wgmma up to its left operand, if that is in registers."""


def _at_entry(ptx: str, lines: str) -> str:
    return re.sub(r"\.entry [^{]*\{\n", lambda found: found[0] + lines, ptx, count=1)


def _with_zero(ptx: str) -> str:
    """Define a zero that ptxas cannot fold, if it is used. A grid is less than 2**31 programs wide."""
    if _ZERO not in ptx or f".reg .b32 {_ZERO};" in ptx:
        return ptx
    return _at_entry(
        ptx, f"\t.reg .b32 {_ZERO};\n\tmov.u32 {_ZERO}, %nctaid.x;\n\tshr.u32 {_ZERO}, {_ZERO}, 31;\n"
    )


def copy_left_operands(ptx: str) -> str:
    """Give each group of wgmmas registers of its own, filled at the last moment by a copy that ptxas cannot remove.

    Triton's waits have by then ended that group's previous turn, so the next tile is still decoded meanwhile.
    """
    total = 0

    def copied(found: re.Match[str]) -> str:
        nonlocal total
        group = found[0]
        olds = dict.fromkeys(name for left in _LEFT.findall(group) for name in _NAME.findall(left))
        # The copies go before the group's fence, where its operands must be complete.
        if olds.keys() & _NAME.findall(_LEFT.sub(lambda each: each[0].replace(each[1], ""), group)):
            return group
        news = {old: f"%left{number}" for number, old in enumerate(olds, total)}
        total += len(news)
        copies = "".join(f"xor.b32 {new}, {old}, {_ZERO};\n\t" for old, new in news.items())
        return copies + _NAME.sub(lambda name: news.get(name[0], name[0]), group)

    ptx = re.sub(r"wgmma\.fence.*?wgmma\.commit_group", copied, ptx, flags=re.DOTALL)
    return _at_entry(ptx, f"\t.reg .b32 %left<{total}>;\n") if total else ptx


def wait_for_every_group(ptx: str) -> str:
    return re.sub(r"(wgmma\.wait_group\.sync\.aligned\s+)\d+", r"\g<1>0", ptx)


def copy_fp8_pairs(ptx: str) -> str:
    """Keep ptxas from merging two conversions into one register while their bytes are also used alone."""
    return re.sub(
        r"cvt\.rn\.satfinite\.e\dm\dx2\.\w+\s+(%\w+),[^;]*;",
        rf"\g<0> {{ .reg .b16 zero; cvt.u16.u32 zero, {_ZERO}; xor.b16 \1, \1, zero; }}",
        ptx,
    )


def _separate(ptx: str, first: str, second: str, separator: str) -> str:
    """Put the separator before each `second` line that follows a `first` line with no separator between."""
    lines, is_due = [], False
    for line in ptx.splitlines(keepends=True):
        if is_due and re.search(second, line):
            lines.append(f"\t{separator};\n")
            is_due = False
        is_due = (is_due or bool(re.search(first, line))) and separator.split()[0] not in line
        lines.append(line)
    return "".join(lines)


def add_proxy_fences(ptx: str) -> str:
    """Anything may have been written before a label."""
    writes = r"^\S+:|st\.shared|stmatrix|cp\.async\.wait"
    return _separate(ptx, writes, r"wgmma\.fence", "fence.proxy.async.shared::cta")


def add_barriers(ptx: str) -> str:
    """Anything may be written after a branch, and threads may diverge there."""
    writes = r"\bbra\b|st\.shared|stmatrix|cp\.async\.c[ag]"
    return _separate(ptx, r"wgmma\.wait_group", writes, "bar.sync 0")


def split_packed_additions(ptx: str) -> str:
    return re.sub(
        r"add\.([su]16)x2\s+(%\w+), (%\w+), ([^;]+);",
        r"{ .reg .b16 a, b, c, d; .reg .b32 pair; mov.b32 {a, b}, \3; mov.b32 pair, \4; mov.b32 {c, d}, pair; "
        r"add.\1 a, a, c; add.\1 b, b, d; mov.b32 \2, {a, b}; }",
        ptx,
    )


def hide_lower_bounds(ptx: str) -> str:
    """ptxas fuses a clamp only if it sees that the lower bound is 0."""
    ptx = re.sub(r"(min|max)\.relu\.s32\s+(%\w+)([^;]*);", r"\1.s32 \2\3; max.s32 \2, \2, 0;", ptx)
    return re.sub(r"(max\.s32\s+%\w+,\s*%\w+,\s*)0;", rf"\1{_ZERO};", ptx)


_REWRITES: dict[hazards.Scan, tuple[Callable[[str], str], ...]] = {
    hazards.busy_registers: (copy_left_operands, wait_for_every_group),
    hazards.unwritten_registers: (copy_fp8_pairs,),
    hazards.missing_fences: (add_proxy_fences,),
    hazards.missing_barriers: (add_barriers,),
    hazards.packed_additions: (split_packed_additions,),
    hazards.fused_clamps: (hide_lower_bounds,),
}
"""The rewrites for each scan's hazard, in the order to try them."""


def apply_workarounds(
    ptx: str, cubin: bytes, assemble: Callable[[str], bytes]
) -> tuple[str, bytes, str | None]:
    """Returns the PTX, the cubin that was assembled from exactly that, and any hazard that no rewrite removed."""
    if not _AT_RISK.search(ptx):
        return ptx, cubin, None
    untried = {scan: list(rewrites) for scan, rewrites in _REWRITES.items()}
    # Where ptxas unrolls the loop, the cubin may have no hazard by luck. The PTX would still break the manual's rule.
    if _OVERLAPS_WITH_OLD_PTXAS.search(ptx) and _LEFT.search(ptx):
        cubin = assemble(ptx := _with_zero(untried[hazards.busy_registers].pop(0)(ptx)))
    while found := hazards.find_hazards(parse(disassemble(cubin)), read_cubin(cubin)):
        rewritten = ptx
        for scan in found:
            before = rewritten
            while untried[scan] and rewritten == before:
                rewritten = untried[scan].pop(0)(rewritten)
        if rewritten == ptx:
            return ptx, cubin, next(iter(found.values()))
        ptx = _with_zero(rewritten)
        cubin = assemble(ptx)
    return ptx, cubin, None
