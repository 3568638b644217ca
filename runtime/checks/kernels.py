"""Runs an artifact's kernels on random inputs, and compares them with the IR evaluator."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from infc.artifact.layout import KERNEL_IR
from infc.artifact.reader import Artifact
from infc.artifact.step import Step
from infc.errors import StuckError
from infc.formats.arithmetic import Arithmetic
from infc.formats.kv_cache import PAGE_TOKENS, PageLayout
from infc.ir.evaluator import Evaluator
from infc.ir.graph import PAGED, SLOTS, Function, Value, producers, row_count, walk
from infc.ir.ops.attention import attention_in, cached_operands, cached_slots, page_layout
from infc.ir.ops.base import OPS
from infc.ir.parser import parse_module
from infc.ir.rounding import round_to_int8_blocks, tensor_core_rounding
from infc.runtime.checks.inputs import axis_length, random_cache, random_input, random_step, step_table
from infc.runtime.checks.tolerance import allowed_error, relative_error
from infc.runtime.devices.base import BoundCall, Cleanup, Device, DriverError
from infc.runtime.executor.stage import weight_data
from infc.utils.progress import Progress, silent

KERNEL_TIMEOUT_SECONDS = 30
"""A check takes a card milliseconds. This leaves time for other programs on it."""


@dataclass(frozen=True)
class CheckResult:
    """How far a kernel was from the evaluator, in a step of some rows."""

    kernel: str
    rows: int
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    @property
    def is_far_off(self) -> bool:
        """Whether it must be miscompiled. An unlucky rounding must not ban a kernel, or stop a server."""
        return self.error > 4 * self.allowed


def worst_of(results: Iterable[CheckResult]) -> CheckResult:
    return max(results, key=lambda result: result.error / result.allowed)


def kernel_functions(artifact: Artifact, has_kernel: Callable[[str], bool] = bool) -> tuple[Function, ...]:
    """All of an artifact's kernels, or those that one device or target has."""
    return tuple(
        each for each in parse_module(artifact.read(KERNEL_IR).decode()).functions if has_kernel(each.name)
    )


def step_limits(artifact: Artifact) -> tuple[int, int]:
    """A context and a vocabulary that suit the tables of every program."""
    models = [program.model for program in artifact.manifest.programs.values()]
    vocabulary = min((each.vocabulary for each in models if each.vocabulary), default=1)
    return min(each.max_context for each in models), vocabulary


def check_kernels(
    artifact: Artifact, device: Device, progress: Progress = silent
) -> Generator[CheckResult, None, None]:
    functions = kernel_functions(artifact, device.has_kernel)
    for done, function in enumerate(functions, 1):
        with Cleanup() as held:
            for each in kernel_checks(artifact, function, device, device.check_sizes(function.name), held):
                yield each.check()
        progress(f"Checking kernels on {device.name}", done, len(functions))


def kernel_checks(
    artifact: Artifact, function: Function, device: Device, sizes: Sequence[int], held: Cleanup
) -> Iterator["KernelCheck"]:
    """A kernel's checks at several step sizes. They share their weights, and stay on the device until `held` ends."""
    check = None
    for rows in sizes:
        step = random_step(function, rows, *step_limits(artifact))
        yield (check := held.enter_context(KernelCheck(function, step, device, weights_from=check)))


@dataclass(frozen=True)
class KernelArgument:
    """A parameter or a result of a kernel, as it is before a run."""

    tensor: Any
    """What the evaluator gets. It is None for a result that starts blank."""
    data: np.ndarray
    """What the device gets."""
    address: int


