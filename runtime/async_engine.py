"""`infc.AsyncEngine`, the Python API for asyncio."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Self

from infc.errors import InfcError
from infc.runtime.config import PathLike
from infc.runtime.engine import Engine, Prompt
from infc.runtime.generation.request_state import DeltaOrError, RequestState
from infc.runtime.requests.outputs import Completion, Delta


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
