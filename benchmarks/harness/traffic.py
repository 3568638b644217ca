"""`infc serve` as a child process on loopback, and requests to all of its APIs whose right answers are known."""

import asyncio
import json
import random
import subprocess
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

import infc
from harness.workloads import TOPICS

Json = dict[str, Any]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"enum": TOPICS}},
    "required": ["topic"],
    "additionalProperties": False,
}
_INVALID: list[Json] = [{"temperature": -1}, {"regex": "("}, {"logit_bias": {"999999": 1}}, {"stream": 3}]
CLIENTS = 64
PLAIN_SAMPLING = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class KnownRequest:
    fields: Json
    """For the engine."""
    expected: str

    def body(self, route: str) -> Json:
        fields = self.fields.copy()
        if fields.pop("reasoning", None) is False:
            fields["chat_template_kwargs"] = {"enable_thinking": False}
        if route == RESPONSES:
            fields["input"], fields["max_output_tokens"] = fields.pop("messages"), fields.pop("max_tokens")
        return fields


def known_requests(artifact: Path, count: int, heading: str = "Note") -> list[KnownRequest]:
    """The right answers come from an engine that takes one request at a time, with no drafts."""
    rng, made = random.Random(0), []
    with infc.Engine(artifact, speculate="off") as engine:
        for number in range(count):
            text = f"{heading} {number}: say something about {' and '.join(rng.sample(TOPICS, rng.randint(1, 6)))}."
            fields: Json = {
                "max_tokens": rng.randint(2, 24),
                "temperature": rng.choice([0, 0.8]),
                "seed": number,
                # A server would otherwise take the model's own sampling defaults.
                **PLAIN_SAMPLING,
            }
            if number % 4 == 0:
                fields["prompt"] = text
            else:
                # The APIs differ in whether a model reasons by default.
                fields |= {"messages": [{"role": "user", "content": text}], "reasoning": False}
            if number % 7 == 0:
                fields["json_schema"] = SCHEMA
            elif number % 11 == 0 and "messages" in fields:
                fields |= {"tools": [{"name": "look_up", "parameters": SCHEMA}], "max_tokens": 30}
            answer = engine.generate(**fields, tool_choice="required" if "tools" in fields else None)
            calls = "".join(call.arguments for call in answer.tool_calls or ())
            made.append(KnownRequest(fields, answer.text + calls))
    return made


def text_of(route: str, event: Json) -> str:
    """The text and the calls' arguments in a whole response or in one event."""
    if route in (CHAT, COMPLETIONS):
        part: Json = next((each.get("message") or each.get("delta") or each for each in event["choices"]), {})
        calls = "".join(call["function"]["arguments"] for call in part.get("tool_calls", ()))
        return (part.get("text") or part.get("content") or "") + calls
    if route == MESSAGES:
        return "".join(block.get("text", "") for block in event.get("content") or [event.get("delta", {})])
    return event.get("delta") or "".join(item["content"][0]["text"] for item in event.get("output", ()))


async def pieces(
    session: aiohttp.ClientSession, route: str, body: Json, key: str = ""
) -> AsyncGenerator[str, None]:
    async with session.post(route, json=body, headers={"x-api-key": key}, raise_for_status=True) as response:
        if not body.get("stream"):
            yield text_of(route, await response.json())
        async for line in response.content:
            if line.startswith(b"data: {"):
                if (event := json.loads(line[6:])).get("error") or event.get("type") == "response.failed":
                    raise aiohttp.ClientError(line.decode())
                yield text_of(route, event)


def _failure(status: int) -> str:
    return "STARVED: 429" if status == 429 else f"FAILED: {status}"


async def send_request(
    session: aiohttp.ClientSession, key: str, case: KnownRequest, rng: random.Random
) -> str:
    """Sends it to a random API, at times invalid or cut off, and returns the outcome."""
    chat_routes = [CHAT] if "tools" in case.fields else [CHAT, MESSAGES, RESPONSES]
    route = COMPLETIONS if "prompt" in case.fields else rng.choice(chat_routes)
    body, draw = case.body(route) | {"stream": rng.random() < 0.6}, rng.random()
    if "tools" in body:
        body |= {"tool_choice": "required"}
    if draw < 0.08:
        data = rng.choice([json.dumps(body)[:-3], *(json.dumps(body | each) for each in _INVALID)])
        async with session.post(route, data=data, headers={"x-api-key": key}) as response:
            if response.status == 200:
                return "WRONG: a bad request got 200"
            return "refused" if response.status == 400 else _failure(response.status)
    try:
        async with (
            asyncio.timeout(rng.uniform(0, 1.5) if draw < 0.2 else None),
            aclosing(pieces(session, route, body, key)) as stream,
        ):
            text = "".join([piece async for piece in stream])
    except TimeoutError:
        return "left"
    except aiohttp.ClientResponseError as error:
        return _failure(error.status)
    return "right" if text == case.expected else f"WRONG: {text!r} for {case.expected!r}"


@asynccontextmanager
async def server_process(
    artifact: Path, *options: object
) -> AsyncIterator[tuple[aiohttp.ClientSession, subprocess.Popen[str]]]:
    """A session with it, and its process."""
    command = [sys.executable, "-m", "infc", "serve", str(artifact), "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout
        try:
            url, unlimited = process.stdout.readline().strip(), aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(url, connector=unlimited) as session:
                yield session, process
        finally:
            process.terminate()


async def metrics(session: aiohttp.ClientSession, key: str = "") -> dict[tuple[str, ...], float]:
    async with session.get("/metrics", headers={"x-api-key": key}, raise_for_status=True) as response:
        families = text_string_to_metric_families(await response.text())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def megabytes(process: int, field: str) -> float:
    """A figure of a process's memory: VmRSS is what is resident now, and VmHWM its peak."""
    return int(Path(f"/proc/{process}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024