class KernelCheck(Cleanup):
    """One kernel with random arguments on a device. Unused slots and the outputs start as NaN."""

    def __init__(
        self,
        function: Function,
        step: Step,
        device: Device,
        input_scale: float = 1.0,
        weights_from: "KernelCheck | None" = None,
    ) -> None:
        """`weights_from` is an open check of the same kernel, whose weights this one shares."""
        super().__init__()
        self.function, self.step, self.device, self.rows = function, step, device, row_count(function, step)
        self.time_limit: float = KERNEL_TIMEOUT_SECONDS
        self._attention = attention_in(function.ops[0])
        self._updated = OPS[function.ops[0].kind].updated(function.ops[0])
        self._written = *self._updated, *function.results
        self._references: dict[Arithmetic, dict[Value, Any]] = {}
        self.table = self._place(step_table(step))
        self.arguments: dict[Value, KernelArgument] = {
            value: weights_from.arguments[value]
            if weights_from and not value.type.axis and value in function.parameters
            else self._argument(index, value, input_scale)
            for index, value in enumerate((*function.parameters, *function.results))
        }
        self.addresses = tuple(argument.address for argument in self.arguments.values())

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        # After a fault every call fails, which would hide the error that names the kernel.
        with suppress(DriverError) if error else nullcontext():
            return super().__exit__(kind, error, traceback)

    def run(self, kernel: str) -> None:
        device, calls = self.device, [BoundCall(kernel, self.addresses)]
        try:
            with Cleanup() as held:
                end = device.event()
                held.enter_context(closing(device.segment(self.table, calls))).run(self.rows)
                end.record()
                if device.traits.can_hang and not end.wait(self.time_limit):
                    raise StuckError(
                        f"The kernel {self.function.name} hangs on {device.name}: with {self.rows} rows it has not "
                        f"ended after {self.time_limit:g} s. Try --no-overlap, and run `infc selftest`."
                    )
                device.synchronize()
        except DriverError as error:
            raise error.at(f"That was in the kernel {self.function.name}, with {self.rows} rows.") from None

    def check(self, variant: str | None = None) -> CheckResult:
        """Run the kernel, or a variant of it that should compute the same, and compare all that it writes."""
        device, kernel = self.device, variant or self.function.name
        outputs = {value: np.empty_like(self.arguments[value].data) for value in self._written}
        for value in outputs:
            device.write(self.arguments[value].address, self.arguments[value].data)
        self.run(kernel)
        for value, output in outputs.items():
            device.read(self.arguments[value].address, output)
        device.synchronize()
        arithmetic = device.arithmetic(kernel, self.rows)
        actual = {value: self._decode(value, output) for value, output in outputs.items()}
        expected = self._reference(arithmetic)
        caches = {value: actual[value] for value in actual if value.type.axis in PAGED}
        if (attention := self._attention) and caches:
            # Attention goes over the caches as the device wrote them, since a new key on a tie may have either code.
            alone = Function("attention", attention.operands, (attention,), attention.results)
            operands = [(expected | caches)[value] for value in attention.operands]
            with np.errstate(invalid="ignore"):
                expected = expected | {attention.result: Evaluator().call(alone, operands, self.step)[0]}
        return worst_of(self._compare(value, actual[value], expected[value], arithmetic) for value in actual)

    def _reference(self, arithmetic: Arithmetic) -> dict[Value, Any]:
        """Every argument after the evaluator has run the kernel, rounding as the device does."""
        if arithmetic not in self._references:
            function, int8 = self.function, self.device.traits.int8_activations
            rounding = round_to_int8_blocks if int8 else tensor_core_rounding(arithmetic)
            evaluator = Evaluator(slots=axis_length(SLOTS, self.step), rounding=rounding)
            tensors = {value: argument.tensor for value, argument in self.arguments.items()}
            tensors |= {value: copy(tensors[value]) for value in self._written}
            for op in walk(function.ops):
                if tensors.get(op.result) is not None:
                    evaluator.caches[op["cache"]] = tensors[op.result]
            results = evaluator.call(function, [tensors[value] for value in function.parameters], self.step)
            self._references[arithmetic] = tensors | dict(zip(function.results, results, strict=True))
        return self._references[arithmetic]

    def _compare(
        self, value: Value, actual: np.ndarray, expected: np.ndarray, arithmetic: Arithmetic
    ) -> CheckResult:
        type, traits = value.type, self.device.traits
        if type.axis not in PAGED and value not in self._updated:
            blank = np.full_like(actual[:1], -1 if type.dtype == "i32" else np.nan)
            expected = np.concatenate([expected.reshape(self.rows, -1), blank])
        error = relative_error(actual, expected, type, self.rows, traits)
        allowed = allowed_error(self.function, value, arithmetic, traits)
        return CheckResult(self.function.name, self.rows, error, allowed)

    def _argument(self, index: int, value: Value, scale: float) -> KernelArgument:
        type, length = value.type, axis_length(value.type.axis, self.step)
        tensor: Any = None
        if value in self.function.parameters:
            tensor = random_input(self.function, index, length, scale, self.device.traits.int8_activations)
        elif self._attention and type.axis in PAGED:
            tensor = random_cache(type, self.step, index)
        if tensor is not None:
            data = np.ascontiguousarray(self._encode(value, tensor))
        elif type.axis in PAGED:
            data = np.full(length // PAGE_TOKENS * page_layout(type).page_bytes, 0xFF, np.uint8)
        else:
            # One more row shows a write past the step's end.
            data = np.full(4 * type.size * (self.rows + 1), 0xFF, np.uint8)
        # A device that shares the host's memory writes to the very array that it is given.
        return KernelArgument(tensor, data, self._place(data.copy() if value in self._written else data))

    def _place(self, data: np.ndarray) -> int:
        address = self.device.place(data)
        self.callback(self.device.free, address)
        return address

    def _layout(self, cache: Value) -> PageLayout:
        write, reader = producers(self.function.ops[0].body).get(cache), self._attention
        role = write["role"] if write else reader and cached_operands(reader)[reader.operands.index(cache)]
        return page_layout(cache.type, transposed=role == "keys" and self.device.traits.transposed_keys)

    def _encode(self, value: Value, tensor: Any) -> np.ndarray:
        if value.type.axis not in PAGED:
            return weight_data(tensor)
        used = np.full_like(tensor, np.nan)
        for chunk in self.step.chunks:
            slots = cached_slots(chunk, value.type)
            used[slots] = tensor[slots]
        with np.errstate(invalid="ignore"):
            return self._layout(value).write(used)

    def _decode(self, value: Value, data: np.ndarray) -> np.ndarray:
        if value.type.axis in PAGED:
            with np.errstate(invalid="ignore"):
                return self._layout(value).read(data)
        if value in self._updated:
            return data
        return data.view("i4" if value.type.dtype == "i32" else "f4").reshape(self.rows + 1, -1)
