"""The cases that time a whole model, and each of its kernels."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import cycle

from infc.artifact.schema.program import KernelCall, argument_names
from infc.artifact.step import SamplingMetadata, Step
from infc.bench.steps import fill_caches, synthetic_step
from infc.errors import DeviceError
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.runtime.devices.cuda.device import (
    DEFAULT_LAUNCH_OPTIONS,
    DRIVERS_CARVEOUT,
    CudaDevice,
    LaunchOptions,
)
from infc.runtime.devices.cuda.queue import CudaQueue
from infc.runtime.executor.local import LocalExecutor
from infc.selftest.fixtures.artifacts import RepeatedLayers, driver_at, loaded
from infc.selftest.tasks import (
    Figure,
    Skipped,
    TaskContext,
    attention_work,
    best_seconds,
    matmul_work,
    model_work,
)

_SAMPLINGS = {
    "greedy": SamplingMetadata(),
    "temperature 0.7": SamplingMetadata(0.7),
    "temperature 0.7, top-p 0.9": SamplingMetadata(0.7, 0, 0.9),
    "temperature 0.7, top-k 20, top-p 0.8": SamplingMetadata(0.7, 20, 0.8),
}
_KEYS = 64
_LAUNCHINGS = {
    "no overlap": LaunchOptions(overlap=False),
    "overlap, the driver's carve-outs": LaunchOptions(carveout=DRIVERS_CARVEOUT),
    "overlap, carve-out 50%": LaunchOptions(carveout=50),
    "overlap, carve-out 100%": LaunchOptions(carveout=100),
}


def bandwidth(place: TaskContext) -> Iterator[Figure]:
    """A copy's bytes count as read and as written."""
    driver, size = driver_at(place, RepeatedLayers(place.artifact)), 4 * place.sizes.cold_bytes
    assert driver
    with ExitStack() as held:
        context = driver.retain_context(place.ordinal)
        held.callback(driver.release_context, place.ordinal)
        queue = CudaQueue(driver, context, held)
        held.callback(driver.free, address := driver.allocate(2 * size))
        copy = partial(driver.copy_on_device, address, address + size, size, queue.stream)
        seconds = best_seconds(copy, queue.synchronize, place.sizes.budget)
    yield Figure("bandwidth", "the driver's copy", seconds, 2 * size)


class _Bench:
    """A model of one stage, with a KV cache full of plausible numbers."""

    def __init__(self, place: TaskContext, pipeline: LocalExecutor, vocabulary: int) -> None:
        self.pipeline, self.program, self.budget = pipeline, pipeline.program, place.sizes.budget
        [self.stage], self._vocabulary = pipeline.stages, vocabulary
        assert isinstance(self.stage.device, CudaDevice)
        self.card = self.stage.device

    def step(self, shape: tuple[int, int, int]) -> Step:
        return synthetic_step(*shape, self._vocabulary)

    def step_seconds(
        self, shape: tuple[int, int, int], how: SamplingMetadata = _SAMPLINGS["greedy"]
    ) -> float:
        """From the host's writing of the table to its reading of the tokens. The noise changes from step to step."""
        chunks = list(enumerate(self.step(shape).chunks))
        steps = cycle(
            [
                Step([chunk._replace(sampling=how._replace(key=(key, row))) for row, chunk in chunks])
                for key in range(_KEYS)
            ]
        )
        seconds = best_seconds(lambda: self.pipeline.run(next(steps)), lambda: None, self.budget)
        if min(self.pipeline.run(next(steps))) < 0:
            raise DeviceError("The logits are not finite. Run `infc selftest`.")
        return seconds

    def call_seconds(self, calls: Sequence[KernelCall], rows: int) -> float:
        """One call's time in the last step. Each layer reads its own weights, so they come from memory."""
        with closing(self.stage.segment(calls)) as segment:
            return best_seconds(lambda: segment.run(rows), self.card.synchronize, self.budget) / len(calls)

    def launches(self, call: KernelCall, rows: int) -> str:
        return "; ".join(
            f"{each.name.removeprefix(call.kernel).lstrip('_') or 'one launch'} {each.arithmetic} "
            + " ".join(f"{name}={value}" for name, value in each.config.items())
            for each in self.card.launches(call.kernel, rows)
        )

    def kernel(
        self, calls: Sequence[KernelCall], quant: str, rows: int, is_read_bound: bool, head: bool = False
    ) -> Figure:
        weights = (name.removeprefix("weight:") for name in calls[0].arguments if name.startswith("weight:"))
        matrices = [each for each in map(self.program.weights.__getitem__, weights) if each.format != "table"]
        seconds, detail = self.call_seconds(calls, rows), self.launches(calls[0], rows)
        if not matrices:
            work = f"{quant} {calls[0].kernel.partition('_')[0]}, {rows} tokens"
            return Figure("kernel", work, seconds, format=quant, rows=rows, detail=detail)
        work = matmul_work(rows, (sum(each.shape[0] for each in matrices), matrices[0].shape[1]))
        read = sum(each.bytes for each in matrices) if is_read_bound else None
        return Figure(
            "kernel" if head else "matmul", f"{quant} {work}", seconds, read, work, quant, rows, detail
        )


