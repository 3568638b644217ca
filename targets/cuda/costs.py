"""Estimates the time of one launch on a card, from its occupancy, waves, bytes and instructions.

It ranks configurations of one kernel. Its constants are typical of recent cards, and are not measured.
"""

import math
from dataclasses import dataclass

from infc.formats.arithmetic import Arithmetic
from infc.formats.weights import round_up
from infc.targets.cuda.card import SHARED_BYTES_RESERVED, Card

MAX_REGISTERS = 255
WARP_PRODUCT = 16 * 8 * 16
"""The multiply-adds of one tensor-core instruction in fp16. Narrower numbers fill the same registers."""
_REGISTER_FILE, _SCHEDULERS = 65536, 4
_MEMORY_LATENCY, _LAUNCH_SECONDS, _PROGRAM_SECONDS = 0.6e-6, 2e-6, 2e-9
_L2_BYTES_PER_CYCLE = 32
"""For each multiprocessor."""
_CYCLES_ALONE, _CYCLES_IN_COMPANY = 2.5, 1.3
"""For one instruction: a lone warp waits for its own results, and much integer work runs at half rate."""


@dataclass(frozen=True, kw_only=True)
class LaunchCost:
    """A launch whose programs each run one loop. The figures without a comment are for one program's turn."""

    programs: int
    turns: float
    warps: int
    stages: int = 1
    registers: int
    """Of each thread."""
    shared_bytes: int = 0
    memory_bytes: float = 0
    """What has to come from the card's memory."""
    loaded_bytes: float
    """That, and what comes from L2."""
    multiply_adds: float = 0
    arithmetic: Arithmetic = "f16"
    instructions: float
    """Of each warp."""
    common_bytes: float = 0
    """What every wave reads, in all. It comes from memory each time unless L2 can keep it."""
    closing_trips: float = 0
    closing_bytes: float = 0
    """Round trips and bytes after the loop, with which split programs add their parts."""


def occupancy(work: LaunchCost, card: Card) -> int:
    """The programs that a multiprocessor holds at once. With 0, the kernel cannot run."""
    if work.shared_bytes > card.shared_bytes_per_block:
        return 0
    return min(
        card.architecture.blocks,
        card.architecture.warps // work.warps,
        _REGISTER_FILE // (32 * work.warps * round_up(work.registers, 8)),
        card.shared_bytes_per_multiprocessor // (work.shared_bytes + SHARED_BYTES_RESERVED),
    )


def waves(work: LaunchCost, card: Card) -> float:
    return work.programs / (occupancy(work, card) * card.multiprocessors)


def limits(work: LaunchCost, card: Card, programs: int) -> dict[str, float]:
    """The time that each resource alone would need for one turn of a wave."""
    clock, bandwidth = card.clock_ghz * 1e9, card.bandwidth_gb_per_second * 1e9
    on_busiest = math.ceil(programs / card.multiprocessors)
    warps = math.ceil(on_busiest * work.warps / _SCHEDULERS)
    missed = work.common_bytes / work.turns if work.common_bytes > card.l2_mb * 2**19 else 0
    tensor_core_rate = card.fp16_tflops * 1e12 / 2 / card.multiprocessors / _SCHEDULERS
    products = work.multiply_adds / work.warps / tensor_core_rate / card.speedup(work.arithmetic)
    # A buffer is filled again only once its last load has been used.
    round_trip = _MEMORY_LATENCY + max(products, work.instructions * _CYCLES_ALONE / clock)
    return {
        "memory": (programs * work.memory_bytes + missed) / bandwidth,
        "L2": on_busiest * work.loaded_bytes / _L2_BYTES_PER_CYCLE / clock,
        "tensor cores": warps * products,
        "instructions": work.instructions * max(_CYCLES_ALONE, _CYCLES_IN_COMPANY * warps) / clock,
        "latency": round_trip / max(1, work.stages - 1),
    }


def seconds(work: LaunchCost, card: Card) -> float:
    if not (resident := occupancy(work, card)):
        return math.inf

    def wave(programs: int) -> float:
        # The resources overlap, but not perfectly: two that are equally busy take a quarter longer than one.
        turn = sum(time**3 for time in limits(work, card, programs).values()) ** (1 / 3)
        closing = math.ceil(programs / card.multiprocessors) * work.closing_bytes / _L2_BYTES_PER_CYCLE
        return work.turns * turn + closing / (card.clock_ghz * 1e9)

    full, rest = divmod(work.programs, resident * card.multiprocessors)
    # Every program starts and ends with a wait. After the first wave, its neighbours' work hides most of it.
    waits = (2 + work.closing_trips) * _MEMORY_LATENCY * (1 + (full + bool(rest) - 1) / resident)
    loops = full * wave(resident * card.multiprocessors) + (wave(rest) if rest else 0)
    return _LAUNCH_SECONDS + _PROGRAM_SECONDS * work.programs + waits + loops
