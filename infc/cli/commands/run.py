"""`infc run`"""

import os
import sys
from typing import Any, BinaryIO

import click

from infc.cli.engine_options import ENGINE_OPTIONS, ENGINE_SECTIONS, open_engine
from infc.cli.options import ANY_PATH, command_with, option, pop_options
from infc.cli.terminal import print_note


@command_with(
    option("-p", "--prompt", help="The prompt.  [default: standard input, or a chat on a terminal]"),
    option(
        "--batch",
        type=click.File("rb"),
        metavar="FILE.jsonl",
        help="One request on each line; - is standard input.",
    ),
    option("--adapter", "model", metavar="NAME", help="One of the artifact's adapters.  [default: the base]"),
    option("--raw", is_flag=True, help="Continue the text, with no chat template."),
    option("--system", help="A system message."),
    option("-n", "--max-tokens", type=int, help="The longest answer.  [default: until the context is full]"),
    option("--temperature", type=float, help="How freely to sample.  [default: 0, which is greedy]"),
    option("--top-k", type=int, help="Sample among this many likeliest tokens."),
    option(
        "--top-p", type=float, help="Sample among the likeliest tokens that together have this probability."
    ),
    option("--min-p", type=float, help="Sample among tokens at least this fraction as likely as the best."),
    option("--repetition-penalty", type=float, help="Above 1, avoid the tokens of the prompt and answer."),
    option("--presence-penalty", type=float, help="Lower the logit of each token that the answer has."),
    option(
        "--frequency-penalty", type=float, help="Lower a token's logit for each time that the answer has it."
    ),
    option("--seed", type=int, help="The same seed samples the same answer.  [default: random]"),
    option("--stop", multiple=True, help="End the answer before this text. May be repeated."),
    option("--ignore-eos", is_flag=True, default=None, help="Go on past the end of the turn."),
    option("--logprobs", type=int, metavar="N", help="Report logprobs, with N alternatives. Implies --json."),
    option("--json", "as_json", is_flag=True, help="Print one JSON line, with token ids and usage."),
    sections=ENGINE_SECTIONS,
)
@click.argument("artifact", type=ANY_PATH)
def command(
    artifact: str,
    prompt: str | None,
    batch: BinaryIO | None,
    raw: bool,
    system: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer a prompt, a file of requests or a chat. In a batch, the sampling options are each line's defaults.

    ARTIFACT may also be a model, which is compiled through the build cache.
    """
    from infc.cli import answers
    from infc.runtime.requests.request import Request

    engine_options = pop_options(options, ENGINE_OPTIONS)
    if batch and (prompt is not None or system is not None):
        raise click.UsageError("--batch takes its prompts from the file, so leave out -p and --system.")
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, so leave out --raw.")
    fields = {
        name: list(value) if name == "stop" else value for name, value in options.items() if value is not None
    }
    Request.parse({"prompt": "", **fields})
    if not batch and "temperature" not in fields and fields.keys() & {"top_k", "top_p", "min_p"}:
        print_note("--top-k, --top-p and --min-p need a --temperature, as the default is greedy.")
    for flag, text in ("-p", prompt), ("--system", system):
        answers.decode(os.fsencode(text or ""), f"The text of {flag}")
    if prompt is None and not batch and sys.stdin is None:
        raise click.UsageError("Standard input is closed, so give the prompt with -p.")
    if prompt is None and not batch and not sys.stdin.isatty():
        prompt = answers.decode(sys.stdin.buffer.read(), "Standard input")

    with open_engine(artifact, **engine_options) as engine:
        engine.processor.adapter(options["model"])
        if engine.model.adapters and not batch and "model" not in fields:
            names = ", ".join(engine.model.adapters)
            print_note(f"the base answers. --adapter chooses one of {names}.")
        history = [] if system is None else [{"role": "system", "content": system}]
        raw = raw or not (engine.has_chat_template or history)
        as_json = as_json or "logprobs" in fields
        if batch:
            answers.run_batch(engine, batch, fields)
        elif prompt is not None:
            answers.answer(engine, prompt, None if raw else history, fields, as_json)
        else:
            answers.chat(engine, None if raw else history, fields, as_json)
