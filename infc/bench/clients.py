"""The clients that send a workload: one to an engine in this process, and one over HTTP."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import aiohttp
from pydantic import AliasPath, BaseModel, Field, ValidationError

from infc.bench.workload import RequestTiming
from infc.errors import InfcError
from infc.runtime.engine import AsyncEngine

_WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group country problem "
    "hand part place case week company system program question work night point home water room mother area money "
    "story fact month lot right study book eye job word business issue side kind head house service friend father "
    "power hour game line end member law car city name team minute idea body back parent face level office door "
    "health person art war history party result change morning reason research girl moment air teacher force"
).split()
"""Each is one token in the usual tokenizers."""
_SILENCE_SECONDS = 600


class InProcessClient:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine

    async def send(self, pieces: list[int], tokens: int, temperature: float, timing: RequestTiming) -> None:
        prompt = [piece % self._engine.model.vocabulary for piece in pieces]
        stream = self._engine.stream(prompt, max_tokens=tokens, temperature=temperature, ignore_eos=True)
        usage = None
        async with aclosing(stream):
            async for delta in stream:
                timing.arrivals.append(time.perf_counter())
                usage = delta.usage
        assert usage
        timing.prompt_tokens, timing.output_tokens = usage.prompt_tokens, usage.completion_tokens
        timing.cached_tokens = usage.cached_tokens
        timing.drafted_tokens, timing.accepted_tokens = usage.drafted_tokens, usage.accepted_tokens


def _detail(group: str, name: str) -> Any:
    return Field(None, validation_alias=AliasPath(f"{group}_tokens_details", name))


class _StreamUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    cached: int | None = _detail("prompt", "cached_tokens")
    accepted: int | None = _detail("completion", "accepted_prediction_tokens")
    rejected: int | None = _detail("completion", "rejected_prediction_tokens")


class _StreamChoice(BaseModel):
    text: str | None = None
    finish_reason: str | None = None


class _StreamChunk(BaseModel):
    choices: list[_StreamChoice] = []
    usage: _StreamUsage | None = None
    error: Any = None


class _ListedModel(BaseModel):
    id: str


class _ModelList(BaseModel):
    data: list[_ListedModel]


class HttpClient:
    """For any server with OpenAI's Completions API. Prompts are words, as not every server takes token ids."""

    def __init__(self, session: aiohttp.ClientSession, base: str) -> None:
        self._session, self._base, self.model = session, base, ""

    @classmethod
    @asynccontextmanager
    async def connect(cls, url: str, model: str | None, api_key: str | None) -> AsyncIterator["HttpClient"]:
        base = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1") + "/v1"
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_SECONDS),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        ) as session:
            client = cls(session, base)
            client.model = model or await client._first_model()
            yield client

    @asynccontextmanager
    async def _call(
        self, method: str, route: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._base}/{route}"
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    said = (await response.content.read(300)).decode(errors="replace")
                    raise InfcError(f"{url} answered {response.status}: {said!r}")
                yield response
        except ValidationError:
            raise InfcError(f"{url} does not answer as OpenAI's API does. Check the address.") from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise InfcError(
                f"The request to {url} failed: {str(error) or 'it timed out'}. Check the address and the server."
            ) from None

    async def _first_model(self) -> str:
        async with self._call("GET", "models") as response:
            listed = _ModelList.model_validate_json(await response.read()).data
        if not listed:
            raise InfcError(f"{self._base} lists no models. Name one with --model.")
        return listed[0].id

    async def send(self, pieces: list[int], tokens: int, temperature: float, timing: RequestTiming) -> None:
        body = {
            "model": self.model,
            "prompt": " ".join(_WORDS[piece % len(_WORDS)] for piece in pieces),
            "max_tokens": tokens,
            "temperature": temperature,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        usage, finished = None, False
        async with self._call("POST", "completions", body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = _StreamChunk.model_validate_json(line[5:])
                if chunk.error:
                    raise InfcError(f"The server failed in mid-stream: {str(chunk.error)[:300]!r}")
                # Some servers end with an empty chunk that only gives the reason.
                if any(
                    choice.text or not choice.finish_reason or not timing.arrivals for choice in chunk.choices
                ):
                    timing.arrivals.append(time.perf_counter())
                finished |= any(choice.finish_reason for choice in chunk.choices)
                usage = chunk.usage or usage
        if not finished:
            raise InfcError(
                "The server's stream ended with no finish reason. Check that it streams completions."
            )
        usage = usage or _StreamUsage(prompt_tokens=len(pieces), completion_tokens=len(timing.arrivals))
        timing.prompt_tokens, timing.output_tokens = usage.prompt_tokens, usage.completion_tokens
        timing.cached_tokens, timing.accepted_tokens = usage.cached, usage.accepted
        if usage.accepted is not None:
            timing.drafted_tokens = usage.accepted + (usage.rejected or 0)
