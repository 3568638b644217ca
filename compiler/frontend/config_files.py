"""Reads and checks a checkpoint's settings and tokenizer files, with no heavy import."""

import json
import os
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

import regex
from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, ValidationError

from infc.errors import InfcError, explain_validation_error
from infc.files.safetensors import refuse_lfs_pointer

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.*.json",
    "tokenizer.model*",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tekken.json",
    "tiktoken.model",
)
TEMPLATE_FILES = "chat_template.j*", "additional_chat_templates/*.jinja"
TEXT_FILES = "*config.json", *VOCABULARIES, "merges.txt", "*tokens*.json", *TEMPLATE_FILES
"""All that reading a model's settings and tokenizer may open."""
AS_LIST = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
_MATCH_SECONDS = 1.0
_Model = TypeVar("_Model", bound=BaseModel)


def read_json(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InfcError(f"{path} is not valid JSON: {error}. Mend it, or download it again.") from None
    if not isinstance(document, dict):
        raise InfcError(f"{path} should hold a JSON object. Mend it, or download it again.")
    return document


def found_at(*paths: str, default: Any = None) -> Any:
    """A pydantic field that takes the first of these keys. Dots lead into nested objects."""
    return Field(default, validation_alias=AliasChoices(*(AliasPath(*path.split(".")) for path in paths)))


def validate(schema: type[_Model], settings: object, message: Callable[[str], str]) -> _Model:
    """Parse a file's settings. `message` makes the error's text from what is wrong with them."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        raise InfcError(message(explain_validation_error(error))) from None


def pattern_matches(pattern: str, text: str, file: Path, whole: bool = False) -> bool:
    """Match a regular expression from a model's file, which may be wrong or take for ever."""
    try:
        return bool((regex.fullmatch if whole else regex.match)(pattern, text, timeout=_MATCH_SECONDS))
    except (regex.error, TimeoutError) as error:
        raise InfcError(f"In {file}, the pattern {pattern!r} does not work: {error}. Mend it.") from None


def check_text_files(folder: Path, names: Collection[str]) -> None:
    """Refuse truncated files and Git LFS pointers, without parsing megabytes of vocabulary."""
    for name in names:
        is_vocabulary = any(fnmatch(name, pattern) for pattern in (*VOCABULARIES, "merges.txt"))
        if is_vocabulary and name != "tokenizer.json" and "tokenizer.json" in names:
            continue
        refuse_lfs_pointer(path := folder / name)
        if name in ("tokenizer.json", "vocab.json", "tokenizer_config.json", "generation_config.json"):
            with path.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 64))
                if not file.read().rstrip().endswith(b"}"):
                    read_json(path)
