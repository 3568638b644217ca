"""`infc.AsyncEngine`: the engine, for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Self

from infc.errors import InfcError
from infc.runtime.config import PathLike
from infc.runtime.engine import Engine, Prompt
from infc.runtime.generation.request_state import DeltaOrError, RequestState
from infc.runtime.requests.outputs import Completion, Delta


class OutputStream:
    """A request that the engine has taken. Whoever starts one must close it."""

    def __init__(self, engine: Engine, job: RequestState) -> None:
        self._engine, self._job = engine, job
        self._parcels: asyncio.Queue[list[DeltaOrError]] = asyncio.Queue()
        self._unfinished = job.request.n
        job.call_soon = asyncio.get_running_loop().call_soon_threadsafe
        job.put = self._parcels.put_nowait

    async def parcels(self) -> AsyncGenerator[list[Delta], None]:
        """The deltas, in the groups in which they arrive."""
        while self._unfinished:
            items = await self._parcels.get()
            deltas = [item for item in items if isinstance(item, Delta)]
            self._unfinished -= sum(delta.finish_reason is not None for delta in deltas)
            if deltas:
                yield deltas
            if isinstance(items[-1], InfcError):
                raise items[-1]

    async def completion(self) -> Completion:
        return Completion.fold(
            self._job.request.id, [delta async for parcel in self.parcels() for delta in parcel]
        )

    def close(self) -> None:
        self._engine.cancel(self._job)


class AsyncEngine:
    """Takes the arguments of `Engine`, or an open one. Cancelling a task cancels its request."""

    def __init__(self, artifact: PathLike | Engine, **options: Any) -> None:
        if isinstance(artifact, Engine) and options:
            raise InfcError("An open Engine has its options already. Give them to it, or give an artifact.")
        self.engine = artifact if isinstance(artifact, Engine) else Engine(artifact, **options)
        self.model, self.max_context = self.engine.model, self.engine.max_context

    async def generate(self, prompt: Prompt = None, **fields: Any) -> Completion:
        answer = await self.start(prompt, fields, streamed=False)
        try:
            return await answer.completion()
        finally:
            answer.close()

    async def stream(self, prompt: Prompt = None, **fields: Any) -> AsyncGenerator[Delta, None]:
        answer = await self.start(prompt, fields, streamed=True)
        try:
            async with aclosing(answer.parcels()) as parcels:
                async for parcel in parcels:
                    for delta in parcel:
                        yield delta
        finally:
            answer.close()

    async def start(self, prompt: Prompt, fields: dict[str, Any], streamed: bool) -> OutputStream:
        """The request is checked and tokenised off the event loop."""
        [answer] = await self.start_all([prompt], fields, streamed)
        return answer

    async def start_all(
        self, prompts: Sequence[Prompt], fields: dict[str, Any], streamed: bool
    ) -> list[OutputStream]:
        """All start, or none does."""
        jobs = await asyncio.to_thread(
            lambda: [self.engine.prepare(each, fields, streamed) for each in prompts]
        )
        answers = [OutputStream(self.engine, job) for job in jobs]
        self.engine.start_all(jobs)
        return answers

    async def close(self) -> None:
        await asyncio.to_thread(self.engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
