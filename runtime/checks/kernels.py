"""Runs an artifact's kernels on random inputs, and compares them with the IR evaluator."""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from infc.artifact.layout import KERNEL_IR
from infc.artifact.reader import Artifact
from infc.artifact.step import MAX_FIXED_WORDS, Chunk, Step, heap_words
from infc.errors import StuckError
from infc.formats.arithmetic import Arithmetic
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS, PageLayout
from infc.formats.packing import PackedMatrix
from infc.formats.weights import FORMATS, QuantizedFormat
from infc.ir.evaluator import Evaluator
from infc.ir.graph import (
    PAGED,
    SAMPLES,
    STATES,
    WINDOW,
    Function,
    Op,
    Value,
    producers,
    runs_on_samples,
    walk,
)
from infc.ir.ops.attention import attention_in
from infc.ir.ops.base import Trait, has_trait
from infc.ir.ops.matmul import matrix_of
from infc.ir.parser import parse_module
from infc.ir.rounding import round_to_int8_blocks, tensor_core_rounding
from infc.runtime.checks.inputs import random_cache, random_input, random_step
from infc.runtime.devices.base import BoundCall, Cleanup, Device, DriverError, Event
from infc.runtime.executor.stage import weight_data
from infc.runtime.timeouts import Timeout
from infc.utils.progress import Progress, silent

# The largest error in a row, over the row's largest value.
# The evaluator rounds activations as the device does, but a value on a tie may go either way.
_FP32, _FP16_DOT, _INT8_DOT = 1e-4, 4e-3, 4e-3
_INT8_WEIGHTS = 3e-2
"""A card's int8 matmul rounds the weights too, and the evaluator does not. Where 127 stands for five deviations,
that is 1.1% of a product's deviation. The worst product has five times that, and a row's largest is twice it."""
_FEWEST_COLUMNS = 16
"""All of a narrower row, such as a gate's or a router's, may be near zero. It is held against all rows."""
_FEWEST_ROWS, _USUAL_SIZE = 4, 0.5
"""So may all such rows of a smaller step. They are held against the size that random inputs give."""
_ONE_CODE = {"f16": 1e-3, "fp8": 32.5 / 448, "int8": 1.1 / 127}
KERNEL_TIMEOUT_SECONDS = 30
"""A trial takes a card milliseconds. This leaves time for other programs on it."""


@dataclass(frozen=True)
class CheckResult:
    kernel: str
    rows: int
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    @property
    def is_far_off(self) -> bool:
        """A miscompiled kernel is grossly wrong. A merely unlucky rounding must not ban it, or stop a server."""
        return self.error > 4 * self.allowed


def worst_of(findings: Iterable[CheckResult]) -> CheckResult:
    return max(findings, key=lambda finding: finding.error / finding.allowed)


def kernel_functions(artifact: Artifact) -> tuple[Function, ...]:
    return parse_module(artifact.read(KERNEL_IR).decode()).functions


def step_limits(artifact: Artifact) -> tuple[int, int]:
    """A context and a vocabulary that suit the tables of every program."""
    models = [program.model for program in artifact.manifest.programs.values()]
    context, vocabulary = (
        min(each.max_context for each in models),
        min((each.vocabulary for each in models if each.vocabulary), default=1),
    )
    return context, vocabulary


def check_kernels(
    artifact: Artifact, device: Device, progress: Progress = silent
) -> Generator[CheckResult, None, None]:
    functions = kernel_functions(artifact)
    for done, function in enumerate(functions, 1):
        with Cleanup() as held:
            for trial in kernel_checks(artifact, function, device, device.check_sizes(function.name), held):
                yield trial.check()
        progress(f"Checking kernels on {device.name}", done, len(functions))


def kernel_checks(
    artifact: Artifact, function: Function, device: Device, sizes: Sequence[int], held: Cleanup
) -> Iterator["KernelCheck"]:
    """They share their weights, and stay on the device until `held` ends."""
    trial = None
    for rows in sizes:
        step = random_step(function, rows, *step_limits(artifact))
        yield (trial := held.enter_context(KernelCheck(function, step, device, lender=trial)))


def _has_ended(event: Event, seconds: float) -> bool:
    """The driver's own waits have no time limit."""
    timeout = Timeout(seconds)
    while not event.done():
        if (waited := timeout.elapsed()) > seconds:
            return False
        time.sleep(min(waited / 4, 0.05))
    return True


def _heap_words(chunk: Chunk) -> int:
    masks = sum(len(how.mask) for how in chunk.samplings if how.mask is not None)
    return heap_words(2 * len(chunk.pages), 1, sum(len(how.adjusted) for how in chunk.samplings), masks)


