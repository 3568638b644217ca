"""Each check of a running kernel fires on a small kernel that breaks its rule, and not on that kernel mended."""

import numpy as np
import pytest

from infc.runtime.devices.cuda.driver import CudaError
from ptx_products import hard_product, wgmma
from ptx_support import Card, module

START = """mad.lo.u32 %r8, %t, 16, %smem; xor.b32 %r7, %t, 32; mad.lo.u32 %r9, %r7, 16, %smem;
mad.wide.u32 %d8, %t, 16, %a0; mad.wide.u32 %d9, %r7, 16, %a0; mad.wide.u32 %d7, %t, 16, %a1;
setp.lt.u32 %p0, %t, 32; mov.u32 %r0, %t;
"""
"""Of two warps. [%r8] and [%d8] are a thread's own, and [%r9] and [%d9] its partner's in the other warp."""
BARRIER = "bar.sync 0;"
COPY = "cp.async.cg.shared.global [%r8], [%d7], 16; cp.async.commit_group;"
WAIT = "griddepcontrol.wait;"
KEEP = "st.global.b32 [%d8], %r0;"


def run(body, card=None, **options):
    words = np.arange(1000, 1256, dtype="u4")
    return (card or Card.simulated(90)).run(START + body, words, words, **{"threads": 64} | options)[0][::4]


