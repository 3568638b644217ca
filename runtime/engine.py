"""The Python API, `infc.Engine` and `infc.AsyncEngine`: it takes requests and yields their tokens."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping
from contextlib import aclosing
from itertools import islice
from queue import SimpleQueue
from typing import Any, Self, Unpack

from infc.errors import InfcError, RequestError
from infc.runtime.config import EngineConfig, EngineOptions, PathLike
from infc.runtime.core.statistics import Statistics
from infc.runtime.devices.registry import Driver, DriverMaker
from infc.runtime.factory import make_client
from infc.runtime.generation.request_state import DeltaOrError, RequestState
from infc.runtime.requests.outputs import Completion, Delta
from infc.runtime.requests.request import Request
from infc.utils.progress import Progress, silent

Prompt = str | list[int] | Request | None
_BatchItem = Request | Mapping[str, Any] | RequestError
_Submitted = tuple[RequestState, Iterator[Delta]]


class Engine:
    """Runs an artifact on a thread of its own. Requests that are open together, from any threads, share each step."""

    def __init__(
        self,
        artifact: PathLike,
        config: EngineConfig | None = None,
        *,
        driver: Driver | DriverMaker | None = None,
        progress: Progress = silent,
        **options: Unpack[EngineOptions],
    ) -> None:
        """`options` replace the fields of `config`.

        `driver` stands in for the machine's CUDA driver. On a `cluster` it is a function of the workers' artifacts
        that makes one.
        """
        self.config = (config or EngineConfig()).with_options(options)
        self.client = make_client(artifact, self.config, driver, progress)
        self._close = weakref.finalize(self, self.client.close)
        self.processor = self.client.processor
        self.model, self.max_context = self.processor.model, self.processor.max_context

    @property
    def has_chat_template(self) -> bool:
        return self.processor.codec.has_chat_template

    def generate(self, prompt: Prompt = None, **fields: Any) -> Completion:
        """Answer a raw prompt, or `messages=[...]`. The other arguments are the fields of `Request`."""
        state = self.prepare(prompt, fields, streamed=False)
        return Completion.fold(state.request.id, self._run(state))

    def stream(self, prompt: Prompt = None, **fields: Any) -> Generator[Delta, None, None]:
        """Like `generate`, token by token. Closing the iterator cancels the request."""
        return self._run(self.prepare(prompt, fields, streamed=True))

    def generate_batch(self, requests: Iterable[_BatchItem]) -> Iterator[Completion | RequestError]:
        """Run requests together, and yield results in their order. A bad request yields its error."""
        pending = map(self._submit_or_refuse, requests)
        # Looking well past a full batch keeps it full behind one slow answer.
        lookahead = 4 * self.config.max_batch * self.config.replicas
        window: deque[_Submitted | RequestError] = deque()
        try:
            while True:
                window.extend(islice(pending, lookahead - len(window)))
                if not window:
                    return
                yield first if isinstance(first := window[0], RequestError) else _result(*first)
                window.popleft()
        finally:
            for entry in window:
                if not isinstance(entry, RequestError):
                    self.client.abort(entry[0])

    def statistics(self) -> Statistics:
        return self.client.statistics().result()

    def close(self) -> None:
        """Fail the open requests, and finish writing the disk cache."""
        self._close()

    def abandon(self, reason: InfcError) -> None:
        """Give up an engine that is stuck: it takes no more requests, and nothing waits for its thread."""
        self.client.stop_accepting(reason)
        self._close.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def prepare(self, prompt: Prompt, fields: dict[str, Any], streamed: bool) -> RequestState:
        """Check and tokenise a request, so that it can be submitted to `client`."""
        if not isinstance(prompt, Request):
            prompt = Request.parse({"prompt": prompt, **fields})
        elif fields:
            prompt = Request.parse(prompt.model_dump() | fields)
        return RequestState(prompt, self.processor, streamed)

    def _run(self, state: RequestState) -> Generator[Delta, None, None]:
        try:
            yield from self._submit(state, bounded=True)
        finally:
            self.client.abort(state)

    def _submit(self, state: RequestState, bounded: bool) -> Iterator[Delta]:
        outputs: SimpleQueue[list[DeltaOrError]] = SimpleQueue()
        state.on_outputs = outputs.put
        self.client.submit([state], bounded)
        return _deltas(outputs, state.request.n)

    def _submit_or_refuse(self, request: _BatchItem) -> _Submitted | RequestError:
        if isinstance(request, RequestError):
            return request
        try:
            state = RequestState(Request.parse(request), self.processor, streamed=False)
        except RequestError as error:
            return error
        # The batch's lookahead is its bound.
        return state, self._submit(state, bounded=False)


def _deltas(outputs: SimpleQueue[list[DeltaOrError]], unfinished: int) -> Iterator[Delta]:
    while unfinished:
        for output in outputs.get():
            if isinstance(output, InfcError):
                raise output
            unfinished -= output.finish_reason is not None
            yield output


def _result(state: RequestState, deltas: Iterator[Delta]) -> Completion | RequestError:
    try:
        return Completion.fold(state.request.id, deltas)
    except RequestError as error:
        return error


class AsyncEngine:
    """Takes the arguments of `Engine`, or an open one. Cancelling a task cancels its request.

    Requests are checked and tokenised off the event loop.
    """

    def __init__(self, artifact: PathLike | Engine, **options: Any) -> None:
        if isinstance(artifact, Engine) and options:
            raise InfcError("An open Engine has its options already. Give them to it, or give an artifact.")
        self.engine = artifact if isinstance(artifact, Engine) else Engine(artifact, **options)
        self.model, self.max_context = self.engine.model, self.engine.max_context

    async def generate(self, prompt: Prompt = None, **fields: Any) -> Completion:
        state = await asyncio.to_thread(self.engine.prepare, prompt, fields, streamed=False)
        return Completion.fold(state.request.id, [delta async for delta in self._run(state)])

    async def stream(self, prompt: Prompt = None, **fields: Any) -> AsyncGenerator[Delta, None]:
        state = await asyncio.to_thread(self.engine.prepare, prompt, fields, streamed=True)
        async with aclosing(self._run(state)) as deltas:
            async for delta in deltas:
                yield delta

    async def _run(self, state: RequestState) -> AsyncGenerator[Delta, None]:
        outputs: asyncio.Queue[list[DeltaOrError]] = asyncio.Queue()
        state.on_outputs = outputs.put_nowait
        state.call_soon = asyncio.get_running_loop().call_soon_threadsafe
        unfinished = state.request.n
        self.engine.client.submit([state])
        try:
            while unfinished:
                for output in await outputs.get():
                    if isinstance(output, InfcError):
                        raise output
                    unfinished -= output.finish_reason is not None
                    yield output
        finally:
            self.engine.client.abort(state)

    async def close(self) -> None:
        await asyncio.to_thread(self.engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