@contextmanager
def _bench(
    place: TaskContext, shapes: Sequence[tuple[int, int, int]], layers: int | None = None
) -> Iterator[_Bench]:
    artifact = RepeatedLayers(place.artifact, layers)
    program, pages = (
        artifact.manifest.program,
        max(streams * pages_for(context) for streams, _, context in shapes),
    )
    kv_memory = pages * program.page_bytes(0, len(program.layers))
    with loaded(
        place, artifact, kv_memory=kv_memory, context=PAGE_TOKENS, ordinals=[place.ordinal]
    ) as pipeline:
        if pipeline.pages < pages:
            raise Skipped("The card has too little free memory for the KV cache.")
        fill_caches(pipeline.stages[0], pages)
        yield _Bench(place, pipeline, artifact.manifest.model.vocabulary)


def model(place: TaskContext, quant: str, with_sampling: bool = False) -> Iterator[Figure]:
    shapes = place.sizes.steps
    with _bench(place, shapes) as bench:
        program, decodes = bench.program, [shape for shape in shapes if shape[1] == 1]
        held = map(program.weights.__getitem__, argument_names(program.blocks[1:], "weight"))
        weights = sum(weight.bytes for weight in held if weight.file is None)

        def read_in(streams: int, tokens: int, context: int) -> float | None:
            cached = streams * context * program.page_bytes(0, len(program.layers)) / PAGE_TOKENS
            return weights + cached if tokens == 1 else None

        for shape in shapes:
            seconds, rows, work = (
                bench.step_seconds(shape),
                shape[0] * shape[1],
                model_work(*shape[:2]),
            )
            title = f"{quant} model, {work}: {rows / seconds:,.0f} tokens/s"
            yield Figure("model", title, seconds, read_in(*shape), work, quant, rows)
        for name, launching in _LAUNCHINGS.items() if bench.card.overlaps else ():
            bench.card.set_launch_options(launching)
            for shape in decodes:
                seconds, work = (
                    bench.step_seconds(shape),
                    f"{quant} {model_work(*shape[:2])}, {name}",
                )
                yield Figure("launching", work, seconds, read_in(*shape), format=quant, rows=shape[0])
        bench.card.set_launch_options(DEFAULT_LAUNCH_OPTIONS)
        for shape in decodes if with_sampling else ():
            for name, how in _SAMPLINGS.items():
                rows, seconds = shape[0], bench.step_seconds(shape, how)
                yield Figure(
                    "sampling", f"{quant} {model_work(rows, 1)}, {name}", seconds, read_in(*shape), rows=rows
                )
                seconds = bench.call_seconds(program.blocks[-1].calls[-1:] * len(program.layers), rows)
                yield Figure("sampling", f"sampling alone, {rows} rows, {name}", seconds, rows=rows)
        # These go last, since a kernel that is repeated alone leaves numbers that no step would.
        for streams, tokens, context in shapes:
            bench.pipeline.run(bench.step((streams, tokens, context)))
            for calls in zip(*(layer.calls for layer in program.layers), strict=True):
                yield bench.kernel(calls, quant, streams * tokens, tokens == 1)
            for call in program.blocks[-1].calls[:-1] if tokens == 1 else ():
                yield bench.kernel([call], quant, streams, True, head=True)


def attention(place: TaskContext) -> Iterator[Figure]:
    """Two layers hold far more than a card's cache."""
    with _bench(place, place.sizes.attention_steps, layers=2) as bench:
        calls = [
            call
            for layer in bench.program.layers
            for call in layer.calls
            if call.kernel.startswith("attention")
        ]
        cache = next(iter(bench.program.caches.values()))
        for streams, tokens, context in place.sizes.attention_steps:
            bench.pipeline.run(bench.step((streams, tokens, context)))
            rows, work = streams * tokens, attention_work(streams, tokens, context)
            read = 2 * streams * context * cache.page_bytes / PAGE_TOKENS if tokens == 1 else None
            seconds, detail = bench.call_seconds(calls, rows), bench.launches(calls[0], rows)
            yield Figure(
                "attention", f"{cache.format} {work}", seconds, read, work, cache.format, rows, detail
            )
