"""Reads a GGUF model's tokenizer, chat templates, stop tokens and advised sampling."""

import logging
import re
from typing import Any

from infc.compiler.frontend.common.imported_model import ReadOptions, TextFiles
from infc.compiler.frontend.gguf.files.model import GgufModel
from infc.compiler.frontend.gguf.vocab.tokenizer import build_tokenizer
from infc.compiler.frontend.gguf.vocab.vocabulary import read_vocabulary
from infc.compiler.frontend.text.chat_templates import PROBE_TOOLS, PROBE_TURNS, choose_templates
from infc.compiler.frontend.text.generation_config import generation_config
from infc.compiler.frontend.text.text_files import stop_tokens, text_files
from infc.errors import InfcError, RequestError
from infc.tokenizer.chat_template import ChatTemplate

_WRITE_BOS = "{{ bos_token }}{# The model's file asks for a BOS, which its template leaves out. #}\n"
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty", "penalty_last_n": "repeat_last_n"}
"""The keys under `general.sampling` that a generation config spells otherwise."""
_PENALISED_TOKENS = 64


def read_text(model: GgufModel, rows: int, options: ReadOptions) -> TextFiles:
    """Build the text files of a model whose embedding has this many rows."""
    generation = generation_config(_generation_settings(model), model.label, options.generation)
    if (vocabulary := read_vocabulary(model)) is None:
        if options.chat_template:
            raise InfcError(f"--chat-template needs a tokenizer, and {model.label} has none. Leave it out.")
        logging.getLogger("infc").warning(
            "The GGUF file has no tokenizer, so prompts will have to be token ids."
        )
        eos = model.metadata.get("tokenizer.ggml.eos_token_id")
        stops: list[Any] = [eos] if isinstance(eos, int) and 0 <= eos < rows else []
        return text_files(
            generation, [*stops, *generation.eos_token_id, *generation.stop_string_tokens(None)]
        )
    if len(vocabulary.tokens) > rows:
        model.mismatch(f"has {len(vocabulary.tokens):,} tokens, and embeddings for {rows:,}")
    tokenizer, special = build_tokenizer(vocabulary), vocabulary.special_tokens
    templates = choose_templates(_stored_templates(model), options.chat_template)
    stops = stop_tokens(vocabulary.stop_tokens, templates, special, tokenizer)
    stops += *generation.eos_token_id, *generation.stop_string_tokens(tokenizer)
    if vocabulary.adds_bos:
        templates = {name: _with_bos(name, source, special) for name, source in templates.items()}
    return text_files(
        generation, stops, tokenizer=tokenizer.to_str(), chat_templates=templates, special_tokens=special
    )


def _generation_settings(model: GgufModel) -> dict[str, Any]:
    """`general.sampling` by transformers' names. A penalty counts 64 tokens unless told, and -1 means all."""
    prefix, metadata = "general.sampling.", model.metadata
    names = {key: key.removeprefix(prefix) for key in metadata if key.startswith(prefix)}
    settings = {_SAMPLING.get(name, name): metadata[key] for key, name in names.items()}
    last = settings.pop("repeat_last_n", _PENALISED_TOKENS)
    if settings.get("repetition_penalty", 1) != 1 and last != -1:
        settings["repeat_last_n"] = last
    return settings | {"suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens")}


def _stored_templates(model: GgufModel) -> dict[str, str]:
    """The templates by name: `tokenizer.chat_template` is the default, and `.NAME` after it is any other."""
    return {
        match[1] or "default": source
        for key, source in model.metadata.items()
        if (match := re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key)) and isinstance(source, str)
    }


def _with_bos(name: str, source: str, special: dict[str, str]) -> str:
    """Make a template write a BOS. One that rejects the trial conversation is judged by its text."""
    variables = {"tools": PROBE_TOOLS} if name == "tool_use" else {}
    try:
        opening = ChatTemplate(source, special).render(PROBE_TURNS[:1], variables=variables)
        writes_bos = opening.lstrip().startswith(special["bos_token"])
    except RequestError:
        writes_bos = "bos_token" in source or special["bos_token"] in source
    return source if writes_bos else _WRITE_BOS + source
