"""Reads what a cubin says about itself: its architecture, registers, parameters and main loop."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

# Attribute codes in the .nv.info sections.
_BLOCK_SIZE, _FRAME_SIZE, _PARAMETER, _REGISTERS = 0x10, 0x11, 0x17, 0x2F
_CUDA_MACHINE = 190
# An instruction is 128 bits, and the lowest nine name its operation.
_BRANCH = 0x147
# In fp16, int8, fp8 and fp4.
_WARP_PRODUCTS, _WARP_GROUP_PRODUCTS = {0x03C, 0x037, 0x07A, 0x07F}, {0x1F0, 0x1F1, 0x1F3}


@dataclass(frozen=True)
class Loop:
    """The instruction counts of one loop of machine code."""

    instructions: int
    warp_products: int
    """Its tensor-core instructions for one warp, each 16 by 8 by 256 bits. Hopper has others as well."""


@dataclass(frozen=True)
class Cubin:
    capability: int
    """The architecture: 89 for sm_89."""
    entry: str
    threads: int
    registers: int
    stack_bytes: int
    """Local memory per thread, which is where spilled registers go."""
    parameter_sizes: tuple[int, ...]
    main_loop: Loop | None = None
    """The longest innermost loop that uses tensor cores, unless it was unrolled whole."""


def runs_on(built_for: int, card: int) -> bool:
    """Cubins run on later cards of their generation, except Triton's sm_90a and sm_120a kinds."""
    return card == built_for or (built_for // 10 == card // 10 == 8 and card > built_for)


def _sections(image: bytes) -> Iterator[tuple[bytes, bytes]]:
    table, size, count, names_index = struct.unpack_from("<40xQ10xHHH", image)
    headers = [struct.unpack_from("<I20xQQ", image, table + index * size) for index in range(count)]
    names = image[headers[names_index][1] :]
    for name, start, length in headers:
        yield names[name : names.index(0, name)], image[start : start + length]


def _main_loop(code: bytes, capability: int) -> Loop | None:
    words = [low for low, _ in struct.iter_unpack("<qq", code)]
    operations, loops, outside = [word & 0x1FF for word in words], [], 0
    for end, word in enumerate(words, 1):
        # The distance counts 32-bit words from the next instruction. From sm_90 on, its low byte lies apart.
        distance = word >> 34 << 8 | word >> 16 & 0xFF if capability >= 90 else word >> 34
        if word & 0x1FF == _BRANCH and distance < 0:
            body = operations[(start := end + distance // 4) : end]
            if start >= outside and (_WARP_PRODUCTS | _WARP_GROUP_PRODUCTS).intersection(body):
                outside = end
                loops.append(Loop(len(body), sum(map(body.count, _WARP_PRODUCTS))))
    return max(loops, key=lambda loop: loop.instructions, default=None)


def read_cubin(image: bytes) -> Cubin:
    """Parse a cubin that holds one kernel; anything else raises ValueError."""
    try:
        magic, abi, machine, flags = struct.unpack_from("<4s4xB9xH28xI", image)
        if magic != b"\x7fELF" or machine != _CUDA_MACHINE:
            raise ValueError("not a cubin")
        sections = dict(_sections(image))
        records = b"".join(data for name, data in sections.items() if name.startswith(b".nv.info"))
        found: dict[int, list[bytes]] = {}
        offset = 0
        while offset < len(records):
            form, code, length = struct.unpack_from("<BBH", records, offset)
            # Only form 4 has a payload; the others keep their value in the length field.
            length = length if form == 4 else 0
            found.setdefault(code, []).append(records[offset + 4 : offset + 4 + length])
            offset += 4 + length
        parameters = sorted(struct.unpack_from("<6xHI", record) for record in found[_PARAMETER])
        [entry] = [name.removeprefix(b".text.") for name in sections if name.startswith(b".text.")]
        capability = (flags >> 8 if abi >= 8 else flags) & 0xFF
        return Cubin(
            capability=capability,
            entry=entry.decode(),
            threads=struct.unpack_from("<I", found[_BLOCK_SIZE][0])[0],
            registers=struct.unpack_from("<4xI", found[_REGISTERS][0])[0],
            stack_bytes=max(struct.unpack_from("<4xI", record)[0] for record in found[_FRAME_SIZE]),
            parameter_sizes=tuple(bits >> 18 for _, bits in parameters),
            main_loop=_main_loop(sections[b".text." + entry], capability),
        )
    except (struct.error, IndexError, KeyError) as error:
        raise ValueError("damaged cubin") from error
