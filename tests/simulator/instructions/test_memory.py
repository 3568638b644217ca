"""Loads, stores, atomics and asynchronous copies."""

import operator

import numpy as np
import pytest

BYTES = np.random.default_rng(0).integers(0, 256, (32, 16), "u1")
OWN = "mad.wide.u32 %a0, %t, 16, %a0; mad.wide.u32 %a1, %t, 16, %a1; mad.lo.u32 %r9, %t, 16, %smem;\n"
"""Each thread has 16 bytes of each array, and of shared memory."""
_REGISTERS = {8: "%h", 16: "%h", 32: "%r", 64: "%d"}


@pytest.mark.parametrize(("bits", "count"), [(b, n) for b in _REGISTERS for n in (1, 2, 4) if b * n <= 128])
@pytest.mark.parametrize("space", ["shared", "shared::cta", "local", "generic shared", "generic local"])
def test_vectors_go_through_every_space_in_order(card, bits, count, space):
    names = [f"{_REGISTERS[bits]}{index}" for index in range(count)]
    form, size = f"{f'.v{count}' * (count > 1)}.b{bits}", bits // 8
    forwards, backwards = ("{" + ", ".join(each) + "}" for each in (names, names[::-1]))
    body = OWN + ".local .align 16 .b8 depot[48]; mov.u64 %d9, depot; add.u64 %d9, %d9, 16;"
    body += "cvt.u64.u32 %d9, %r9;" * ("shared" in space)
    if space.startswith("generic"):
        body += f"cvta.{space.split()[1]}.u64 %d9, %d9;"
    there, here = ("", "") if space.startswith("generic") else (f".{space}", ".global")
    body += f"""ld{here}{form} {forwards}, [%a1]; st{there}{form} [%d9+16], {forwards};
    ld{there}{form} {backwards}, [%d9+16]; st{here}{form} [%a0], {forwards};"""
    expected = np.zeros_like(BYTES)
    expected[:, : size * count] = BYTES.reshape(32, -1, size)[:, :count][:, ::-1].reshape(32, -1)
    np.testing.assert_array_equal(card.run(body, 0 * BYTES, BYTES)[0], expected)


@pytest.mark.parametrize("kind", ["s8", "u8", "s16", "u16", "s32", "u32"])
def test_a_load_extends_to_its_register(card, kind):
    body = OWN + f"ld.global.{kind} %d0, [%a1+4]; ld.global.{kind} %r0, [%a1+4]; add.u64 %a0, %a0, 16;"
    [found, _] = card.run(
        body + "st.global.b64 [%a0+-16], %d0; st.global.b32 [%a0+-8], %r0;", 0 * BYTES, BYTES
    )
    expected = BYTES[:, 4:].copy().view(f"{kind[0].replace('s', 'i')}{int(kind[1:]) // 8}")[:, 0].astype("i8")
    assert found.view("i8")[:, 0].tolist() == expected.tolist()
    assert found.view("u4")[:, 2].tolist() == expected.astype("u4").tolist()


@pytest.mark.parametrize(
    ("load", "store"),
    [
        ("ld.global.ca", "st.global.wb"),
        ("ld.global.cg.L2::128B", "st.global.cg"),
        ("ld.global.cs", "st.global.wt"),
        ("ld.global.cv", "st.global.cs"),
        ("ld.global.nc.L1::no_allocate", "st.global.L1::evict_last"),
        ("ld.global.L1::evict_first.L2::cache_hint", "st.global.L2::cache_hint"),
        ("ld.volatile.global", "st.volatile.global"),
        ("ld.global.gpu.acquire", "st.global.sys.release"),
        ("ld.relaxed.cta.global", "st.relaxed.gpu.global"),
    ],
)
def test_hints_orders_prefetches_and_fences_change_no_value(recent_card, load, store):
    policy = ", %d9" * ("hint" in load)
    body = f"""{OWN} createpolicy.fractional.L2::evict_first.b64 %d9, 1.0;
    prefetch.global.L2 [%a1]; prefetch.global.L2::evict_last [%a1+4]; cp.async.bulk.prefetch.L2.global [%a1], 16;
    {load}.v2.b64 {{%d0, %d1}}, [%a1]{policy}; fence.acq_rel.gpu; membar.gl; fence.sc.cta;
    {store}.v2.b64 [%a0], {{%d0, %d1}}{policy};"""
    np.testing.assert_array_equal(recent_card.run(body, 0 * BYTES, BYTES)[0], BYTES)


def test_a_parameter_may_be_chosen_by_its_address(card):
    body = """and.b32 %r0, %t, 1; setp.eq.u32 %p0, %r0, 0; mov.b64 %d0, p1; mov.b64 %d1, p2;
    selp.b64 %d2, %d0, %d1, %p0; ld.param.b64 %d3, [%d2]; ld.global.b32 %r1, [%d3];
    mad.wide.u32 %d4, %t, 4, %a0; st.global.b32 [%d4], %r1;"""
    found, _, _ = card.run(body, np.zeros(32, "u4"), np.uint32([5]), np.uint32([9]))
    assert found.tolist() == [5, 9] * 16


def test_a_load_may_replace_its_own_address(card):
    text = "mad.lo.u32 %r9, %t, 4, %smem; st.shared.b32 [%r9], $1; ld.shared.b32 %r9, [%r9]; mov.b32 $0, %r9"
    assert card.each(text, "u4", words := BYTES.view("u4")[:, 0]).tolist() == words.tolist()


