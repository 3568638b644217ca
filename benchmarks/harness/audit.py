"""Reads a launch's disassembly for known miscompilations and for what makes it fast, which needs no card."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import KernelLaunch
from infc.compiler.backends.cuda.hazards import find_hazards
from infc.compiler.backends.cuda.sass import SassCode, disassemble, parse
from infc.compiler.lowering.kernels import lower
from infc.formats.arithmetic import ARITHMETIC_BITS
from infc.runtime.checks.kernels import kernel_functions
from infc.targets.catalog import cards
from infc.targets.cuda.card import Card
from infc.targets.cuda.cubin import read_cubin
from infc.templates.kernels import Attention, Kernel, Linear

MAX_INSTRUCTIONS = 6
"""For each weight, in the main loop of a decode step, in the formats below."""
_LEAN_FORMATS = {"q4_k", "q5_k", "q6_k"}
_PRODUCTS = {
    "f16": r"HG?MMA",
    "f16acc": r"HMMA\.16816\.F16",
    "int8": r"IG?MMA",
    "fp8": r"QG?MMA",
    "fp4": r"OMMA",
}
_STORE_BYTES = {"U8": 1, "U16": 2, "64": 8, "128": 16, "2": 8, "4": 16}
"""By the last suffix of an STS, or of an STSM, which counts matrices. With none of these it is 4."""
_GLOBAL_WRITES = "ST", "STG", "ATOM", "ATOMG", "RED", "REDG"


@dataclass(frozen=True)
class AuditReport:
    """What the audit of one launch found."""

    faults: list[str]
    instructions_per_weight: float | None
    """This is counted only in a matmul for few tokens."""


def _product_loops(code: SassCode) -> list[list[str]]:
    """The instructions' names in each innermost loop that uses tensor cores."""
    names = [each.name for each in code.instructions]
    loops = [
        (start, end)
        for end, each in enumerate(code.instructions)
        if each.operation == "BRA"
        and (start := code.target(end)) is not None
        and any("MMA" in name for name in names[start:end])
    ]
    return [
        names[start : end + 1]
        for start, end in loops
        if not any(start <= first and last < end for first, last in loops)
    ]


def _bulk_bytes(kernel: Linear | Attention, launch: KernelLaunch) -> float:
    """What an iteration reads of the cache, or of the activations and the weights' main planes. The rest is narrow."""
    config = launch.config
    if isinstance(kernel, Attention):
        # A latent is both key and value, and its rotated key is narrow.
        width = kernel.cache.width * (1 if kernel.is_latent else 2)
        return config["tile_keys"] * width * kernel.cache.format.code_bytes
    # The main plane has the largest power of two of a code's bits.
    bits = min(
        sum(1 << each.format.bits.bit_length() - 1 for each in output.matrices) for output in kernel.outputs
    )
    # A lone token's activations stay in the program.
    activations = (config["tile_tokens"] > 1) * config["tile_tokens"] * ARITHMETIC_BITS[launch.arithmetic]
    return config["tile_columns"] * config["warp_splits"] * (config["tile_rows"] * bits + activations) / 8


def _has_one_turn(kernel: Linear | Attention, launch: KernelLaunch) -> bool:
    """Whether one tile holds all of a matmul's columns, so that no load could overlap a product."""
    return isinstance(kernel, Linear) and kernel.columns <= launch.config["tile_columns"]


def _decodes_in_registers(kernel: Linear | Attention, launch: KernelLaunch) -> bool:
    is_lean = isinstance(kernel, Linear) and _LEAN_FORMATS.issuperset(each.name for each in kernel.formats)
    return is_lean and bool(launch.config["decode_in_registers"])


def _shared_bytes_stored(name: str) -> int:
    return name.startswith("STS") * _STORE_BYTES.get(name.rpartition(".")[2], 4)


