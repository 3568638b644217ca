"""Each kernel's time in a step, beside the least that its bytes or its operations allow."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from statistics import median

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.schema.program import KernelCall
from infc.artifact.step import Step
from infc.bench.peaks import PeakRates, card_peaks, cpu_peaks, time_segment
from infc.bench.steps import fill_caches
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS, PageLayout
from infc.formats.weights import FORMATS, QuantizedFormat, packed_bytes
from infc.ir.graph import PAGED, STATES, Function, Op, Type, runs_on_samples, walk
from infc.ir.ops import PRODUCTS, attention_in, matrix_of
from infc.runtime.checks.kernels import kernel_functions
from infc.runtime.devices.cuda.device import CudaDevice
from infc.runtime.devices.cuda.discovery import describe_card
from infc.runtime.executor.local import LocalExecutor
from infc.runtime.executor.stage import Stage


@dataclass(frozen=True)
class KernelTime:
    """Of all the calls that one step makes of a kernel on one stage."""

    step: str
    stage: int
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


def _products(function: Function) -> list[Op]:
    return [op for op in walk(function.ops) if op.kind in PRODUCTS]


def _matrices(function: Function) -> list[Type]:
    return [matrix_of(op).type for op in _products(function)]


def _rows(function: Function, step: Step) -> int:
    return len(step.samplings if runs_on_samples(function) else step.tokens)


def kernel_cost(function: Function, step: Step) -> tuple[int, int]:
    """The bytes that one call must move, and its multiply-adds. Small tables are left out.

    Experts are taken to be chosen evenly.
    """
    [op], rows = function.ops, _rows(function, step)
    size, products, cached = 0, 0, rows
    for product, matrix in zip(_products(function), _matrices(function), strict=True):
        share = product.operands[1].type.size / product["experts"] if "experts" in product.attributes else 1
        size += int(packed_bytes(FORMATS[matrix.weight_format], *matrix.shape) * (1 - (1 - share) ** rows))
        products += rows * product.result.type.size * matrix.shape[1]
    if op.kind == "delta_rule":
        products = 3 * rows * op.operands[-1].type.size
    if attention := attention_in(op):
        window = attention["window"] or max(chunk.end for chunk in step.chunks)
        cached = sum(min(chunk.end, window + len(chunk.tokens) - 1) for chunk in step.chunks)
        products = 2 * attention.result.type.size * int(np.minimum(step.positions + 1, window).sum())
    for type in (value.type for value in (*function.parameters, *function.results)):
        if type.axis == STATES:
            size += 8 * len(step.chunks) * type.size
        elif type.axis in PAGED:
            size += (
                cached
                * PageLayout(CACHE_FORMATS[type.dtype], type.shape[0], type.shape[1]).page_bytes
                // PAGE_TOKENS
            )
        elif type.axis:
            size += 4 * rows * type.size
    return size, products


def _title(function: Function) -> str:
    if not (matrices := _matrices(function)):
        [op] = function.ops
        return "attention" if attention_in(op) else {"quantized_gather": "embedding"}.get(op.kind, op.kind)
    formats = " ".join(dict.fromkeys(each.weight_format for each in matrices))
    first, *_ = products = _products(function)
    if "experts" in first.attributes:
        chosen, rows = first.operands[1].type.size, sum(product["rows"] for product in products)
        return f"{chosen} of {first['experts']} experts, {rows} x {matrices[0].shape[1]} {formats}"
    return f"{sum(each.shape[0] for each in matrices)} x {matrices[0].shape[1]} {formats}"


def _number_type(function: Function, stage: Stage, rows: int) -> str:
    if stage.device.is_card:
        return stage.device.arithmetic(function.name, rows)
    formats = [FORMATS[each.weight_format] for each in _matrices(function)]
    return (
        "int8"
        if any(isinstance(each, QuantizedFormat) and each.activation_block for each in formats)
        else "f32"
    )


def _peaks(stage: Stage) -> PeakRates | None:
    if isinstance(stage.device, CudaDevice):
        return card_peaks(card) if (card := describe_card(stage.device.card)) else None
    return cpu_peaks(stage.device)


def profile(
    artifact: Artifact, pipeline: LocalExecutor, steps: dict[str, Step], rounds: int
) -> Iterator[KernelTime]:
    """A kernel runs through every layer's own weights and pages, which so come from memory as they do in a step."""
    functions = {function.name: function for function in kernel_functions(artifact)}
    peaks = [_peaks(stage) for stage in pipeline.stages]
    for stage in pipeline.stages:
        pages = max(sum(len(chunk.pages) for chunk in step.chunks) for step in steps.values())
        fill_caches(stage, pages, max(len(step.chunks) for step in steps.values()))
    for title, step in steps.items():
        pipeline.run(step)
        for index, (stage, peak) in enumerate(zip(pipeline.stages, peaks, strict=True)):
            by_kernel: dict[str, list[KernelCall]] = {}
            for block in stage.placement.own_blocks():
                for call in block.calls:
                    by_kernel.setdefault(call.kernel, []).append(call)
            for name, calls in by_kernel.items():
                function = functions[name]
                rows = _rows(function, step)
                with closing(stage.segment(calls)) as segment:
                    seconds = median(time_segment(stage.device, segment, rows, rounds))
                size, products = (len(calls) * each for each in kernel_cost(function, step))
                floor = limit = None
                if peak:
                    kind = _number_type(function, stage, rows)
                    floors = size / peak.bytes_per_second, products / peak.multiply_adds_per_second[kind]
                    floor, limit = max(zip(floors, ("bytes", kind), strict=True))
                where = title, index, stage.device.name, name, _title(function)
                yield KernelTime(*where, len(calls), seconds, size, products, floor, limit)