@pytest.mark.parametrize(
    ("body", "mend", "message"),
    [
        ("st.shared.b32 [%r8], %t; ? ld.shared.b32 %r0, [%r9];", BARRIER, "race in shared memory"),
        (
            "st.shared.b32 [%r8], %t; ? st.shared.b32 [%r9], %t;",
            BARRIER,
            "race in shared.*writes.*wrote at line 14",
        ),
        (
            f"st.shared.b32 [%r8], 0; {BARRIER} @%p0 ld.shared.b32 %r0, [%r9]; ? st.shared.b32 [%r8], 1;",
            BARRIER,
            "race",
        ),
        (
            "st.shared.b32 [%r8], %t; ? ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, _, _, _}, [%r9];",
            BARRIER,
            "race",
        ),
        (
            "st.shared.b32 [%r8], 0; ? red.shared.add.u32 [%r9], 1; red.shared.add.u32 [%r8], 1;",
            BARRIER,
            "race|unwritten",
        ),
        ("st.global.b32 [%d8], %t; ? ld.global.b32 %r0, [%d9];", BARRIER, "race in global memory"),
        (
            f"{KEEP} {BARRIER} ld.global.b32 %r0, [%d9]; ? st.global.b32 [%d8], 7;",
            BARRIER,
            "race in global memory",
        ),
        (f"{COPY} ? ld.shared.b32 %r0, [%r8];", "cp.async.wait_group 0;", "reads.*before the wait"),
        (
            f"{COPY} cp.async.wait_group 1; ? ld.shared.b32 %r0, [%r8];",
            "cp.async.wait_all;",
            "before the wait",
        ),
        (f"{COPY} ? st.shared.b32 [%r8], %t;", "cp.async.wait_all;", "writes.*before the wait"),
        (f"{COPY} {BARRIER} cp.async.wait_all; ? ld.shared.b32 %r0, [%r9];", BARRIER, "race|before the wait"),
        (
            "cp.async.ca.shared.global [%r8], [%d7], 4; ? cp.async.wait_group 0; ld.shared.b32 %r0, [%r8];",
            "cp.async.commit_group;",
            "before the wait",
        ),
        (
            f"? ld.shared.b32 %r0, [%r8]; add.f32 %r0, %r0, %r0; {KEEP}",
            "st.shared.b32 [%r8], 0;",
            "unwritten.*line 14",
        ),
        (f"st.shared.b8 [%r8], 0; ld.shared.b32 %r0, [%r8]; ? {KEEP}", "and.b32 %r0, %r0, 255;", "unwritten"),
        (
            f"ld.shared.b32 %r0, [%r8]; st.shared.b32 [%r8+4], %r0; ld.shared.b32 %r0, [%r8+4]; ? {KEEP}",
            "mov.b32 %r0, 0;",
            "unwritten",
        ),
        (
            f"ld.shared.b32 %r0, [%r8]; @%p0 mov.b32 %r0, 0; ? {KEEP}",
            "selp.b32 %r0, %r0, 1, %p0;",
            "unwritten",
        ),
        (
            "? ld.shared.b32 %r0, [%r8]; setp.lt.s32 %p1, %r0, 0; @%p1 ret;",
            "st.shared.b32 [%r8], 0;",
            "unwritten",
        ),
        (
            "add.u32 %r0, %smem, 49152; ? ld.shared.b32 %r0, [%r0];",
            "sub.u32 %r0, %r0, 4;",
            "outside the 49152 bytes",
        ),
        ("sub.u32 %r0, %smem, 4; ? st.shared.b32 [%r0], 0;", "add.u32 %r0, %r0, 4;", "offset -4 are outside"),
        (
            "add.u32 %r8, %r8, 8; ? st.shared.v4.b32 [%r8], {%t, %t, %t, %t};",
            "add.u32 %r8, %r8, 8;",
            "MISALIGNED",
        ),
        ("add.u64 %d8, %d8, 4; ? ld.global.b64 %d0, [%d8];", "add.u64 %d8, %d8, 4;", "MISALIGNED"),
        (f"add.u64 %d7, %a1, 8; ? {COPY}", "add.u64 %d7, %d7, 8;", "MISALIGNED"),
        ("? ld.global.b32 %r0, [%d8+16];", "mov.u64 %d8, %a0;", "outside their allocation of 1024 bytes"),
        ("? prefetch.global.L2 [%d8+16];", "mov.u64 %d8, %a0;", "ILLEGAL_ADDRESS"),
        (
            "mov.b32 %r0, 1040; ? cp.async.bulk.prefetch.L2.global [%a0], %r0;",
            "mov.b32 %r0, 1024;",
            "ILLEGAL_ADDRESS",
        ),
        ("? ld.global.b32 %r0, [%d0];", "mov.u64 %d0, %a0;", "MISALIGNED|in no allocation"),
        (
            ".local .b32 depot[4]; mov.b32 %r0, 16; ? st.local.b32 [%r0], 0;",
            "mov.b32 %r0, depot;",
            "local memory",
        ),
        ("again: ? @%p0 bra again;", "not.pred %p0, %p0;", "has not ended after 100000"),
        ("? @%p0 bar.sync 1, 64;", "@!%p0 bar.arrive 1, 64;", "barrier that cannot fill"),
        (
            "setp.lt.u32 %p1, %t, 5; ? @%p1 bra other; bar.sync 0; ret; other: bar.warp.sync -1;",
            "mov.pred %p1, 0;",
            "different instructions",
        ),
        ("? @%p0 trap;", "ret;", "trapped"),
    ],
)
def test_a_fault_and_its_mend(body, mend, message):
    cards = Card.simulated(90), Card.simulated(90)
    cards[0].driver.instruction_limit = 100_000
    with pytest.raises(CudaError, match=message):
        run(body.replace("?", ""), cards[0])
    run(body.replace("?", mend), cards[1], programs=1 if "global.b32 [" in body else 4)


def test_a_fault_names_its_kernel_program_warp_and_line():
    message = r"\(in probe, program \(2, 0, 0\), warp 1, at line 15 of its PTX, `@%p1 trap;`\)"
    with pytest.raises(CudaError, match=message):
        run("setp.eq.and.u32 %p1, %block, 2, !%p0;\n@%p1 trap;", programs=4)


def test_a_barrier_for_two_warps_does_not_order_the_third():
    body = """setp.ge.u32 %p1, %t, 64; @%p0 st.shared.b32 [%smem], 1; @!%p1 bar.sync 1, 64;
    @READER ld.shared.b32 %r0, [%smem];"""
    run(body.replace("READER", "!%p1"), threads=96, programs=2)
    with pytest.raises(CudaError, match="race"):
        run(body.replace("READER", "%p1"), threads=96, programs=2)


def test_warps_may_store_neighbouring_bytes_or_the_same_ones():
    body = f"""add.u32 %r1, %smem, %r7; shr.u32 %r2, %t, 5; and.b32 %r3, %t, 31; mad.lo.u32 %r2, %r3, 2, %r2;
    add.u32 %r2, %r2, %smem; st.shared.b8 [%r2], %t;
    st.shared.b32 [%smem+64], 9; ld.shared.b32 %r4, [%smem+64]; {BARRIER} ld.shared.u8 %r0, [%smem+1];
    add.u32 %r0, %r0, %r4; {KEEP}"""
    assert set(run(body)) == {32 + 9}


