"""Kernels of one mma or wgmma, laid out as the PTX manual says, and hard inputs for them.

Matrices are arrays of codes, with one more axis in front for the programs. B is given as N by K.
"""

import numpy as np

BITS = {"f16": 16, "bf16": 16, "tf32": 32, "e4m3": 8, "e5m2": 8, "s8": 8, "u8": 8, "s4": 4, "e2m1": 4}
FIELDS = {
    "f32": (8, 23),
    "f16": (5, 10),
    "bf16": (8, 7),
    "tf32": (8, 23),
    "e4m3": (4, 3),
    "e5m2": (5, 2),
    "e2m1": (2, 1),
}
"""Bits of exponent and of mantissa."""
_GROUP, _THREAD = np.arange(32)[:, None] // 4, np.arange(32)[:, None] % 4


def _words(codes, bits):
    """Packs the last axis, the lowest bits first."""
    each = (
        codes.astype("u4").reshape(*codes.shape[:-1], -1, 32 // bits) % 2**bits
        if bits < 32
        else codes[..., None]
    )
    return (each.astype("u4") << np.arange(0, 32, bits, dtype="u4")).sum(-1, dtype="u4")


def _left_fragments(left, bits):
    words = _words(left, bits).reshape(len(left), -1, 16, left.shape[-1] * bits // 32)
    index = np.arange(words.shape[-1] // 2)
    return words[:, :, _GROUP + 8 * (index % 2), _THREAD + 4 * (index // 2)]


def _places_of_totals(rows, columns):
    index, warp = np.arange(columns // 2), np.arange(rows // 16)[:, None, None]
    return slice(None), 16 * warp + _GROUP + 8 * (index // 2 % 2), 8 * (index // 4) + 2 * _THREAD + index % 2


def _registers(first, count):
    return "{" + ", ".join(f"%r{first + index}" for index in range(count)) + "}"


def _run(card, middle, fragments, totals, *more):
    """Each thread loads its row of `fragments` into %r10 and on, and its totals into %r100 and on."""
    places = _places_of_totals(*totals.shape[1:])
    own, threads = totals[places], 2 * totals.shape[1]
    body = f"mad.lo.u32 %r0, %block, {threads}, %t;\n"
    for pointer, first, count in (0, 100, own.shape[-1]), (1, 10, fragments.shape[-1]):
        body += f"mad.wide.u32 %a{pointer}, %r0, {4 * count}, %a{pointer};\n"
        body += "".join(f"ld.global.b32 %r{first + i}, [%a{pointer}+{4 * i}];\n" for i in range(count))
    body += middle + "".join(f"st.global.b32 [%a0+{4 * i}], %r{100 + i};\n" for i in range(own.shape[-1]))
    result = np.empty_like(totals)
    result[places] = card.run(body, own, fragments, *more, threads=threads, programs=len(totals))[0]
    return result


def mma(card, kinds, left, right, totals, form="", scales=None, edit=str):
    """`scales` are a word for each thread, for A and for B, and then the text of their selectors."""
    bits, total = BITS[kinds[0]], "s32" if kinds[0][0] in "su" else "f32"
    words = _words(right, bits)
    count = words.shape[-1] // 4
    fragments = [_left_fragments(left, bits)[:, 0], words[:, _GROUP, _THREAD + 4 * np.arange(count)]]
    operands = [
        _registers(100, 4),
        _registers(10, 2 * count),
        _registers(10 + 2 * count, count),
        _registers(100, 4),
    ]
    if scales:
        fragments += [scales[0][..., None], scales[1][..., None]]
        operands += ["%r16", scales[2], "%r17", scales[3]]
    types = f"{total}.{kinds[0]}.{kinds[1]}.{total}"
    middle = f"mma.sync.aligned.m16n8k{left.shape[-1]}.row.col{(form or '.{}').format(types)} {', '.join(operands)};\n"
    return _run(card, edit(middle), np.concatenate(fragments, -1), totals)


def shared_image(matrix, bits, swizzle, transposed):
    """16 KB that hold the matrix in one of the manual's canonical layouts, and its descriptor without the address."""
    row, depth = np.indices(matrix.shape[1:])
    size, width = bits // 8, max(swizzle, 16)
    if not transposed:
        leading, stride = 128, 1024
        at = (
            row % 8 * width
            + row // 8 * stride
            + depth * size % 16
            + depth * size // 16 * (16 if swizzle else leading)
        )
    else:
        along, deeper = 16 * width, 8 * width
        leading, stride = (along, deeper) if swizzle else (deeper, along)
        at = row * size % width + row * size // width * along + depth % 8 * width + depth // 8 * deeper
    at ^= (at >> 7) % (width // 16) << 4
    image = np.zeros((len(matrix), 16384 // size), f"u{size}")
    image[:, at // size] = matrix
    return image.view("u1"), {0: 0, 128: 1, 64: 2, 32: 3}[
        swizzle
    ] << 62 | stride // 16 << 32 | leading // 16 << 16


def wgmma(
    card,
    kinds,
    left,
    right,
    totals,
    swizzle=0,
    transposed=False,
    in_shared=False,
    adds=True,
    sign=1,
    edit=str,
):
    bits, columns, is_float = BITS[kinds[0]], right.shape[1], kinds[0][0] not in "su"
    images, layouts = zip(
        *(shared_image(each, bits, swizzle, transposed) for each in (left, right)), strict=True
    )
    options = [sign, 1] * is_float + [int(transposed)] * (1 + in_shared) * (bits == 16)
    operands = [
        _registers(100, columns // 2),
        "%d0" if in_shared else _registers(10, 4),
        "%d1",
        "%p0",
        *map(str, options),
    ]
    copy = "ld.global.v4.b32 {0}, [%a2+{1}]; st.shared.v4.b32 [%r1+{1}], {0};"
    shape = f"m64n{columns}k{256 // bits}.{'f32' if is_float else 's32'}.{'.'.join(kinds)}"
    middle = f"""
mad.wide.u32 %a2, %block, 32768, %a2; mad.wide.u32 %a2, %t, 16, %a2; mad.lo.u32 %r1, %t, 16, %smem;
{"".join(copy.format(_registers(2, 4), at) for at in range(0, 32768, 2048))}
fence.proxy.async;
bar.sync 0;
bfe.u32 %r1, %smem, 4, 14; cvt.u64.u32 %d2, %r1;
add.u64 %d0, %d2, {layouts[0]:#x}; add.u64 %d1, %d2, {layouts[1] + 1024:#x};
setp.ne.u32 %p0, {int(adds)}, 0;
wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.{shape} {", ".join(operands)};
wgmma.commit_group.sync.aligned;
wgmma.wait_group.sync.aligned 0;
"""
    return _run(card, edit(middle), _left_fragments(left, bits), totals, np.concatenate(images, 1))


def hard_numbers(random, kind, shape):
    """Finite codes. Programs take turns: near 1, a wider range, every exponent, subnormal, and mostly zero."""
    if kind[0] in "su":
        return random.integers(0, 2 ** int(kind[1:]), shape).astype("u4")
    exponent_bits, mantissa_bits = FIELDS[kind]
    bias, turn = 2 ** (exponent_bits - 1) - 1, np.arange(shape[0]).reshape(-1, 1, 1) % 5
    spread = np.array([1, 5, min(bias, 30), 2, 4])[turn]
    exponent = np.where(turn == 3, 0, bias) + random.integers(-spread, spread + 1, shape)
    codes = np.clip(exponent, 0, 2 * bias) << mantissa_bits | random.integers(0, 2**mantissa_bits, shape)
    codes *= (turn != 4) | (random.random(shape) < 0.3)
    return (codes | random.integers(0, 2, shape) << exponent_bits + mantissa_bits).astype("u4")


def hard_product(kinds, programs, rows, depth=None):
    """A, B and C. In every third program the products nearly cancel in pairs, and in every fourth C is zero."""
    random, bits = np.random.default_rng(programs), BITS[kinds[0]]
    shapes = [(programs, each, depth or 256 // bits) for each in (rows, 8)]
    left, right = (hard_numbers(random, *each) for each in zip(kinds, shapes, strict=True))
    left[::3, :, 1::2], right[::3, :, 1::2] = left[::3, :, ::2] ^ 1 << bits - 1, right[::3, :, ::2]
    left[::3, :, 1] ^= 1
    totals = hard_numbers(random, "s32" if kinds[0][0] in "su" else "f32", (programs, rows, 8))
    totals[::4] = 0
    return left, right, totals
