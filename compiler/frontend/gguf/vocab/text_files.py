"""A GGUF model's tokenizer, chat template and end-of-turn tokens."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from infc.compiler.frontend.common.imported_model import ReadOptions, TextFiles
from infc.compiler.frontend.gguf.files.header import RECONVERT
from infc.compiler.frontend.gguf.files.model import GgufModel
from infc.compiler.frontend.gguf.vocab.tokenizer import build_tokenizer
from infc.compiler.frontend.gguf.vocab.vocabulary import read_vocabulary
from infc.compiler.frontend.text.chat_templates import (
    PROBE_TOOLS,
    PROBE_TURNS,
    choose_templates,
    end_of_turn_tokens,
)
from infc.compiler.frontend.text.generation_config import generation_config
from infc.compiler.frontend.text.text_files import stop_tokens
from infc.errors import InfcError, RequestError
from infc.tokenizer.chat_template import ChatTemplate

_WRITE_BOS = "{{ bos_token }}{# The model's file asks for a BOS, which its template leaves out. #}\n"
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty", "penalty_last_n": "repeat_last_n"}
"""The keys under `general.sampling` that a generation config spells otherwise."""
_PENALISED_TOKENS = 64


def read_text(contents: GgufModel, rows: int, reading: ReadOptions) -> TextFiles:
    """`rows` are the embedding's."""
    generation = generation_config(_generation_settings(contents), contents.label, reading.generation)
    text = _read(contents, rows, reading.chat_template)
    tokenizer = Tokenizer.from_str(text.tokenizer) if text.tokenizer and generation.stop_strings else None
    further = {*generation.eos_token_id, *generation.stop_string_tokens(tokenizer)}
    return replace(
        text,
        stop_tokens=tuple(sorted({*text.stop_tokens, *(token for token in further if token is not None)})),
        sampling=generation.sampling,
        suppressed=generation.suppressed,
    )


def _generation_settings(contents: GgufModel) -> dict[str, Any]:
    """In llama.cpp a repetition penalty counts the last 64 tokens, unless the file gives a number, or -1 for all."""
    prefix, metadata = "general.sampling.", contents.metadata
    names = {key: key.removeprefix(prefix) for key in metadata if key.startswith(prefix)}
    settings = {_SAMPLING.get(name, name): metadata[key] for key, name in names.items()}
    last = settings.pop("repeat_last_n", _PENALISED_TOKENS)
    if settings.get("repetition_penalty", 1) != 1 and last != -1:
        settings["repeat_last_n"] = last
    return settings | {"suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens")}


def _read(contents: GgufModel, rows: int, template_file: Path | None) -> TextFiles:
    if (vocabulary := read_vocabulary(contents)) is None:
        if template_file:
            raise InfcError(
                f"--chat-template needs a tokenizer, and {contents.label} has none. Leave it out."
            )
        logging.getLogger("infc").warning(
            "The GGUF file has no tokenizer, so prompts will have to be token ids."
        )
        declared = contents.metadata.get("tokenizer.ggml.eos_token_id")
        return TextFiles((declared,) if isinstance(declared, int) and 0 <= declared < rows else ())
    if len(vocabulary.tokens) > rows:
        raise InfcError(
            f"{contents.label} has {len(vocabulary.tokens):,} tokens, and embeddings for {rows:,}. {RECONVERT}"
        )
    tokenizer, special, stops = build_tokenizer(vocabulary), vocabulary.special_tokens, vocabulary.stops
    templates = choose_templates(_stored_templates(contents), template_file)
    stops = stops | end_of_turn_tokens(templates, special, tokenizer)
    if vocabulary.adds_bos:
        templates = {name: _with_bos(name, source, special) for name, source in templates.items()}
    return TextFiles(stop_tokens(stops, tokenizer), tokenizer.to_str(), templates, special)


def _stored_templates(contents: GgufModel) -> dict[str, str]:
    """`tokenizer.chat_template` is the default, and `tokenizer.chat_template.NAME` is any other."""
    return {
        match[1] or "default": source
        for key, source in contents.metadata.items()
        if (match := re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key)) and isinstance(source, str)
    }


def _with_bos(name: str, source: str, special: dict[str, str]) -> str:
    """The default has been tried already. A template for tools that rejects ours is judged by its text."""
    variables = {"tools": PROBE_TOOLS} if name == "tool_use" else {}
    try:
        opening = ChatTemplate(source, special).render(PROBE_TURNS[:1], variables=variables)
        writes_bos = opening.lstrip().startswith(special["bos_token"])
    except RequestError:
        writes_bos = "bos_token" in source or special["bos_token"] in source
    return source if writes_bos else _WRITE_BOS + source
