"""The scans for known miscompilations, on a released cubin and on listings that are small enough to follow."""

import lzma
from pathlib import Path

import pytest

from infc.compiler.backends.cuda import hazards
from infc.compiler.backends.cuda.sass import disassemble, parse
from infc.targets.cuda.cubin import Cubin, read_cubin

RELEASED = Path(__file__).with_name("cubins") / "released_sm90_matmul.cubin.xz"
"""A matmul of SmolLM2-135M in q5_k for h100, as the compiler of artifact format 4 made it with Triton 3.7.1."""
PRODUCT = "HGMMA.64x16x16.F32 R24, R8, gdesc[UR4], R24, gsb0"
"""It reads R8 to R11, and sums in R24 to R31."""
OTHER = "HGMMA.64x16x16.F32 R24, R12, gdesc[UR4], R24, gsb0"
WRITE = "MOV R9, RZ"


def wait(groups):
    return f"WARPGROUP.DEPBAR.LE gsb0, {groups:#x}"


def faults(scan, *lines, threads=128, capability=90):
    """The instructions at fault."""
    listing = "".join(
        f"{line}\n" if line.endswith(":") else f"  /*{16 * index:04x}*/  {line} ;\n"
        for index, line in enumerate([*lines, "EXIT"])
    )
    found = scan(parse(listing), Cubin(capability, "kernel", threads, 255, 0, ()))
    return [each.partition(" at 0x")[0] for each in found]


def test_a_released_cubin_overwrites_a_running_wgmmas_operand():
    image = lzma.decompress(RELEASED.read_bytes())
    [fault] = hazards.find_hazards(parse(disassemble(image)), read_cubin(image)).values()
    assert fault.startswith("LDSM.16.M88 R42, [R17+0x6600] at 0xd90 overwrites the left operand")


@pytest.mark.parametrize(
    "line",
    [
        "MOV R8, RZ",
        "IMAD.WIDE.U32 R10, R0, 0x4, R2",
        "LDS.128 R8, [R0]",
        "LDSM.16.M88.4 R8, [R0]",
        "CS2R R10, SRZ",
        "SHFL.BFLY PT, R11, R0, 0x1, 0x1f",
        "LOP3.LUT P0, R11, R0, 0x1, RZ, 0xc0, !PT",
        "ATOMG.E.ADD.STRONG.GPU PT, R8, desc[UR8][R2.64], R0",
        "HMMA.16816.F32 R8, R12, R16, RZ",
        "HGMMA.64x32x16.F32 R0, gdesc[UR4], RZ, !UPT",
        "FADD R0, R31, R1",
        "STS.64 [R0], R30",
        "MOV R31, RZ",
        "HGMMA.64x16x16.F32 R32, R28, gdesc[UR4], R32",
        "HGMMA.64x32x16.F32 R24, gdesc[UR4], R24",
    ],
)
def test_a_running_wgmmas_registers_are_busy_until_its_wait(line):
    assert line in faults(hazards.busy_registers, PRODUCT, line, wait(0))
    assert faults(hazards.busy_registers, PRODUCT, wait(0), line, wait(0)) == []


@pytest.mark.parametrize(
    "line",
    [
        "LDS.128 R4, [R8]",
        "LDS.128 R12, [R8]",
        "MOV R32, R23",
        "STS [R0], R8",
        "ISETP.GE.AND P0, PT, R8, R9, PT",
        "FCHK P0, R8, R9",
        "UMOV UR6, UR24",
        OTHER,
    ],
)
def test_its_left_operand_may_be_read_and_its_sum_continued(line):
    assert faults(hazards.busy_registers, PRODUCT, line, wait(0)) == []


def test_fp16_sums_take_half_the_registers():
    product = "HGMMA.64x16x16.F16 R24, gdesc[UR4], R24, gsb0"
    assert faults(hazards.busy_registers, product, "MOV R27, RZ", "MOV R28, RZ", wait(0)) == ["MOV R27, RZ"]