class KernelCheck(Cleanup):
    """One kernel with random arguments on a device. Unused slots and the outputs start as NaN."""

    def __init__(
        self,
        function: Function,
        step: Step,
        device: Device,
        input_scale: float = 1.0,
        lender: "KernelCheck | None" = None,
    ) -> None:
        """A `lender` is an open trial of the same kernel, whose weights this one uses."""
        super().__init__()
        lent = {
            index: lender for index, value in enumerate(function.parameters) if lender and not value.type.axis
        }
        self.function, self.step, self.device = function, step, device
        self.time_limit: float = KERNEL_TIMEOUT_SECONDS
        self.rows = len(step.samplings if runs_on_samples(function) else step.tokens)
        self._pages = max(int(max(chunk.pages)) for chunk in step.chunks) + 1
        states = 2 + max(slot for chunk in step.chunks for _, slot in ((0, chunk.state), *chunk.saves))
        lengths = {SAMPLES: len(step.samplings), STATES: states} | dict.fromkeys(
            PAGED, self._pages * PAGE_TOKENS
        )
        self.inputs: list[PackedMatrix | np.ndarray] = [
            lent[index].inputs[index]
            if index in lent
            else random_input(
                function,
                index,
                lengths.get(str(value.type.axis), len(step.tokens)),
                input_scale,
                not device.traits.int8_activations,
            )
            for index, value in enumerate(function.parameters)
        ]
        # Words that the step does not fill are far out of range, and the table ends where a step's copy does.
        table = np.full(MAX_FIXED_WORDS + sum(map(_heap_words, step.chunks)), 0x7F7F7F7F, np.int32)
        table = table[: step.encode(table, windows=True, states=True)]
        self._attention = attention_in(function.ops[0])
        self._pasts = {
            value: random_cache(value, step, self._pages * PAGE_TOKENS, index)
            for index, value in enumerate(function.results, len(self.inputs))
            if self._attention and value.type.axis in PAGED
        }
        self._blanks = [
            self._encode(value, self._pasts[value])
            if value in self._pasts
            else np.full(self._bytes(value), 0xFF, np.uint8)
            for value in function.results
        ]
        self.data: list[np.ndarray] = [
            lent[index].data[index]
            if index in lent
            else np.ascontiguousarray(self._encode(value, self.inputs[index]))
            for index, value in enumerate(function.parameters)
        ]
        self._values = *function.parameters, *function.results
        self._written = [
            index
            for index, value in enumerate(self._values)
            if value.type.axis == STATES or index >= len(self.inputs)
        ]
        self._known: dict[Arithmetic, list[np.ndarray]] = {}
        self.table = self._place(table)
        self.addresses: tuple[int, ...] = tuple(
            lent[index].addresses[index]
            if index in lent
            else self._place(self._own(data, self._values[index]))
            for index, data in enumerate([*self.data, *self._blanks])
        )

    def _place(self, data: np.ndarray) -> int:
        address = self.device.place(data)
        self.callback(self.device.free, address)
        return address

    def _own(self, data: Any, value: Value) -> Any:
        """The CPU works on what it is given."""
        return data.copy() if value.type.axis == STATES or value in self.function.results else data

    def _layout(self, value: Value) -> PageLayout:
        attention, write = self._attention, producers(self.function.ops[0].body).get(value)
        is_keys = (
            write["role"] == "keys" if write else attention is not None and value is attention.operands[1]
        )
        return PageLayout(
            CACHE_FORMATS[value.type.dtype],
            value.type.shape[0],
            value.type.shape[1],
            is_keys and self.device.traits.transposed_keys,
        )

    def _bytes(self, value: Value) -> int:
        if value.type.axis in PAGED:
            return self._pages * self._layout(value).page_bytes
        # One more row shows a write past the step's end.
        return 4 * value.type.size * (self.rows + 1)

    def _encode(self, value: Value, data: PackedMatrix | np.ndarray) -> np.ndarray:
        if value.type.axis not in PAGED or isinstance(data, PackedMatrix):
            return weight_data(data)
        unused = np.ones(len(data), bool)
        in_window = value.type.axis == WINDOW
        for chunk in self.step.chunks:
            unused[
                chunk.slots(chunk.window[0] * PAGE_TOKENS if in_window and chunk.window else 0, in_window)
            ] = False
        with np.errstate(invalid="ignore"):
            return self._layout(value).write(np.where(unused[:, None, None], np.float32("nan"), data))

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        # After a fault every call fails, which would hide the error that names the kernel.
        with suppress(DriverError) if error else nullcontext():
            return super().__exit__(kind, error, traceback)

    def run(self, kernel: str) -> None:
        try:
            self._run(kernel)
        except DriverError as error:
            raise error.at(f"That was in the kernel {self.function.name}, with {self.rows} rows.") from None

    def _run(self, kernel: str) -> None:
        device, end = self.device, self.device.event()
        with Cleanup() as held:
            segment = held.enter_context(
                closing(device.segment(self.table, [BoundCall(kernel, self.addresses)]))
            )
            segment.run(self.rows)
            end.record()
            if device.traits.can_hang and not _has_ended(end, self.time_limit):
                raise StuckError(
                    f"The kernel {self.function.name} hangs on {device.name}: with {self.rows} rows it has not ended "
                    f"after {self.time_limit:g} s. Try --no-overlap, and run `infc selftest`."
                )
            device.synchronize()

    def _expected(self, arithmetic: Arithmetic) -> list[np.ndarray]:
        if arithmetic not in self._known:
            device = self.device
            rounding = (
                tensor_core_rounding(arithmetic)
                if not device.traits.int8_activations
                else round_to_int8_blocks
            )
            evaluator = Evaluator(lambda op: np.empty(0), self._pages * PAGE_TOKENS, rounding=rounding)
            made = producers(walk(self.function.ops))
            evaluator.caches = {made[value]["cache"]: past.copy() for value, past in self._pasts.items()}
            inputs = list(map(self._own, self.inputs, self._values))
            arrays = *inputs, *evaluator.call(self.function, inputs, self.step)
            self._known[arithmetic] = [arrays[index] for index in self._written]
        return self._known[arithmetic]

    def check(self, variant: str | None = None) -> CheckResult:
        """A variant is another of the device's kernels that should compute the same."""
        before, outputs = [*self.data, *self._blanks], []
        for index in self._written:
            self.device.write(self.addresses[index], before[index])
        self.run(kernel := variant or self.function.name)
        for index in self._written:
            outputs.append(np.empty_like(before[index]))
            self.device.read(self.addresses[index], outputs[-1])
        self.device.synchronize()
        arithmetic, values = (
            self.device.arithmetic(kernel, self.rows),
            map(self._values.__getitem__, self._written),
        )
        expected = self._expected(arithmetic)
        if self._attention and self._pasts:
            expected = [*expected[:-1], self._attended(self._attention, expected, outputs)]
        return worst_of(map(partial(self._compare, arithmetic), values, outputs, expected))

    def _attended(self, attention: Op, expected: list[np.ndarray], outputs: list[np.ndarray]) -> np.ndarray:
        """Attention over the caches as the device wrote them, since a new key on a tie may have either code."""
        known = dict(zip(self._values, (*self.inputs, *expected), strict=True))
        with np.errstate(invalid="ignore"):
            for value in self._pasts:
                known[value] = self._layout(value).read(outputs[self.function.results.index(value)])
            alone = Function("attention", attention.operands, (attention,), attention.results)
            operands = [known[value] for value in attention.operands]
            return Evaluator(lambda op: np.empty(0)).call(alone, operands, self.step)[0]

    def _compare(
        self, arithmetic: Arithmetic, value: Value, output: np.ndarray, expected: np.ndarray
    ) -> CheckResult:
        if value.type.axis in PAGED:
            with np.errstate(invalid="ignore"):
                actual = self._layout(value).read(output)
        elif value.type.axis == STATES:
            actual = output
        else:
            actual = output.view("i4" if value.type.dtype == "i32" else "f4").reshape(self.rows + 1, -1)
            blank = -1 if value.type.dtype == "i32" else np.nan
            expected = np.concatenate([expected.reshape(self.rows, -1), np.full_like(actual[:1], blank)])
        actual, expected = (array.reshape(len(array), -1).astype(np.float64) for array in (actual, expected))
        known = np.isfinite(expected)
        error = np.inf
        if np.array_equal(known, np.isfinite(actual)):
            actual, expected = np.where(known, actual, 0), np.where(known, expected, 0)
            sizes = 1 if value.type.dtype == "i32" else np.abs(expected).max(1) + 1e-30
            if value.type.dtype == "f32" and value.type.size < _FEWEST_COLUMNS:
                sizes = max(
                    np.max(sizes), _USUAL_SIZE * (self.device.traits.f16_dots and self.rows < _FEWEST_ROWS)
                )
            error = (np.abs(actual - expected).max(1) / sizes).max()
        return CheckResult(self.function.name, self.rows, float(error), self._allowed(value, arithmetic))

    def _allowed(self, value: Value, arithmetic: Arithmetic) -> float:
        if value.type.axis in PAGED:
            return _ONE_CODE[value.type.dtype]
        if self._attention and value is not self._attention.result:
            return _FP32
        dots = [op for op in walk(self.function.ops) if has_trait(op, Trait.DOT)]
        if dots and self.device.traits.f16_dots:
            return _INT8_WEIGHTS if arithmetic == "int8" else _FP16_DOT
        formats = [
            FORMATS[matrix_of(op).type.weight_format] for op in dots if has_trait(op, Trait.PACKED_MATMUL)
        ]
        return _INT8_DOT if any(isinstance(format, QuantizedFormat) for format in formats) else _FP32