def test_programs_may_store_the_same_bytes_and_read_them_after_their_own_barrier():
    body = f"st.global.b32 [%d8+4], %t; {BARRIER} ld.global.b32 %r0, [%d9+4]; {KEEP}"
    assert run(body, programs=3000).tolist() == [t ^ 32 for t in range(64)]


def test_the_last_program_to_arrive_sees_what_all_stored():
    body = f"""mad.wide.u32 %d0, %block, 4, %a1; st.global.b32 [%d0], %block; {BARRIER}
    setp.ne.u32 %p0, %t, 0; @%p0 ret;
    atom.global.acq_rel.gpu.add.u32 %r0, [%a0], 1; setp.ne.u32 %p0, %r0, 4999; @%p0 ret;
    mov.b32 %r1, 0; mov.b32 %r2, 0;
    next: mad.wide.u32 %d0, %r1, 4, %a1; ld.global.cg.b32 %r3, [%d0]; add.u32 %r2, %r2, %r3;
    add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 5000; @%p0 bra next; st.global.b32 [%a0], %r2;"""
    total, _ = Card.simulated(89).run(
        body, np.zeros(1, "u4"), np.zeros(5000, "u4"), threads=64, programs=5000
    )
    assert total == sum(range(5000))


@pytest.mark.parametrize(
    "look", ["atom.global.add.u32 %r0, [%a0], 0", "ld.acquire.gpu.global.u32 %r0, [%a0]"]
)
@pytest.mark.parametrize("first_to_wait", [0, 9000])
def test_a_program_may_only_wait_for_one_that_has_started(look, first_to_wait):
    """Later programs run on several threads."""
    body = f"""setp.ne.u32 %p0, %t, 0; @%p0 ret;
    atom.global.add.u32 %r1, [%a0+4], 1; red.global.add.u32 [%a0], 1; setp.lt.u32 %p0, %r1, {first_to_wait}; @%p0 ret;
    again: {look}; setp.le.u32 %p0, %r0, GOAL; @%p0 bra again;"""
    Card.simulated(90).run(body.replace("GOAL", "%r1"), np.zeros(2, "u4"), programs=10_000)
    with pytest.raises(CudaError, match="waits for one that has not started"):
        Card.simulated(90).run(body.replace("GOAL", "9999"), np.zeros(2, "u4"), programs=10_000)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"ld.global.b32 %r0, [%d7]; prefetch.global.L2 [%d8]; {COPY} {WAIT} {KEEP}", None),
        (f"setp.ne.u32 %p1, %block, 1; @%p1 ret; {WAIT}", None),
        ("", "every program left before"),
        (f"{KEEP} {WAIT}", "used memory before.*it wrote"),
        (f"red.global.add.u32 [%d8], 1; {WAIT}", "used memory before.*it wrote"),
        (f"@%p0 {WAIT} {KEEP}", "used memory before.*warp 1"),
        (f"ld.global.b32 %r0, [%d8]; {WAIT} {KEEP}", "writes an allocation that a kernel has read before"),
    ],
)
def test_an_early_start_may_only_read_what_no_kernel_writes(body, message):
    if not message:
        run(body, overlapping=True, programs=3)
        return
    with pytest.raises(CudaError, match=message):
        run(body, overlapping=True, programs=3)


@pytest.mark.parametrize(
    ("order", "message"), [(1, "read an allocation that kernels write"), (-1, "has read before")]
)
def test_the_rule_of_early_reads_holds_across_launches(order, message):
    card = Card.simulated(90)
    bodies = f"{WAIT} st.global.b32 [%a0], 1;", f"ld.global.b32 %r0, [%a0]; {WAIT}"
    functions = [card.load(module(body, 1, 90).encode(), 1, 32) for body in bodies]
    stream, address = card.driver.create_stream(), card.driver.allocate(16)
    for function in functions[::order]:
        card.driver.launch(function, (1, 1, 1), 32, 0, stream, [address], True)
    with pytest.raises(CudaError, match=message):
        card.driver.synchronize_stream(stream)


