"""The three ways that `infc run` prints answers: one prompt, a chat and a batch."""

import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from infc.cli.terminal import print_note, print_status
from infc.errors import RequestError
from infc.runtime.requests.outputs import Completion, Delta
from infc.utils.text import decode_text

if TYPE_CHECKING:
    from infc.runtime.engine import Engine

History = list[dict[str, str]]
_MAX_LINE_BYTES = 64 << 20
# A model's text stays text: it sends no escape sequences to a terminal.
_CONTROLS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"} | {13: ""}


def decode(data: bytes, origin: str) -> str:
    try:
        return decode_text(data)
    except UnicodeError:
        raise RequestError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None


def _print_json(completion: Completion) -> None:
    line = asdict(completion)
    for choice in line["choices"] or ():
        del choice["id"]
    for answer in line, *(line["choices"] or ()):
        for entry in (answer["logprobs"] or []) + (answer["prompt_logprobs"] or []):
            for alternative in entry["top_logprobs"]:
                del alternative["top_logprobs"]
        if not answer["usage"]["reasoning_tokens"]:
            del answer["usage"]["reasoning_tokens"]
        for name in "logprobs", "choices", "reasoning", "tool_calls", "prompt_logprobs":
            if answer[name] is None:
                del answer[name]
    click.echo(json.dumps(line))


def _shown(deltas: Iterable[Delta]) -> Iterator[Delta]:
    """Prints text as it comes. Reasoning that comes apart from it goes to standard error, dimmed."""
    on_terminal, is_reasoning = sys.stdout.isatty(), False
    for delta in deltas:
        if delta.reasoning:
            click.secho(delta.reasoning.translate(_CONTROLS), nl=False, err=True, dim=True)
            is_reasoning = True
        if is_reasoning and (delta.text or delta.finish_reason):
            print_status()
            is_reasoning = False
        click.echo(delta.text.translate(_CONTROLS) if on_terminal else delta.text, nl=False, color=True)
        yield delta


def answer(
    engine: "Engine", prompt: str, history: History | None, fields: dict[str, Any], as_json: bool
) -> None:
    """With a history, the prompt is the next turn, and both it and the answer are added."""
    turn = {"role": "user", "content": prompt}
    request: dict[str, Any] = {"prompt": prompt} if history is None else {"messages": [*history, turn]}
    with closing(engine.stream(**request, **fields)) as stream:
        completion = Completion.fold(None, list(stream if as_json else _shown(stream)))
    if as_json:
        _print_json(completion)
    else:
        click.echo()
        if completion.finish_reason == "length" and len(completion.token_ids) != fields.get("max_tokens"):
            print_note(f"the answer was cut, as the context of {engine.max_context:,} tokens is full.")
    if history is not None:
        history += [turn, {"role": "assistant", "content": completion.text}]


def chat(engine: "Engine", history: History | None, fields: dict[str, Any], as_json: bool) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` line editing.

    opening = len(history or ())
    print_status("/clear forgets the conversation, Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            line = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            click.echo()
            return
        try:
            if line == "/clear":
                del (history or [])[opening:]
            elif line:
                answer(engine, line, history, fields, as_json)
        except KeyboardInterrupt:
            click.echo()
        except RequestError as error:
            has_turns = len(history or ()) > opening
            earlier = " The prompt includes earlier turns; /clear forgets them." * has_turns
            print_status(f"error: {error}{earlier}")


def run_batch(engine: "Engine", file: BinaryIO, defaults: dict[str, Any]) -> None:
    ids: deque[object] = deque()

    def requests() -> Iterator[dict[str, Any] | RequestError]:
        for request in _read_requests(file):
            given = request.get("id") if isinstance(request, dict) else None
            ids.append(given if isinstance(given, str | int) else None)
            yield _with_defaults(request, defaults) if isinstance(request, dict) else request

    failures = total = 0
    for result in engine.generate_batch(requests()):
        total += 1
        id = ids.popleft()
        if isinstance(result, RequestError):
            failures += 1
            click.echo(json.dumps({"id": id, "error": str(result)}))
        else:
            _print_json(result)
    if not total:
        print_note("the batch has no requests.")
    elif failures == total:
        raise RequestError(
            f"No request of the batch succeeded. Each of the {total:,} lines of output has an `error`."
        )
    elif failures:
        print_note(f"{failures} of {total} requests failed; each of their lines has an `error`.")


def _with_defaults(request: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in request.items() if value is not None}
    replaced = "max_tokens" if "max_completion_tokens" in given else None
    return {name: value for name, value in defaults.items() if name != replaced} | given


def _read_requests(file: BinaryIO) -> Iterator[dict[str, Any] | RequestError]:
    """For each line that is not blank, its request or what is wrong with it."""
    for number, data in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
        try:
            if len(data) == _MAX_LINE_BYTES:
                while (rest := file.readline(_MAX_LINE_BYTES)) and not rest.endswith(b"\n"):
                    pass
                raise RequestError(f"Line {number} is over 64 MB. Shorten it.")
            if text := decode(data, f"Line {number}").strip():
                if not isinstance(request := json.loads(text), dict):
                    raise RequestError(f"Line {number} is not a JSON object. Put one on each line.")
                yield request
        except RequestError as error:
            yield error
        except (ValueError, RecursionError) as error:
            yield RequestError(f"Line {number} is not JSON ({error}). Put one whole object on each line.")
