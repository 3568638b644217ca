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
from infc.selftest.fixtures.artifacts import RepeatedLayers, driver_for, open_executor
from infc.selftest.tasks import (
    CaseSkipped,
    SpeedFigure,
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


def bandwidth(ctx: TaskContext) -> Iterator[SpeedFigure]:
    """Times a copy on the card. Its bytes count as read and as written."""
    driver, size = driver_for(ctx, RepeatedLayers(ctx.artifact)), 4 * ctx.sizes.cold_bytes
    assert driver
    with ExitStack() as held:
        context = driver.retain_context(ctx.ordinal)
        held.callback(driver.release_context, ctx.ordinal)
        queue = CudaQueue(driver, context, held)
        held.callback(driver.free, address := driver.allocate(2 * size))
        copy = partial(driver.copy_on_device, address, address + size, size, queue.stream)
        seconds = best_seconds(copy, queue.synchronize, ctx.sizes.budget)
    yield SpeedFigure("bandwidth", "the driver's copy", seconds, 2 * size)


class _ModelTimer:
    """Times the steps and the kernels of a model of one stage."""

    def __init__(self, ctx: TaskContext, executor: LocalExecutor, vocabulary: int) -> None:
        self.executor, self.program, self.budget = executor, executor.program, ctx.sizes.budget
        [self.stage], self._vocabulary = executor.stages, vocabulary
        assert isinstance(self.stage.device, CudaDevice)
        self.card = self.stage.device

    def step(self, shape: tuple[int, int, int]) -> Step:
        return synthetic_step(*shape, self._vocabulary)

    def step_seconds(
        self, shape: tuple[int, int, int], sampling: SamplingMetadata = _SAMPLINGS["greedy"]
    ) -> float:
        """The time from writing the step table to reading the tokens. Each step has another sampling seed."""
        chunks = list(enumerate(self.step(shape).chunks))
        steps = cycle(
            [
                Step([chunk._replace(sampling=sampling._replace(key=(key, row))) for row, chunk in chunks])
                for key in range(_KEYS)
            ]
        )
        seconds = best_seconds(lambda: self.executor.run(next(steps)), lambda: None, self.budget)
        if min(self.executor.run(next(steps))) < 0:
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
    ) -> SpeedFigure:
        weights = (name.removeprefix("weight:") for name in calls[0].arguments if name.startswith("weight:"))
        matrices = [each for each in map(self.program.weights.__getitem__, weights) if each.format != "table"]
        seconds, detail = self.call_seconds(calls, rows), self.launches(calls[0], rows)
        if not matrices:
            work = f"{quant} {calls[0].kernel.partition('_')[0]}, {rows} tokens"
            return SpeedFigure("kernel", work, seconds, format=quant, rows=rows, detail=detail)
        work = matmul_work(rows, (sum(each.shape[0] for each in matrices), matrices[0].shape[1]))
        read = sum(each.bytes for each in matrices) if is_read_bound else None
        return SpeedFigure(
            "kernel" if head else "matmul", f"{quant} {work}", seconds, read, work, quant, rows, detail
        )


@contextmanager
def _model_timer(
    ctx: TaskContext, shapes: Sequence[tuple[int, int, int]], layers: int | None = None
) -> Iterator[_ModelTimer]:
    artifact = RepeatedLayers(ctx.artifact, layers)
    program, pages = (
        artifact.manifest.program,
        max(streams * pages_for(context) for streams, _, context in shapes),
    )
    kv_memory = pages * program.page_bytes(0, len(program.layers))
    with open_executor(
        ctx, artifact, kv_memory=kv_memory, context=PAGE_TOKENS, ordinals=[ctx.ordinal]
    ) as executor:
        if executor.pages < pages:
            raise CaseSkipped("The card has too little free memory for the KV cache.")
        fill_caches(executor.stages[0], pages)
        yield _ModelTimer(ctx, executor, artifact.manifest.model.vocabulary)


def model(ctx: TaskContext, quant: str, with_sampling: bool = False) -> Iterator[SpeedFigure]:
    """Times whole steps, then other ways to launch and to sample, and then each kernel alone."""
    shapes = ctx.sizes.steps
    with _model_timer(ctx, shapes) as timer:
        program, decodes = timer.program, [shape for shape in shapes if shape[1] == 1]
        held = map(program.weights.__getitem__, argument_names(program.blocks[1:], "weight"))
        weights = sum(weight.bytes for weight in held if weight.file is None)

        def read_in(streams: int, tokens: int, context: int) -> float | None:
            cached = streams * context * program.page_bytes(0, len(program.layers)) / PAGE_TOKENS
            return weights + cached if tokens == 1 else None

        for shape in shapes:
            seconds, rows, work = (
                timer.step_seconds(shape),
                shape[0] * shape[1],
                model_work(*shape[:2]),
            )
            title = f"{quant} model, {work}: {rows / seconds:,.0f} tokens/s"
            yield SpeedFigure("model", title, seconds, read_in(*shape), work, quant, rows)
        for name, launching in _LAUNCHINGS.items() if timer.card.overlaps else ():
            timer.card.set_launch_options(launching)
            for shape in decodes:
                seconds, work = (
                    timer.step_seconds(shape),
                    f"{quant} {model_work(*shape[:2])}, {name}",
                )
                yield SpeedFigure("launching", work, seconds, read_in(*shape), format=quant, rows=shape[0])
        timer.card.set_launch_options(DEFAULT_LAUNCH_OPTIONS)
        for shape in decodes if with_sampling else ():
            for name, sampling in _SAMPLINGS.items():
                rows, seconds = shape[0], timer.step_seconds(shape, sampling)
                yield SpeedFigure(
                    "sampling", f"{quant} {model_work(rows, 1)}, {name}", seconds, read_in(*shape), rows=rows
                )
                seconds = timer.call_seconds(program.blocks[-1].calls[-1:] * len(program.layers), rows)
                yield SpeedFigure("sampling", f"sampling alone, {rows} rows, {name}", seconds, rows=rows)
        # These go last, since a kernel that is repeated alone leaves numbers that no step would.
        for streams, tokens, context in shapes:
            timer.executor.run(timer.step((streams, tokens, context)))
            for calls in zip(*(layer.calls for layer in program.layers), strict=True):
                yield timer.kernel(calls, quant, streams * tokens, tokens == 1)
            for call in program.blocks[-1].calls[:-1] if tokens == 1 else ():
                yield timer.kernel([call], quant, streams, True, head=True)


def attention(ctx: TaskContext) -> Iterator[SpeedFigure]:
    """Times the attention of two layers, whose KV is far larger than a card's L2 cache."""
    with _model_timer(ctx, ctx.sizes.attention_steps, layers=2) as timer:
        calls = [
            call
            for layer in timer.program.layers
            for call in layer.calls
            if call.kernel.startswith("attention")
        ]
        cache = next(iter(timer.program.caches.values()))
        for streams, tokens, context in ctx.sizes.attention_steps:
            timer.executor.run(timer.step((streams, tokens, context)))
            rows, work = streams * tokens, attention_work(streams, tokens, context)
            read = 2 * streams * context * cache.page_bytes / PAGE_TOKENS if tokens == 1 else None
            seconds, detail = timer.call_seconds(calls, rows), timer.launches(calls[0], rows)
            yield SpeedFigure(
                "attention", f"{cache.format} {work}", seconds, read, work, cache.format, rows, detail
            )
