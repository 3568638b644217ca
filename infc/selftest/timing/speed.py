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
from infc.selftest.tasks import CaseSkipped, SpeedFigure, StepShape, TaskContext, best_seconds, matmul_work

_SAMPLINGS = {
    "greedy": SamplingMetadata(),
    "temperature 0.7": SamplingMetadata(0.7),
    "temperature 0.7, top-p 0.9": SamplingMetadata(0.7, 0, 0.9),
    "temperature 0.7, top-k 20, top-p 0.8": SamplingMetadata(0.7, 20, 0.8),
}
_KEYS = 64
_LAUNCH_OPTIONS = {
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

    def step(self, shape: StepShape) -> Step:
        return synthetic_step(*shape, self._vocabulary)

    def step_seconds(self, shape: StepShape, sampling: SamplingMetadata = _SAMPLINGS["greedy"]) -> float:
        """The time from writing the step table to reading the tokens. Each step has another sampling seed."""
        chunks = list(enumerate(self.step(shape).chunks))

        def with_key(key: int) -> Step:
            return Step([chunk._replace(sampling=sampling._replace(key=(key, row))) for row, chunk in chunks])

        steps = cycle([with_key(key) for key in range(_KEYS)])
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
    ctx: TaskContext, shapes: Sequence[StepShape], layers: int | None = None
) -> Iterator[_ModelTimer]:
    artifact = RepeatedLayers(ctx.artifact, layers)
    program = artifact.manifest.program
    pages = max(shape.streams * pages_for(shape.context) for shape in shapes)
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
        program, decodes = timer.program, (ctx.sizes.decode, ctx.sizes.batch)
        held = map(program.weights.__getitem__, argument_names(program.blocks[1:], "weight"))
        weights = sum(weight.bytes for weight in held if weight.file is None)

        def read_in(shape: StepShape) -> float | None:
            cached = shape.streams * shape.context * program.page_bytes(0, len(program.layers)) / PAGE_TOKENS
            return weights + cached if shape in decodes else None

        for shape in shapes:
            seconds = timer.step_seconds(shape)
            title = f"{quant} model, {shape.model_work}: {shape.rows / seconds:,.0f} tokens/s"
            yield SpeedFigure("model", title, seconds, read_in(shape), shape.model_work, quant, shape.rows)
        for name, options in _LAUNCH_OPTIONS.items() if timer.card.overlaps else ():
            timer.card.set_launch_options(options)
            for shape in decodes:
                work, seconds = f"{quant} {shape.model_work}, {name}", timer.step_seconds(shape)
                yield SpeedFigure("launching", work, seconds, read_in(shape), format=quant, rows=shape.rows)
        timer.card.set_launch_options(DEFAULT_LAUNCH_OPTIONS)
        for shape in decodes if with_sampling else ():
            for name, sampling in _SAMPLINGS.items():
                work, rows = f"{quant} {shape.model_work}, {name}", shape.rows
                seconds = timer.step_seconds(shape, sampling)
                yield SpeedFigure("sampling", work, seconds, read_in(shape), rows=rows)
                seconds = timer.call_seconds(program.blocks[-1].calls[-1:] * len(program.layers), rows)
                yield SpeedFigure("sampling", f"sampling alone, {rows} rows, {name}", seconds, rows=rows)
        # These go last, since a kernel that is repeated alone leaves numbers that no step would.
        for shape in shapes:
            timer.executor.run(timer.step(shape))
            for calls in zip(*(layer.calls for layer in program.layers), strict=True):
                yield timer.kernel(calls, quant, shape.rows, shape in decodes)
            for call in program.blocks[-1].calls[:-1] if shape in decodes else ():
                yield timer.kernel([call], quant, shape.rows, True, head=True)


def attention(ctx: TaskContext) -> Iterator[SpeedFigure]:
    """Times the attention of two layers, whose KV is far larger than a card's L2 cache."""
    shapes = ctx.sizes.long_decode, ctx.sizes.prefill
    with _model_timer(ctx, shapes, layers=2) as timer:
        in_layers = (call for layer in timer.program.layers for call in layer.calls)
        calls = [call for call in in_layers if call.kernel.startswith("attention")]
        cache = next(iter(timer.program.caches.values()))
        for shape in shapes:
            timer.executor.run(timer.step(shape))
            rows, work, kv = shape.rows, shape.attention_work, cache.format
            read = 2 * rows * shape.context * cache.page_bytes / PAGE_TOKENS if shape.tokens == 1 else None
            seconds, detail = timer.call_seconds(calls, rows), timer.launches(calls[0], rows)
            yield SpeedFigure("attention", f"{kv} {work}", seconds, read, work, kv, rows, detail)
