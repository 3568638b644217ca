"""Estimates the time of one launch on a card, from its occupancy, waves, bytes and instructions.

It ranks configurations of one kernel. Its constants are typical of recent cards, and are not measured.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import geometric_mean

from infc.formats.arithmetic import ARITHMETIC_BITS, Arithmetic
from infc.formats.weights import round_up
from infc.targets.cuda.card import SHARED_BYTES_RESERVED, Card
from infc.targets.cuda.cubin import Cubin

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
    """The work of a launch whose programs each run one loop. Figures with no comment are for one turn of a loop."""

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

    def as_compiled(self, cubin: Cubin, shared_bytes: int) -> "LaunchCost":
        """A copy with a cubin's own figures in place of the predicted ones."""
        cost = replace(self, registers=cubin.registers, shared_bytes=shared_bytes)
        if not (loop := cubin.main_loop):
            return cost
        products = loop.warp_products * WARP_PRODUCT * 16 // ARITHMETIC_BITS[self.arithmetic] * self.warps
        return replace(cost, instructions=loop.instructions, multiply_adds=products or self.multiply_adds)


def occupancy(cost: LaunchCost, card: Card) -> int:
    """The programs that a multiprocessor holds at once. With 0, the kernel cannot run."""
    if cost.shared_bytes > card.shared_bytes_per_block:
        return 0
    return min(
        card.architecture.blocks,
        card.architecture.warps // cost.warps,
        _REGISTER_FILE // (32 * cost.warps * round_up(cost.registers, 8)),
        card.shared_bytes_per_multiprocessor // (cost.shared_bytes + SHARED_BYTES_RESERVED),
    )


def limits(cost: LaunchCost, card: Card, programs: int) -> dict[str, float]:
    """The time that each resource alone would need for one turn of a wave."""
    clock, bandwidth = card.clock_ghz * 1e9, card.bandwidth_gb_per_second * 1e9
    on_busiest = math.ceil(programs / card.multiprocessors)
    warps = math.ceil(on_busiest * cost.warps / _SCHEDULERS)
    missed = cost.common_bytes / cost.turns if cost.common_bytes > card.l2_mb * 2**19 else 0
    tensor_core_rate = card.fp16_tflops * 1e12 / 2 / card.multiprocessors / _SCHEDULERS
    products = cost.multiply_adds / cost.warps / tensor_core_rate / card.speedup(cost.arithmetic)
    # A buffer is filled again only once its last load has been used.
    round_trip = _MEMORY_LATENCY + max(products, cost.instructions * _CYCLES_ALONE / clock)
    return {
        "memory": (programs * cost.memory_bytes + missed) / bandwidth,
        "L2": on_busiest * cost.loaded_bytes / _L2_BYTES_PER_CYCLE / clock,
        "tensor cores": warps * products,
        "instructions": cost.instructions * max(_CYCLES_ALONE, _CYCLES_IN_COMPANY * warps) / clock,
        "latency": round_trip / max(1, cost.stages - 1),
    }


def seconds(cost: LaunchCost, card: Card) -> float:
    if not (resident := occupancy(cost, card)):
        return math.inf

    def wave(programs: int) -> float:
        # The resources overlap, but not perfectly: two that are equally busy take a quarter longer than one.
        turn = sum(time**3 for time in limits(cost, card, programs).values()) ** (1 / 3)
        closing = math.ceil(programs / card.multiprocessors) * cost.closing_bytes / _L2_BYTES_PER_CYCLE
        return cost.turns * turn + closing / (card.clock_ghz * 1e9)

    full, rest = divmod(cost.programs, resident * card.multiprocessors)
    # Every program starts and ends with a wait. After the first wave, its neighbours' work hides most of it.
    waits = (2 + cost.closing_trips) * _MEMORY_LATENCY * (1 + (full + bool(rest) - 1) / resident)
    loops = full * wave(resident * card.multiprocessors) + (wave(rest) if rest else 0)
    return _LAUNCH_SECONDS + _PROGRAM_SECONDS * cost.programs + waits + loops


def mean_seconds(costs: Iterable[LaunchCost], card: Card) -> float:
    return geometric_mean(seconds(cost, card) for cost in costs)
