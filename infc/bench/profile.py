"""Each kernel's time in a step, beside the least that its bytes or its operations allow."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from statistics import median

from infc.artifact.reader import Artifact
from infc.artifact.schema.program import KernelCall
from infc.artifact.step import Step
from infc.bench.steps import fill_caches
from infc.formats.kv_cache import PAGE_TOKENS
from infc.formats.weights import QuantizedFormat
from infc.ir.graph import PAGED, STATES, Function, row_count, walk
from infc.ir.ops.attention import page_layout
from infc.ir.ops.base import OPS, Trait, has_trait
from infc.ir.ops.matmul import format_of, matrix_of, packed_matmuls
from infc.runtime.checks.kernels import kernel_functions
from infc.runtime.devices.base import Device, time_segment
from infc.runtime.executor.local import LocalExecutor


@dataclass(frozen=True)
class KernelTime:
    """The time and work of all the calls that one step makes of a kernel on one device."""

    step: str
    stage: int
    rank: int
    device: str
    kernel: str
    what: str
    calls: int
    seconds: float
    bytes: int
    multiply_adds: int
    floor_seconds: float | None
    limit: str | None
    """"bytes", or the number type whose operations set the floor."""


def kernel_cost(function: Function, step: Step) -> tuple[int, int]:
    """The bytes that one call must move, and its multiply-adds. Small tables are left out."""
    rows = row_count(function, step)
    costs = [OPS[op.kind].cost(op, step, rows) for op in walk(function.ops)]
    size, multiply_adds = map(sum, zip(*costs, strict=True))
    for type in (value.type for value in (*function.parameters, *function.results)):
        if type.axis == STATES:
            size += 8 * len(step.chunks) * type.size
        elif type.axis in PAGED:
            size += rows * page_layout(type).page_bytes // PAGE_TOKENS
        elif type.axis:
            size += 4 * rows * type.size
    return size, multiply_adds


def _title(function: Function) -> str:
    if not (matmuls := packed_matmuls(function.ops)):
        [op] = function.ops
        return OPS[op.kind].title or op.kind
    first, matrices = matmuls[0], [matrix_of(op).type for op in matmuls]
    rows = sum(op.result.type.shape[-1] for op in matmuls)
    formats = " ".join(dict.fromkeys(each.weight_format for each in matrices))
    title = f"{rows} x {matrices[0].shape[1]} {formats}"
    if has_trait(first, Trait.ROUTED):
        return f"{first.operands[1].type.size} of {first['experts']} experts, {title}"
    return title


def _number_type(function: Function, device: Device, rows: int) -> str:
    if device.traits.f16_dots:
        return device.arithmetic(function.name, rows)
    formats = map(format_of, packed_matmuls(function.ops))
    rounds = any(isinstance(each, QuantizedFormat) and each.activation_block for each in formats)
    return "int8" if rounds else "f32"


def profile(
    artifact: Artifact, executor: LocalExecutor, steps: dict[str, Step], rounds: int
) -> Iterator[KernelTime]:
    """Time each kernel over every layer's own weights and pages, so that they come from memory as in a real step."""
    functions = {function.name: function for function in kernel_functions(artifact)}
    ranks = [
        (index, place, rank, rank.device.peak_rates())
        for index, stage in enumerate(executor.stages)
        for place, rank in enumerate(stage.members)
    ]
    for stage in executor.stages:
        pages = max(sum(len(chunk.pages) for chunk in step.chunks) for step in steps.values())
        fill_caches(stage, pages, max(len(step.chunks) for step in steps.values()))
    for title, step in steps.items():
        executor.run(step)
        for index, place, rank, peak in ranks:
            by_kernel: dict[str, list[KernelCall]] = {}
            for call in rank.calls:
                # Alone, it would wait for ever, or put the devices out of step.
                if not has_trait(functions[call.kernel].ops[0], Trait.EXCHANGES):
                    by_kernel.setdefault(call.kernel, []).append(call)
            for name, calls in by_kernel.items():
                function = functions[name]
                rows = row_count(function, step)
                with closing(rank.segment(calls)) as segment:
                    seconds = median(time_segment(rank.device, segment, rows, rounds))
                size, multiply_adds = (len(calls) * each for each in kernel_cost(function, step))
                floor = limit = None
                if peak:
                    kind = _number_type(function, rank.device, rows)
                    floors = size / peak.bytes_per_second, multiply_adds / peak.multiply_adds_per_second[kind]
                    floor, limit = max(zip(floors, ("bytes", kind), strict=True))
                where = title, index, place, rank.device.name, name, _title(function)
                yield KernelTime(*where, len(calls), seconds, size, multiply_adds, floor, limit)
