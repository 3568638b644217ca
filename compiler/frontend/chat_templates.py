"""Finds a model's chat templates, and renders short conversations with them to see how a turn ends."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from infc.artifact.layout import CHAT_TEMPLATES
from infc.compiler.frontend.config_files import read_json
from infc.errors import InfcError, RequestError
from infc.files.safetensors import refuse_lfs_pointer
from infc.tokenizer.chat_template import ChatTemplate
from infc.utils.text import decode_text

_ANSWER = "0123456789"
PROBE_TURNS = {"role": "user", "content": "Count."}, {"role": "assistant", "content": _ANSWER}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "count", "arguments": {"to": 9}}}
_CALLING_TURNS = PROBE_TURNS[0], {"role": "assistant", "content": _ANSWER, "tool_calls": [_CALL]}
_PARAMETERS = {"type": "object", "properties": {"to": {"type": "integer", "description": "The end."}}}
_FUNCTION = {"name": "count", "description": "Counts.", "parameters": _PARAMETERS | {"required": ["to"]}}
PROBE_TOOLS = [{"type": "function", "function": _FUNCTION}]


def template_file_in(folder: Path) -> Path | None:
    """Where a folder keeps its default template. chat_template.json comes last, since only a processor reads it."""
    for name in "additional_chat_templates/default.jinja", "chat_template.jinja":
        if (folder / name).is_file():
            return folder / name
    settings = folder / "tokenizer_config.json", folder / "chat_template.json"
    return next((path for path in settings if path.is_file() and read_json(path).get("chat_template")), None)


def stored_templates(folder: Path) -> dict[str, str]:
    """A folder's templates by name. As in transformers, any template file hides all of tokenizer_config.json's."""
    paths = sorted(folder.glob("additional_chat_templates/*.jinja"))
    named = {path.stem: _read_template(path) for path in paths}
    file = template_file_in(folder)
    return named if file is None or (named and file.suffix == ".json") else _templates_in(file) | named


def _templates_in(file: Path) -> dict[str, str]:
    if file.suffix.lower() != ".json":
        return {"default": _read_template(file)}
    entry: Any = read_json(file).get("chat_template")
    with suppress(KeyError, TypeError, AttributeError):
        named = {"default": entry} if isinstance(entry, str) else entry
        named = {each["name"]: each["template"] for each in named} if isinstance(named, list) else named
        if all(isinstance(text, str) for text in (*named, *named.values())):
            return dict(named)
    raise InfcError(
        f"In {file}, chat_template should be a string, or a list of objects with a name and a template. "
        "Mend it, or give a template with --chat-template FILE."
    )


def choose_templates(stored: Mapping[str, str], template_file: Path | None) -> dict[str, str]:
    """The templates of a model that a request can select. The user's file replaces them all."""
    written = {name: text for name, text in stored.items() if text}
    stored = _templates_in(template_file) if template_file else written
    if stored and "default" not in stored:
        raise InfcError(
            f"The model has chat templates named {', '.join(map(repr, stored))}, but none named default. "
            "Give the one to use with --chat-template FILE."
        )
    return {name: stored[name] for name in CHAT_TEMPLATES if name in stored}


def _read_template(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return decode_text(path)
    except UnicodeError:
        raise InfcError(f"The chat template {path} is not UTF-8. Save it as UTF-8.") from None


def end_of_turn_tokens(
    templates: Mapping[str, str], special: Mapping[str, str], tokenizer: Tokenizer
) -> set[int]:
    """Try the templates, and return the special tokens that they put after an answer."""
    if not templates:
        return set()
    template = ChatTemplate(templates["default"], special, templates.get("tool_use"))
    try:
        if "Count." not in template.render(PROBE_TURNS[:1]):
            raise RequestError("The chat template leaves out the user's message")
        texts = [template.render(PROBE_TURNS, False)]
    except RequestError as error:
        raise InfcError(f"{error}. Give a working template with --chat-template FILE.") from None
    if "tool_use" in templates:
        # A template that rejects this tool may still take the user's.
        with suppress(RequestError):
            texts.append(template.render(PROBE_TURNS, False, {"tools": PROBE_TOOLS}))
    added = tokenizer.get_added_tokens_decoder()

    def specials(text: str) -> list[int | None]:
        """A text's tokens, with None for each that is not special."""
        tokens = tokenizer.encode(text.strip(), add_special_tokens=False).ids
        return [token if token in added and added[token].special else None for token in tokens]

    # A token that also comes between an answer's text and its call closes only the text.
    inside = []
    with suppress(RequestError):
        turn = template.render(_CALLING_TURNS, False, {"tools": PROBE_TOOLS}).partition(_ANSWER)[2]
        inside = specials(turn.partition("count")[0]) if "count" in turn else []
    ends = set()
    for following in (specials(text.partition(_ANSWER)[2]) for text in texts):
        if following and following[0] is not None:
            tokens = [token for token in following if token is not None]
            ends.add(next((token for token in tokens if token not in inside), tokens[0]))
    return ends
