"""Holds the messages of requests' errors to the rule by which the log leaves out a user's text."""

import ast
import pickle
import re

import pytest

import support
from infc.errors import RequestError
from infc.runtime.requests.client_text import UnknownNameError
from infc.runtime.server.errors import own_words, redact

ERRORS = "RequestError", "HttpError", "QueueFull", "PromptTooLong"
REVIEWED = {
    # Names of fields and keywords that infc knows, and notes from its own tables.
    "{} and {} disagree. Give one of them.",
    "{} cannot go with a raw prompt, so give messages",
    "{} is not supported by {}, only by {}.",
    "{} is not supported. {}",
    "Invalid request: {} must be an object.",
    "Invalid request: {} {}.",
    "A grammar's rules cannot have {}. Use suffix, or the request's own fields.",
    "Could not process {}",
    "The server is at its limit of {}. Try again soon.",
    "This model does not write a tool's arguments as JSON, so a strict one cannot have {}.",
    "This model writes a tool's arguments one by one, so a strict tool cannot have {} beside",
    "a final message of the assistant cannot be continued under a {}",
    "cannot have {}, which is a field of its own",
    "give either {} or {}",
    "give either allowed_token_ids or {}",
    "must be one of {}",
    "reasoning and chat_template_kwargs.{} disagree",
    "{} Send one as ",
    # Counts and token ids.
    "Invalid request, in input.{}",
    "The limit of {} open requests is reached.",
    "There is no token {}, which is in {}. Ids go from 0 to {}.",
    "{}, and the context holds 0 with the answer. Shorten it, or {}.",
    # For these the log has pydantic's findings instead.
    "Invalid request: {}",
    # Only the Python API reaches these, as the server turns every tool into a function first.
    "{} tools are not supported, only functions",
    "choosing a {} tool is not supported, only a function",
}
"""The starts of messages that insert, without quotes, something that is never a user's text."""
MADE_ELSEWHERE = {
    "endpoints.py": "The messages are in the table of routes.",
    "middleware.py": "It names only the server's own routes, and is not logged.",
    "analyzer.py": "It is about the probes of a template, and is caught.",
}
"""The files with a message that is not written where it is raised."""


def pattern_of(part):
    """A message with `{}` for what it inserts, unless that is quoted, a number or a constant."""
    match part:
        case ast.Constant():
            return part.value
        case ast.JoinedStr():
            return "".join(map(pattern_of, part.values))
        case ast.FormattedValue() if part.conversion == ord("r"):
            return "'"
        case ast.FormattedValue() if part.format_spec:
            return "0" if re.search("[,dfg]'$", ast.unparse(part.format_spec)) else "{}"
        case ast.FormattedValue():
            return pattern_of(part.value)
    return "{}" if re.search("[a-z]", ast.unparse(part)) else "0"


def messages():
    for folder in "runtime", "infc/tokenizer":
        for path in (support.ROOT / folder).rglob("*.py"):
            # The message of a validator's ValueError is logged too.
            validates = {"requests", "server"} & set(path.relative_to(support.ROOT).parts)
            names, source = (*ERRORS, *["ValueError"] * bool(validates)), path.read_text()
            for node in ast.walk(ast.parse(source)) if any(f"{name}(" in source for name in names) else ():
                if isinstance(node, ast.Call) and getattr(node.func, "id", None) in names:
                    yield path.name, own_words(pattern_of(node.args[node.func.id == "HttpError"]))


def test_a_message_has_a_users_text_only_in_quotes_or_after_a_colon():
    """If this fails, write the new value with `!r` or after a colon. If it is never a user's text, list it above."""
    found = list(messages())
    assert len(found) > 100
    assert not [
        (file, message)
        for file, message in found
        if "{}" in message
        and not (message == "{}" and file in MADE_ELSEWHERE)
        and not any(message.startswith(each) and "{}" not in message[len(each) :] for each in REVIEWED)
    ]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RequestError("The model's role 'zebra' is odd."), "The model's role ..."),
        (RequestError('Invalid request: no tool "zebra\'s".'), "Invalid request: no tool ..."),
        (RequestError("The template failed: zebra"), "The template failed"),
        (KeyError("zebra"), "..."),
        (ValueError("zebra"), "..."),
    ],
)
def test_a_cause_ends_where_a_users_text_may_begin(error, cause):
    assert redact(error) == (type(error).__name__, cause)


def test_an_unknown_name_reaches_another_process_and_stays_out_of_its_log():
    error = pickle.loads(pickle.dumps(UnknownNameError("{} is not a field.", "{zebra}{}")))
    assert (str(error), redact(error).cause) == ("{zebra}{} is not a field.", "... is not a field.")