_COMMIT, _DONE = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
_CHANGE = "st.shared.b32 [%smem+16384], 12345;"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (_COMMIT, f"{_COMMIT} add.f32 %r1, %r100, %r100;", "reads an accumulator"),
        (_COMMIT, f"{_COMMIT} mov.b32 %r101, 0;", "writes an accumulator"),
        (_COMMIT, f"{_COMMIT} mov.b32 %r1, %r100; add.f32 %r1, %r1, %r1;", "an accumulator"),
        (_COMMIT, f"{_COMMIT} mov.b32 %r12, 0;", "changes a register while a wgmma reads it"),
        (_COMMIT, f"{_COMMIT} {_CHANGE}", "changes shared memory.*while a wgmma reads it"),
        (_COMMIT, "", "reads an accumulator"),
        (_DONE, _DONE.replace("0", "1"), "reads an accumulator"),
        (_DONE, f"{_DONE} {_CHANGE}", "race in shared memory"),
        ("fence.proxy.async;", "", "no fence.proxy.async"),
        ("wgmma.fence.sync.aligned;", "", "no wgmma.fence"),
        ("st.shared.v4.b32 [%r1+16384], {%r2, %r3, %r4, %r5};", "", "unwritten shared memory"),
        (
            _COMMIT,
            f"{_COMMIT} add.u32 %r1, %r12, 1; mov.b32 %r2, %r100; st.shared.b32 [%smem+40000], 1;",
            None,
        ),
        (_DONE, f"{_DONE} mov.b32 %r12, 0; {BARRIER} {_CHANGE}", None),
    ],
)
def test_a_wgmma_owns_its_operands_until_its_wait(old, new, message):
    def product(edit):
        return wgmma(Card.simulated(90), ("f16", "f16"), *hard_product(("f16", "f16"), 2, 64), edit=edit)

    if not message:
        np.testing.assert_array_equal(product(lambda text: text.replace(old, new)), product(str))
        return
    with pytest.raises(CudaError, match=message):
        product(lambda text: text.replace(old, new))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate.b32 %r0, %r1;", "does not know this instruction"),
        ("add.ftz.u32 %r0, %r1, %r2;", r"does not know \.ftz"),
        ("ld.global.L3::soon.b32 %r0, [%a0];", r"does not know \.L3::soon"),
        ("add.u32 %r0, %r1, %r2, %r3;", "does not know these operands"),
        ("add.f32 %r0, %r1, %r2, %r3;", "takes 3 operands"),
        ("add.u32 %r0, %r1, %nowhere;", "%nowhere is not declared"),
        ("add.u32 %d0, %r1, %r2;", "register of 32 bits"),
        ("bra nowhere;", "no label nowhere"),
        (".callprototype ()_ ();", "does not know the statement"),
        ("tcgen05.fence::before_thread_sync;", "no tensor memory"),
        ("cp.async.bulk.commit_group;", "no tensor memory accelerator"),
    ],
)
def test_what_the_simulator_does_not_know_is_an_error_even_if_it_never_runs(line, message):
    with pytest.raises(CudaError, match=f"INVALID_PTX: probe cannot be simulated: .*{message}.* at line 15 "):
        run(f"ret;\n{line}")


def test_counters_tell_what_ran():
    card = Card.simulated(89)
    body = """setp.lt.u32 %p0, %t, 5; @%p0 ld.global.v2.b32 {%r0, %r1}, [%a0]; st.global.b16 [%a0+8], 0;
    @%p0 red.global.add.u32 [%a0+12], 1;"""
    for _ in range(2):
        card.run(body, np.zeros(4, "u4"), threads=64, programs=3)
    counters = card.driver.counters
    # A kernel has four instructions before its body, and one after.
    expected = {"launches": 2, "programs": 6, "instructions": 6 * 2 * (4 + 4 + 1)}
    expected |= {"bytes_loaded": 6 * 5 * (8 + 4), "bytes_stored": 6 * (64 * 2 + 5 * 4)}
    assert vars(counters.kernels["probe"]) == vars(counters.total) == expected
    assert counters.bytes_to_device == counters.bytes_to_host == 32
