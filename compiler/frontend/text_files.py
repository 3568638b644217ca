"""Reads a folder's tokenizer, chat templates, stop tokens and generation_config.json, as transformers does.

A generation setting that would change the answer is used, or refused by name.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from tokenizers import Tokenizer

from infc.compiler.frontend.chat_templates import choose_templates, end_of_turn_tokens, stored_templates
from infc.compiler.frontend.config_files import AS_LIST, VOCABULARIES, read_json
from infc.compiler.frontend.interface import ReadOptions, TextFiles
from infc.errors import InfcError, explain_validation_error, warn
from infc.hub.folder import ModelFolder

_KNOWN_STOP_TOKENS = (
    (("<|return|>", "<|call|>"), ("<|end|>",)),
    (("<|calls|>", "<|flush|>"), ("<|end|>",)),
    (("<turn|>", "<|tool_response>"), ()),
)
"""A tokenizer with all of the first ends an answer at each, and never at the second: gpt-oss, Solar and Gemma 4."""
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 1 << 30),
    "top_p": (1e-6, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "repeat_last_n": (0, 1 << 30),
}
_CUTOFFS = "typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"
"""These act only while sampling."""
_UNSUPPORTED = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["min_length", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"]),
    **dict.fromkeys([*_CUTOFFS[1:], "penalty_alpha", "dola_layers", "token_healing"]),
    **dict.fromkeys(["begin_suppress_tokens", "sequence_bias", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["forced_bos_token_id", "force_words_ids", "constraints", "watermarking_config"]),
    # These are llama.cpp's, from a GGUF file.
    **dict.fromkeys(["mirostat", "xtc_probability", "sequence"]),
}
"""The settings that infc cannot apply. Each does nothing if it is empty or zero, or has this value."""
_OLD_DEFAULTS = ("do_sample", False), ("top_k", 50)
"""transformers once wrote all of its defaults into config.json, where they are no advice."""


class GenerationConfig(BaseModel):
    """How a model's makers ask it to be sampled and stopped, by transformers' names."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    eos_token_id: Annotated[list[int | None], AS_LIST] = []
    stop_strings: Annotated[list[str], AS_LIST] = []
    suppress_tokens: list[NonNegativeInt] = []
    bad_words_ids: list[Annotated[list[NonNegativeInt], Field(min_length=1)]] = []

    @property
    def sampling(self) -> dict[str, float]:
        """The settings that a request could have, where their values are in range."""
        settings = self.model_extra or {}
        given = {name: settings.get(name) for name in _SAMPLING_RANGES}
        if settings.get("do_sample") is False:
            given["temperature"] = 0
        if isinstance(top_k := given["top_k"], int | float) and top_k % 1 == 0:
            # vLLM turns it off with -1.
            given["top_k"] = 0 if top_k == -1 else int(top_k)
        if isinstance(top_p := given["top_p"], int | float) and top_p >= 0:
            # In transformers, 0 keeps the likeliest token, and anything over 1 keeps all.
            given["top_p"] = min(max(top_p, _SAMPLING_RANGES["top_p"][0]), 1)
        return {
            name: round(value, 6)
            for name, value in given.items()
            if isinstance(value, int if name in ("top_k", "repeat_last_n") else int | float)
            and _SAMPLING_RANGES[name][0] <= value <= _SAMPLING_RANGES[name][1]
        }

    @property
    def suppressed(self) -> tuple[int, ...]:
        """The tokens that an answer never holds. transformers does not ban the end of the text as a bad word."""
        banned = {token for [token] in self.bad_words_ids if token not in self.eos_token_id}
        return tuple(sorted({*self.suppress_tokens, *banned}))

    def stop_string_tokens(self, tokenizer: Tokenizer | None) -> list[int]:
        added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        tokens = {token.content: id for id, token in added.items()}
        if others := [text for text in self.stop_strings if text not in tokens]:
            problem = f"has {others[0]!r} in stop_strings, and infc takes only added tokens there"
            raise _refusal("The generation config", problem, ["stop_strings"])
        return [tokens[text] for text in self.stop_strings]


_SETTINGS = *_SAMPLING_RANGES, "do_sample", *GenerationConfig.model_fields


def draft_overrides(suppressed: Sequence[int]) -> dict[str, Any]:
    """Overrides that clear a draft model's own settings, since it only proposes the model's tokens."""
    return dict.fromkeys([*_SETTINGS, *_UNSUPPORTED]) | {"suppress_tokens": list(suppressed)}


def stored_generation_config(folder: Path) -> tuple[dict[str, Any], Path]:
    """The settings and their file. As in transformers, config.json stands in for a missing generation_config.json."""
    if (file := folder / "generation_config.json").is_file():
        return read_json(file), file
    file = folder / "config.json"
    stored = read_json(file) if file.is_file() else {}
    return dict(item for item in stored.items() if item not in _OLD_DEFAULTS), file


def generation_config(
    stored: Mapping[str, Any], file: Path | str, overrides: Mapping[str, Any] | None
) -> GenerationConfig:
    """Check the settings of any kind of model file, under those of `--override-generation-config`."""
    settings, overrides = dict(stored), dict(overrides or {})
    if unknown := [name for name in overrides if name not in (*_SETTINGS, *_UNSUPPORTED)]:
        raise InfcError(
            f"--override-generation-config has {', '.join(unknown)}, which would have no effect. It can set "
            f"{', '.join(_SETTINGS)}."
        )
    origin = f"{file}, with --override-generation-config," if overrides else str(file)
    if "temperature" in overrides:
        settings.pop("do_sample", None)
    settings = {name: value for name, value in (settings | overrides).items() if value is not None}
    if settings.get("do_sample") is False:
        settings = {name: value for name, value in settings.items() if name not in _CUTOFFS}
    try:
        config = GenerationConfig.model_validate(settings)
    except ValidationError as error:
        names = [str(finding["loc"][0]) for finding in error.errors()]
        problem = f"has settings of the wrong form ({explain_validation_error(error)})"
        raise _refusal(origin, problem, names) from None
    unusable = [name for name, neutral in _UNSUPPORTED.items() if (settings.get(name) or neutral) != neutral]
    unusable += ["bad_words_ids"] * any(len(word) > 1 for word in config.bad_words_ids)
    unusable += [name for name in _SAMPLING_RANGES if name in settings and name not in config.sampling]
    if unusable:
        found = ", ".join(f"{name} = {json.dumps(settings[name])[:60]}" for name in unusable)
        raise _refusal(origin, f"sets {found}, which infc cannot apply", unusable)
    return config


def _refusal(origin: str, problem: str, names: list[str]) -> InfcError:
    unset = json.dumps(dict.fromkeys(names))
    return InfcError(f"{origin} {problem}. To do without, add --override-generation-config '{unset}'.")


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
    text = text_files(generation, stops, tokenizer.to_str(), templates, special)
    return replace(text, response_template=getattr(loaded, "response_template", None), folder=folder)


def text_files(generation: GenerationConfig, stops: Iterable[Any], *fields: Any) -> TextFiles:
    """`fields` are the tokenizer, the templates and the special tokens, for a model that has them."""
    tokens = tuple(sorted({token for token in stops if isinstance(token, int)}))
    return replace(TextFiles(tokens, *fields), sampling=generation.sampling, suppressed=generation.suppressed)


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
    import transformers

    from infc.compiler.frontend.tiktoken_files import load_kimi_tokenizer

    try:
        loaded = None if "tokenizer.json" in files else load_kimi_tokenizer(folder)
        if loaded is None:
            # Where mistral-common is installed, transformers would prefer its tokenizer, which has no JSON form.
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
