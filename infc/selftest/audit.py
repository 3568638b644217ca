"""Reads a launch's disassembly for what makes it fast, which needs no card."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from infc.artifact.arithmetic import BITS
from infc.artifact.cubin import read_cubin
from infc.artifact.manifest import Launch
from infc.artifact.reader import Artifact
from infc.compiler.lowering import lower
from infc.runtime.checks import kernel_functions
from infc.targets.card import Card
from infc.targets.catalog import cards
from infc.templates.kernels import Attention, Kernel, Linear

MOST_INSTRUCTIONS = 6
"""For each weight, in the main loop of a decode step, in the formats below."""
_LEAN_FORMATS = {"q4_k", "q5_k", "q6_k"}
_PRODUCTS = {"f16": r"HG?MMA", "int8": r"IG?MMA", "fp8": r"QG?MMA", "fp4": r"OMMA"}
_GLOBAL_ACCESS = r"LDG|STG|ATOMG|RED"
_LINE = re.compile(r"^(\.L_\w+):|^\s+/\*\w+\*/\s+(?:@!?U?P\w+ )?([\w.]+)(?:.*`\((\.L_\w+)\))?", re.MULTILINE)


@dataclass(frozen=True)
class Report:
    faults: list[str]
    instructions_per_weight: float | None
    """Of a matmul for few tokens."""


def disassemble(cubin: bytes) -> str:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _parse(listing: str) -> tuple[list[str], list[list[str]]]:
    """Every instruction's name, and those of each loop that uses tensor cores."""
    names: list[str] = []
    labels, loops = {}, []
    for label, name, target in _LINE.findall(listing):
        if label:
            labels[label] = len(names)
            continue
        names.append(name)
        if (
            name.startswith("BRA")
            and target in labels
            and any("MMA" in each for each in names[labels[target] :])
        ):
            loops.append(names[labels[target] :])
    return names, loops


def _bulk_bytes(kernel: Linear | Attention, launch: Launch) -> float:
    """What a turn reads of the cache, or of the activations and the weights' main planes. The rest is narrow."""
    config = launch.config
    if isinstance(kernel, Attention):
        return 2 * config["tile_keys"] * kernel.cache.width * kernel.cache.format.code_bytes
    # The main plane has the largest power of two of a code's bits.
    bits = min(
        sum(1 << each.format.bits.bit_length() - 1 for each in section.matrices)
        for section in kernel.sections
    )
    return (
        config["tile_columns"]
        * (config["tile_rows"] * bits + config["tile_tokens"] * BITS[launch.arithmetic])
        / 8
    )


def _loop_faults(loop: list[str], kernel: Linear | Attention, launch: Launch) -> Iterator[str]:
    if not any(re.match(_PRODUCTS[launch.arithmetic], name) for name in loop):
        yield f"its main loop does not multiply in {launch.arithmetic}"
    wide = 16 * 32 * launch.warps * sum(bool(re.fullmatch(r"LDGSTS\S*\.128", name)) for name in loop)
    if wide < (needed := _bulk_bytes(kernel, launch)):
        yield f"only {wide:,} of a turn's {needed:,.0f} bytes come by asynchronous 128-bit loads"


def audit(kernel: Kernel, launch: Launch, cubin: bytes, card: Card) -> Report:
    names, loops = _parse(disassemble(cubin))
    faults, per_weight = [], None
    if spilled := read_cubin(cubin).stack_bytes:
        faults.append(f"it spills {spilled} bytes")
    if launch.shared_bytes > card.shared_bytes_per_block:
        faults.append(f"it needs {launch.shared_bytes:,} bytes of shared memory")
    if launch.overlaps:
        # Loads through the read-only cache may be moved across the wait, or see old data after it.
        early = names[: names.index("ACQBULK")] if "ACQBULK" in names else names
        if any(re.match(_GLOBAL_ACCESS, name) for name in early) or any(
            ".CONSTANT" in name for name in names
        ):
            faults.append("it may use memory before the launch that it overlaps has ended")
    if isinstance(kernel, Linear | Attention) and "splits" in launch.config:
        # A loop of a few turns may be unrolled whole.
        if not any(re.match(_PRODUCTS[launch.arithmetic], name) for name in names):
            faults.append(f"it does not multiply in {launch.arithmetic} on tensor cores")
        faults += [fault for loop in loops for fault in _loop_faults(loop, kernel, launch)]
    if isinstance(kernel, Linear) and launch.name.endswith("_few") and loops:
        matrices = max(len(section.matrices) for section in kernel.sections)
        weights = matrices * launch.config["tile_rows"] * launch.config["tile_columns"] / (32 * launch.warps)
        per_weight = max(map(len, loops)) / weights
        if per_weight > MOST_INSTRUCTIONS and _LEAN_FORMATS.issuperset(each.name for each in kernel.formats):
            faults.append(f"it takes {per_weight:.1f} instructions for each weight")
    return Report([f"{launch.name} for {card.name}: {fault}" for fault in faults], per_weight)


def audit_card(artifact: Artifact, target: str) -> list[Report]:
    """Of every launch that an artifact has for one of the shipped cards."""
    own, context = artifact.manifest.cards[target], artifact.manifest.model.max_context
    return [
        audit(lower(function, context), launch, artifact.file(launch.cubin).read_bytes(), cards()[target])
        for function in kernel_functions(artifact)
        for launch in own.kernels[function.name]
    ]
