"""Reads a folder's tokenizer, chat templates, stop tokens and advised sampling, as transformers does."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from infc.compiler.frontend.chat_templates import choose_templates, end_of_turn_tokens, stored_templates
from infc.compiler.frontend.config_files import VOCABULARIES
from infc.compiler.frontend.generation_config import (
    GenerationConfig,
    generation_config,
    stored_generation_config,
)
from infc.compiler.frontend.interface import ReadOptions, TextFiles, warn
from infc.errors import InfcError
from infc.hub.folder import ModelFolder

_KNOWN_STOP_TOKENS = (
    (("<|return|>", "<|call|>"), ("<|end|>",)),
    (("<|calls|>", "<|flush|>"), ("<|end|>",)),
    (("<turn|>", "<|tool_response>"), ()),
)
"""A tokenizer with all of the first ends an answer at each, and never at the second: gpt-oss, Solar and Gemma 4."""


def read_text_files(
    folder: Path, config: Any, options: ReadOptions, stored: tuple[dict[str, Any], Path] | None = None
) -> TextFiles:
    """Read a folder's text files. `stored` takes the place of its generation config."""
    generation = generation_config(*stored or stored_generation_config(folder), options.generation)
    template_file = options.chat_template
    loaded, tokenizer = load_tokenizer(folder, config)
    stops = [*_declared_stops(generation, config, tokenizer), *generation.stop_string_tokens(tokenizer)]
    if tokenizer is None:
        if template_file:
            raise InfcError(f"--chat-template needs a tokenizer. Put tokenizer.json in {folder}.")
        warn("The checkpoint has no tokenizer, so prompts will have to be token ids.")
        return text_files(generation, stops)
    special = {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    templates = choose_templates({} if template_file else stored_templates(folder), template_file)
    stops = stop_tokens([*stops, loaded.eos_token_id], templates, special, tokenizer)
    return text_files(
        generation,
        stops,
        tokenizer=tokenizer.to_str(),
        chat_templates=templates,
        special_tokens=special,
        response_template=getattr(loaded, "response_template", None),
        folder=folder,
    )


def text_files(generation: GenerationConfig, stops: Iterable[Any], **fields: Any) -> TextFiles:
    tokens = tuple(sorted({token for token in stops if isinstance(token, int)}))
    return TextFiles(tokens, sampling=generation.sampling, suppressed=generation.suppressed, **fields)


def _declared_stops(generation: GenerationConfig, config: Any, tokenizer: Tokenizer | None) -> list[Any]:
    """The configs' end tokens. Beside a generation config's, only special ones count: others are leftovers."""
    entries = (getattr(each, "eos_token_id", None) for each in (config, getattr(config, "text_config", None)))
    others = [token for entry in entries for token in (entry if isinstance(entry, list) else [entry])]
    if not generation.eos_token_id:
        return others
    added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
    return [*generation.eos_token_id, *(token for token in others if token in added and added[token].special)]


def stop_tokens(
    declared: Iterable[Any], templates: Mapping[str, str], special: Mapping[str, str], tokenizer: Tokenizer
) -> list[Any]:
    """Correct the declared ones, which often lack the token that ends a call, or have one that ends only a part."""
    added = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
    stops = [*declared, *end_of_turn_tokens(templates, special, tokenizer)]
    for endings, others in _KNOWN_STOP_TOKENS:
        if all(text in added for text in endings):
            stops = [token for token in stops if token not in map(added.get, others)]
            stops += [added[text] for text in endings]
    return stops


def load_tokenizer(folder: Path, config: Any = None) -> tuple[Any, Tokenizer | None]:
    """transformers' tokenizer and the `tokenizers` one inside it. Both are None if the folder has none."""
    if not (files := ModelFolder(folder).glob(*VOCABULARIES)):
        return None, None
    try:
        # Where mistral-common is installed, transformers would prefer its tokenizer, which cannot be saved as JSON.
        loaded = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, mistral_format=False
        )
        tokenizer = loaded.backend_tokenizer
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        fix = "Mend its files, or use those of the original model"
        if "tokenizer.json" not in files:
            fix = f"It has {files[0]} and no tokenizer.json: load it with transformers, and save it again"
        raise InfcError(f"The tokenizer in {folder} does not load: {cause}. {fix}.") from None
    # A prompt is never cut or padded, whatever the file was saved with.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return loaded, tokenizer