def _loop_faults(loop: list[str], kernel: Linear | Attention, launch: KernelLaunch) -> Iterator[str]:
    if not any(re.match(_PRODUCTS[launch.arithmetic], name) for name in loop):
        yield f"its main loop does not multiply in {launch.arithmetic}"
    wide = 16 * 32 * launch.warps * sum(bool(re.fullmatch(r"LDGSTS\S*\.128", name)) for name in loop)
    if wide < (needed := _bulk_bytes(kernel, launch)) and not _has_one_turn(kernel, launch):
        yield f"only {wide:,} of a turn's {needed:,.0f} bytes come by asynchronous 128-bit loads"
    if ARITHMETIC_BITS[launch.arithmetic] == 16 and _decodes_in_registers(kernel, launch):
        # A loop may store the operand that it makes, which is smaller than its weights.
        stored = 32 * launch.warps * sum(map(_shared_bytes_stored, loop))
        if stored >= 2 * launch.config["tile_rows"] * launch.config["tile_columns"]:
            yield "its decoded weights go through shared memory"


def _waits_in_time(code: SassCode) -> bool:
    """It may load early what no launch writes. Only the simulator, which sees addresses, can check those loads."""
    early = code.reached([0], lambda each: each.operation == "ACQBULK")
    return (
        any(each.operation == "ACQBULK" for each in early)
        and not any(each.operation in _GLOBAL_WRITES for each in early)
        # Loads through the read-only cache may be moved across the wait, or see old data after it.
        and not any(".CONSTANT" in each.name for each in code.instructions)
    )


def audit(kernel: Kernel, launch: KernelLaunch, cubin: bytes, card: Card) -> AuditReport:
    code, figures = parse(disassemble(cubin)), read_cubin(cubin)
    names, loops = [each.name for each in code.instructions], _product_loops(code)
    faults, per_weight = list(find_hazards(code, figures).values()), None
    if spilled := figures.stack_bytes:
        faults.append(f"it spills {spilled} bytes")
    if launch.shared_bytes > card.shared_bytes_per_block:
        faults.append(f"it needs {launch.shared_bytes:,} bytes of shared memory")
    if launch.overlaps and not _waits_in_time(code):
        faults.append("it may use memory before the launch that it overlaps has ended")
    if isinstance(kernel, Linear | Attention) and "tile_rows" in launch.config:
        # A loop of a few iterations may be unrolled whole.
        if not any(re.match(_PRODUCTS[launch.arithmetic], name) for name in names):
            faults.append(f"it does not multiply in {launch.arithmetic} on tensor cores")
        faults += [fault for loop in loops for fault in _loop_faults(loop, kernel, launch)]
    if isinstance(kernel, Linear) and launch.name.endswith(("_one", "_few")) and loops:
        matrices = max(len(output.matrices) for output in kernel.outputs)
        tile = math.prod(launch.config[name] for name in ("tile_rows", "tile_columns", "warp_splits"))
        weights = matrices * tile / (32 * launch.warps)
        per_weight = max(map(len, loops)) / weights
        if per_weight > MAX_INSTRUCTIONS and _decodes_in_registers(kernel, launch):
            faults.append(f"it takes {per_weight:.1f} instructions for each weight")
    return AuditReport([f"{launch.name} for {card.name}: {fault}" for fault in faults], per_weight)


def audit_card(artifact: Artifact, target: str) -> list[AuditReport]:
    """Audits every launch that an artifact has for one of the shipped cards."""
    own, context = artifact.manifest.cards[target], artifact.manifest.model.max_context
    return [
        audit(lower(function, context), launch, artifact.read(launch.cubin), cards()[target])
        for function in kernel_functions(artifact, own.kernels.__contains__)
        for launch in own.kernels[function.name]
    ]


def summarize(reports: Sequence[AuditReport]) -> tuple[str, list[str]]:
    """The range of instructions for each weight, and all faults."""
    counts = [report.instructions_per_weight for report in reports if report.instructions_per_weight]
    return f"{min(counts):.1f} to {max(counts):.1f}", [fault for report in reports for fault in report.faults]