_WHOLE = {
    "add": operator.add,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "exch": lambda old, b: b,
    "inc": lambda old, b: 0 if old >= b else old + 1,
    "dec": lambda old, b: b if old == 0 or old > b else old - 1,
    "cas": lambda old, b: 77 if old == b else old,
}


def atomically(card, form, space, old, given, instruction="atom"):
    """Each thread has its own place. Returns what that holds afterwards, and what the instruction gave."""
    bits, size = 8 * old.itemsize, old.itemsize
    a, b, c = (f"{_REGISTERS[bits]}{index}" for index in range(3))
    place = "[%r9]" if space == ".shared" else "[%a0]"
    body = f"""mad.wide.u32 %a0, %t, {size}, %a0; mad.wide.u32 %a1, %t, {size}, %a1; mad.lo.u32 %r9, %t, 8, %smem;
    ld.global.b{bits} {a}, [%a0]; ld.global.b{bits} {b}, [%a1]; st{space}.b{bits} {place}, {a};
    {instruction}{space}.{form} {f"{a}, " * (instruction == "atom")}{place}, {b}{", 77" * ("cas" in form)};
    ld.volatile{space}.b{bits} {c}, {place}; st.global.b{bits} [%a0], {c}; st.global.b{bits} [%a1], {a};"""
    return card.run(body, old, given)


@pytest.mark.parametrize("space", [".global", ".shared", ""])
def test_atomics_on_integers(card, space):
    forms = [f"{name}.{kind}" for name in ("min", "max") for kind in ("s32", "u32", "s64", "u64")]
    forms += [f"{name}.b{bits}" for name in ("and", "or", "xor", "exch", "cas") for bits in (32, 64)]
    for form in *forms, "add.u32", "add.s32", "add.u64", "inc.u32", "dec.u32", "cas.b16":
        name, kind = form.split(".")
        old, given = BYTES.view(f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}").T[:2].copy()
        old[:4], old[4] = given[:4], 0
        expected = [
            _WHOLE[name](*both) % 256**old.itemsize for both in zip(old.tolist(), given.tolist(), strict=True)
        ]
        for instruction in ("atom", "red")[: 1 + (name not in ("exch", "cas"))]:
            new, returned = atomically(card, form, space, old, given, instruction)
            assert new.view(f"u{old.itemsize}").tolist() == expected and (returned == old).all(), form


@pytest.mark.parametrize("space", [".global", ".shared"])
@pytest.mark.parametrize(
    ("form", "kind"), [("f32", "f4"), ("f64", "f8"), ("noftz.f16", "f2"), ("noftz.f16x2", "f2")]
)
def test_atomic_sums_of_floats(card, space, form, kind):
    old, given = np.random.default_rng(0).normal(size=(2, 32 * (1 + form.endswith("x2")))).astype(kind)
    words = [each.view("u4" if form.endswith("x2") else kind) for each in (old, given)]
    new, returned = atomically(card, f"add.{form}", space, *words)
    assert (new.view(kind) == old + given).all() and (returned.view(kind) == old).all()


def test_an_atomic_sum_of_a_vector(recent_card):
    old, given = np.random.default_rng(0).normal(size=(2, 32, 4)).astype("f4")
    vector = "{%r0, %r1, %r2, %r3}"
    body = f"""{OWN} ld.global.v4.b32 {vector}, [%a1];
    atom.global.gpu.acq_rel.add.v4.f32 {vector}, [%a0], {vector}; st.global.v4.b32 [%a1], {vector};"""
    new, returned = recent_card.run(body, old, given)
    assert (new == old + given).all() and (returned == old).all()


def test_every_thread_of_many_programs_draws_another_ticket(card):
    body = "atom.global.add.u32 %r0, [%a0], 1; mad.wide.u32 %d0, %r0, 4, %a1; red.global.add.u32 [%d0], 1;"
    counter, drawn = card.run(body, np.zeros(1, "u4"), np.zeros(8000 * 64, "u4"), threads=64, programs=8000)
    assert counter == len(drawn) and (drawn == 1).all()


@pytest.mark.parametrize(("form", "size"), [("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)])
@pytest.mark.parametrize("limit", ["", ", %r8", ", %p0"])
def test_an_asynchronous_copy_fills_what_it_does_not_read_with_zeros(card, form, size, limit):
    body = f"""{OWN} rem.u32 %r8, %t, {size + 1}; setp.lt.u32 %p0, %t, 9;
    st.shared.v4.b32 [%r9], {{%t, %t, %t, %t}};
    cp.async.{form}.shared.global [%r9], [%a1], {size}{limit}; cp.async.commit_group;
    cp.async.cg.shared.global.L2::128B [%r9+512], [%a1], 16; cp.async.commit_group; cp.async.wait_group 1;
    ld.shared.v2.b64 {{%d0, %d1}}, [%r9]; st.global.v2.b64 [%a0], {{%d0, %d1}}; cp.async.wait_all;"""
    lanes, columns = np.arange(32, dtype="u4")[:, None], np.arange(16)
    real = {"": size, ", %r8": lanes % (size + 1), ", %p0": size * (lanes >= 9)}[limit]
    expected = np.where(columns < size, BYTES * (columns < real), lanes.repeat(4, 1).view("u1"))
    np.testing.assert_array_equal(card.run(body, 0 * BYTES, BYTES)[0], expected)
