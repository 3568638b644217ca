"""Times a kernel's variants against each other, as they would run in a model."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean, median

import numpy as np

from infc.artifact.step import MAX_SEQUENCES, Chunk, SamplingMetadata, Step
from infc.compiler.backends.base import TimingBudget
from infc.formats.kv_cache import pages_for
from infc.ir.graph import PAGED, STATES, Function
from infc.ir.ops.attention import attention_in
from infc.runtime.checks.kernels import KernelCheck
from infc.runtime.devices.base import BoundCall, Device, Segment
from infc.targets.records import ConfigTiming
from infc.templates.jobs import KernelConfig, TuningShape

_MAX_COPIES, _ROUND_SECONDS = 256, 0.25
_ERROR_OF_A_MEDIAN = 1.86
"""The standard error of the median of normal samples, in median absolute deviations over the root of their count."""


def step_for(shape: TuningShape, max_context: int, vocabulary: int) -> Step:
    """Makes a step of a shape, over shuffled pages. A prompt that is longer than the context becomes several.

    Streams sample as models advise: the first with top-k and top-p, the next with top-p alone, and so on.
    """
    generator, end = np.random.default_rng(0), min(shape.context, max_context)
    whole, rest = divmod(shape.prompt, end)
    lengths = ([1] * shape.decodes + [end] * whole + [rest] * bool(rest))[:MAX_SEQUENCES]
    pages = generator.permutation(len(lengths) * pages_for(end)).astype(np.int32).reshape(len(lengths), -1)
    chunks = []
    for index, length in enumerate(lengths):
        tokens = generator.integers(0, vocabulary, length, np.int32)
        sampling = SamplingMetadata(0.7, (20, 0)[index % 2], 0.9, key=(index, 1))
        chunks.append(Chunk(tokens, end - length, pages[index], sampling, state=index))
    return Step(tuple(chunks))


class KernelTimer(KernelCheck):
    """Times one kernel on one step. Calls take turns through copies of the weights and pages that outgrow the cache.

    So each call finds those cold and its activations warm, as one layer does after another.
    """

    def __init__(
        self,
        function: Function,
        step: Step,
        device: Device,
        budget: TimingBudget,
        weights_from: KernelCheck | None = None,
    ) -> None:
        super().__init__(function, step, device, weights_from=weights_from)
        # Attention's pages may be results, and it reads little of its tables.
        values = function.parameters
        axes: tuple[str | None, ...] = None, STATES, *PAGED
        if attention_in(function.ops[0]):
            values, axes = (*values, *function.results), PAGED
        arguments = [argument.data for argument in self.arguments.values()]
        cold = [index for index, value in enumerate(values) if value.type.axis in axes]
        size = sum(arguments[index].nbytes for index in cold)
        copies = [
            tuple(
                self._copy(arguments[index]) if index in cold else address
                for index, address in enumerate(self.addresses)
            )
            for _ in range(min(_MAX_COPIES, -(-budget.cold_bytes // size)) if size else 0)
        ] or [self.addresses]
        self._calls = copies * -(-budget.min_calls // len(copies))
        self._begin, self._end = device.event(), device.event()
        self._segments: dict[str, Segment] = {}

    def _copy(self, data: np.ndarray) -> int:
        address = self.device.allocate(data.nbytes)
        self.callback(self.device.free, address)
        self.device.write(address, data)
        self.device.synchronize()
        return address

    def seconds(self, kernel: str) -> float:
        if kernel not in self._segments:
            calls = [BoundCall(kernel, each) for each in self._calls]
            self._segments[kernel] = self.device.segment(self.table, calls)
            self.callback(self._segments[kernel].close)
            # The first run makes a graph, and maps memory.
            self._segments[kernel].run(self.rows)
        self._begin.record()
        self._segments[kernel].run(self.rows)
        self._end.record()
        self._end.synchronize()
        return max(self._end.seconds_since(self._begin), 1e-9) / len(self._calls)


def compare(
    timers: Sequence[KernelTimer],
    whole: str,
    kernels: Mapping[KernelConfig, str],
    rounds: int,
    running: Callable[[KernelConfig | None], None],
) -> dict[KernelConfig, ConfigTiming]:
    """Times kernels on every timer's step, and gives the fastest first.

    `whole` prepares their scratch memory, and `running` is told which kernel is about to run. A machine's speed
    drifts, so the kernels take turns in changing order, and each is judged within its round. Quick rounds are
    repeated up to five times as often.
    """
    seconds: dict[KernelConfig, list[float]] = {config: [] for config in kernels}
    errors: dict[KernelConfig, list[float]] = {config: [] for config in kernels}
    shuffler, first = random.Random(0), next(iter(kernels))
    for timer in timers:
        running(None)
        timer.run(whole)
        samples: list[dict[KernelConfig, float]] = []
        end = time.monotonic() + rounds * _ROUND_SECONDS
        while len(samples) < rounds or (len(samples) < 5 * rounds and rounds > 1 and time.monotonic() < end):
            samples.append({})
            for config in shuffler.sample(list(kernels), len(kernels)):
                running(config)
                samples[-1][config] = timer.seconds(kernels[config])
        means = [geometric_mean(sample.values()) for sample in samples]
        for config, own in seconds.items():
            share = median(sample[config] / mean for sample, mean in zip(samples, means, strict=True))
            ratios = [math.log(sample[config] / sample[first]) for sample in samples]
            deviation = median(abs(ratio - median(ratios)) for ratio in ratios)
            own.append(median(means) * share)
            errors[config].append(_ERROR_OF_A_MEDIAN * deviation / math.sqrt(len(samples)))
    running(None)
    timings = {
        config: ConfigTiming(
            config=config.settings, seconds=geometric_mean(own), noise=math.hypot(*errors[config]) / len(own)
        )
        for config, own in seconds.items()
    }
    return dict(sorted(timings.items(), key=lambda item: item[1].seconds))