@pytest.mark.parametrize(
    ("lines", "is_busy"),
    [
        ([PRODUCT, wait(1), WRITE], True),
        ([PRODUCT, OTHER, wait(1), WRITE], False),
        ([PRODUCT, *[OTHER] * 14, wait(15), WRITE], True),
        ([PRODUCT, *[OTHER] * 15, wait(15), WRITE], False),
        ([PRODUCT.removesuffix(", gsb0"), wait(0), WRITE], True),
        ([PRODUCT.removesuffix(", gsb0"), OTHER, wait(1), WRITE], True),
        ([PRODUCT, "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0", wait(1), WRITE], False),
        ([PRODUCT, f"@UP0 {OTHER}", wait(1), WRITE], True),
        ([PRODUCT, f"@P0 {wait(0)}", WRITE], True),
        ([".L_0:", WRITE, PRODUCT, wait(1), "@P0 BRA `(.L_0)"], True),
        ([".L_0:", WRITE, PRODUCT, OTHER, wait(1), "@P0 BRA `(.L_0)"], False),
        ([PRODUCT, "@!P0 BRA `(.L_0)", wait(0), ".L_0:", WRITE], True),
        ([PRODUCT, "BRA `(.L_0)", WRITE, ".L_0:"], False),
        ([PRODUCT, "BRA.U !UP0, `(.L_0)", WRITE, ".L_0:"], True),
        ([PRODUCT, "BRA.DIV UR4, `(.L_0)", WRITE, ".L_0:"], True),
        ([PRODUCT, "WARPSYNC.COLLECTIVE R0, `(.L_0)", "EXIT", ".L_0:", WRITE], True),
        ([PRODUCT, "BRX R0 -0x20", "EXIT", ".L_0:", WRITE], True),
        ([PRODUCT, "BSSY B0, `(.L_0)", wait(0), ".L_0:", WRITE], False),
        ([PRODUCT, "EXIT", WRITE], False),
        ([PRODUCT, "@P0 EXIT", WRITE], True),
        ([PRODUCT, "CALL.REL.NOINC `($slow)", "EXIT", "$slow:", WRITE, "RET.REL.NODEC R2 `(kernel)"], True),
        ([PRODUCT, "CALL.REL.NOINC `($slow)", WRITE, "EXIT", "$slow:", "RET.REL.NODEC R2 `(kernel)"], True),
    ],
)
def test_groups_are_counted_along_every_path(lines, is_busy):
    assert faults(hazards.busy_registers, *lines) == [WRITE] * is_busy


@pytest.mark.parametrize(
    ("lines", "is_unwritten"),
    [
        (["MOV R0, RZ"], True),
        (["UMOV UR1, URZ"], True),
        (["CS2R R0, SRZ"], False),
        (["LDC.64 R0, c[0x0][0x210]"], False),
        (["IMNMX.S64 PT, PT, R0, RZ, RZ, PT, !PT"], False),
        (["@P0 MOV R1, RZ"], False),
        (["PRMT R1, RZ, 0x7610, R1"], False),
        (["LOP3.LUT R1, R1, 0xfffffff7, RZ, 0xc0, !PT"], False),
        (["BRA `(.L_0)", "MOV R1, RZ", ".L_0:"], True),
        (["BRA `(.L_1)", ".L_0:", "BRA `(.L_2)", ".L_1:", "MOV R1, RZ", "BRA `(.L_0)", ".L_2:"], False),
        (
            ["BRA `(.L_0)", "$slow:", "MOV R1, RZ", "RET.REL.NODEC RZ", ".L_0:", "CALL.REL.NOINC `($slow)"],
            False,
        ),
    ],
)
def test_a_register_must_be_written_on_some_path_to_its_use(lines, is_unwritten):
    use = "IADD3 R2, R1, 0x1, RZ"
    assert faults(hazards.unwritten_registers, *lines, use) == [use] * is_unwritten


@pytest.mark.parametrize(
    "line",
    [
        "LOP3.LUT R0, R0, 0xffff, RZ, 0xc0, !PT",
        "LOP3.LUT R0, R0, 0x7f, RZ, 0xc0, !PT",
        "PRMT R0, R0, 0x9910, RZ",
    ],
)
def test_widening_half_a_register_in_place_is_no_merge(line):
    assert faults(hazards.unwritten_registers, line) == [line]


def test_a_loops_later_write_does_not_serve_its_first_turn():
    lines = ".L_0:", "MOV R2, R1", "MOV R1, RZ", "@P0 BRA `(.L_0)"
    assert faults(hazards.unwritten_registers, *lines) == ["MOV R2, R1"]


def test_a_wgmma_needs_a_descriptor_for_each_operand_in_shared_memory():
    shared = "HGMMA.64x16x16.F32 R24, gdesc[UR4], RZ, !UPT"
    lines = "LDS.128 R8, [RZ]", "ULDC.64 UR6, c[0x0][0x210]", PRODUCT, shared
    assert faults(hazards.unwritten_registers, *lines) == [shared]


@pytest.mark.parametrize("write", ["STS [R0], R1", "STSM.16.M88.4 [R0], R4", "DEPBAR.LE SB0, 0x2"])
def test_a_wgmma_needs_a_proxy_fence_after_a_write_to_shared_memory(write):
    fence, again = "FENCE.VIEW.ASYNC.S", "@P0 BRA `(.L_0)"
    assert faults(hazards.missing_fences, fence, ".L_0:", PRODUCT, write, again) == [PRODUCT]
    assert faults(hazards.missing_fences, ".L_0:", fence, PRODUCT, write, again) == []


@pytest.mark.parametrize("write", ["STS [R0], R1", "LDGSTS.E.BYPASS.128 [R0], desc[UR8][R2.64]"])
def test_two_warp_groups_need_a_barrier_between_a_wait_and_a_write(write):
    barrier = "BAR.SYNC.DEFER_BLOCKING 0x0"
    assert faults(hazards.missing_barriers, PRODUCT, barrier, wait(0), write, threads=256) == [write]
    assert faults(hazards.missing_barriers, PRODUCT, wait(0), barrier, write, threads=256) == []
    assert faults(hazards.missing_barriers, PRODUCT, barrier, wait(0), write, threads=128) == []
