"""`infc.Engine`: requests in, tokens out."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, Literal, Self

import numpy as np

from infc.artifact.pages import PAGE_TOKENS
from infc.artifact.reader import Artifact
from infc.artifact.step import MOST_SEQUENCES, Chunk, Step
from infc.artifact.text import TextCodec
from infc.errors import InfcError, RequestError
from infc.progress import Progress, silent
from infc.runtime.devices.driver import Driver
from infc.runtime.generation import Generation
from infc.runtime.loading import load_pipeline
from infc.runtime.pipeline import Pipeline
from infc.runtime.requests import Completion, Delta, Request
from infc.runtime.scheduler import Scheduler, Sequence
from infc.targets.catalog import parse_size

Prompt = str | list[int] | Request | None
MOST_THREADS = 1024


class Engine:
    """Runs an artifact. Requests that are open together, from any threads, share each step."""

    def __init__(
        self,
        artifact: str | os.PathLike[str],
        *,
        device: Literal["auto", "cpu"] = "auto",
        threads: int | None = None,
        max_batch: int | None = None,
        kv_memory: float | str | None = None,
        driver: Driver | None = None,
        progress: Progress = silent,
    ) -> None:
        """`kv_memory` is bytes, or a size like "4GB". `driver` stands in for the machine's CUDA driver."""
        if device not in ("auto", "cpu"):
            raise InfcError(f'Unknown device {device!r}. Choose "auto" or "cpu".')
        for name, value, most in ("max_batch", max_batch, MOST_SEQUENCES), ("threads", threads, MOST_THREADS):
            if value is not None and not (isinstance(value, int) and 1 <= value <= most):
                raise InfcError(f"--{name.replace('_', '-')} must be between 1 and {most}, not {value}.")
        max_batch = max_batch or MOST_SEQUENCES
        if kv_memory is not None:
            kv_memory = parse_size(kv_memory) if isinstance(kv_memory, str) else int(kv_memory)
        opened = Artifact(os.fspath(artifact))
        self.model = opened.manifest.model
        self._codec = TextCodec(opened)
        self._pipeline = load_pipeline(
            opened,
            on_cpu=device == "cpu",
            driver=driver,
            threads=threads,
            max_batch=max_batch,
            kv_memory=kv_memory,
            progress=progress,
        )
        self._process = os.getpid()
        self._closer = weakref.finalize(self, _close, self._pipeline, self._process)
        self._closer.atexit = False
        self.max_context = min(self.model.max_context, self._pipeline.pages * PAGE_TOKENS)
        self._scheduler = Scheduler(self._pipeline.pages, max_batch, self._pipeline.step_tokens)
        self._open: dict[Sequence, Generation] = {}
        self._abandoned: deque[Generation] = deque()
        self._arrived: deque[Generation] = deque()
        self._stepping = threading.Lock()

    @property
    def has_chat_template(self) -> bool:
        return self._codec.has_chat_template

    def generate(self, prompt: Prompt = None, **fields: Any) -> Completion:
        """Answer a raw prompt, or `messages=[...]`. The other arguments are the fields of `Request`."""
        request = _request(prompt, fields)
        return Completion.fold(request.id, list(self.stream(request)))

    def stream(self, prompt: Prompt = None, **fields: Any) -> Generator[Delta, None, None]:
        """Like `generate`, piece by piece. Closing the iterator cancels the request."""
        return self._follow(Generation(_request(prompt, fields), self._codec, self.model, self.max_context))

    def generate_batch(
        self, requests: Iterable[Request | Mapping[str, Any] | RequestError]
    ) -> Iterator[Completion | RequestError]:
        """Run requests together, and yield results in their order. A bad request yields its error."""
        pending = map(self._submit_or_refuse, requests)
        window: deque[Generation | RequestError] = deque()
        try:
            while True:
                # Looking well past a full batch keeps it full behind one slow answer.
                window.extend(islice(pending, 4 * self._scheduler.max_batch - len(window)))
                if not window:
                    return
                if isinstance(first := window[0], Generation):
                    self._step_until(partial(getattr, first, "finished"))
                    yield first.error or Completion.fold(first.request.id, list(first.deltas))
                else:
                    yield first
                window.popleft()
        finally:
            self._abandoned.extend(entry for entry in window if isinstance(entry, Generation))

    def close(self) -> None:
        with self._stepping:
            self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit_or_refuse(
        self, request: Request | Mapping[str, Any] | RequestError
    ) -> Generation | RequestError:
        if isinstance(request, RequestError):
            return request
        try:
            generation = Generation(Request.parse(request), self._codec, self.model, self.max_context)
        except RequestError as error:
            return error
        self._arrived.append(generation)
        return generation

    def _follow(self, generation: Generation) -> Generator[Delta, None, None]:
        self._arrived.append(generation)
        try:
            # Read in this order, since another thread adds the last delta and then sets the flag.
            while not generation.finished or generation.deltas:
                self._step_until(lambda: bool(generation.deltas) or generation.finished)
                if generation.deltas:
                    yield generation.deltas.popleft()
            if generation.error:
                raise generation.error
        finally:
            # The garbage collector may close this iterator in the middle of a step, so only leave word.
            self._abandoned.append(generation)

    def _step_until(self, ready: Callable[[], bool]) -> None:
        """Whichever thread needs a token runs the step, for all of them."""
        if os.getpid() != self._process:
            raise InfcError(
                "An engine's threads and cards do not survive a fork. Make the Engine in the child."
            )
        while not ready():
            with self._stepping:
                if not self._closer.alive:
                    raise InfcError("The engine is closed. Make a new Engine.")
                if not ready():
                    self._step()

    def _step(self) -> None:
        # In this order, a request that is abandoned has always arrived.
        abandoned = [self._abandoned.popleft() for _ in range(len(self._abandoned))]
        while self._arrived:
            generation = self._arrived.popleft()
            self._open[generation.sequence] = generation
            self._scheduler.add(generation.sequence)
        for generation in abandoned:
            self._leave(generation)

        planned = self._scheduler.plan()
        sampling = [self._open[sequence] for sequence, count in planned if count == sequence.gap]
        tokens = self._pipeline.run(Step(tuple(self._chunk(sequence, count) for sequence, count in planned)))
        for sequence, count in planned:
            # A sampled position counts as computed only once its token is in, in case of an interrupt.
            sequence.computed += count - (count == sequence.gap)
        for index, (generation, token) in enumerate(zip(sampling, tokens, strict=True)):
            wants_logits = generation.request.alternatives is not None
            generation.accept(token, self._pipeline.logits(index) if wants_logits else None)
            generation.sequence.computed += 1
            if generation.finished:
                self._leave(generation)

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        tokens = np.array(sequence.tokens[sequence.computed : sequence.computed + count], np.int32)
        sampling = self._open[sequence].sampling() if count == sequence.gap else None
        return Chunk(tokens, sequence.computed, sequence.pages, sampling)

    def _leave(self, generation: Generation) -> None:
        if self._open.pop(generation.sequence, None):
            self._scheduler.remove(generation.sequence)


def _close(pipeline: Pipeline, owner: int) -> None:
    if os.getpid() == owner:
        pipeline.close()


def _request(prompt: Prompt, fields: dict[str, Any]) -> Request:
    if isinstance(prompt, Request):
        return Request.parse(prompt.model_dump() | fields) if fields else prompt
    return Request.parse({"prompt": prompt, **fields})
