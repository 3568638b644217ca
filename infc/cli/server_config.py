"""The files that `infc serve` reads: its options in TOML, and API keys."""

import difflib
import os
import re
import tomllib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from infc.errors import InfcError, explain_os_error, explain_validation_error
from infc.utils.paths import expand_user, user_path
from infc.utils.text import decode_text

if TYPE_CHECKING:
    from infc.runtime.server.accounts import ApiKey

_MAX_FILE_BYTES = 4 << 20
_KEY_SETTINGS = {"keys", "api_key", "api_key_file"}


def _read_text(path: str) -> str:
    try:
        text = decode_text(user_path(path), _MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InfcError(f"Cannot read {explain_os_error(error, path)}") from None
    except UnicodeError:
        raise InfcError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > _MAX_FILE_BYTES:
        raise InfcError(f"{path} is over {_MAX_FILE_BYTES >> 20} MB. Check that it is the right file.")
    return text


def _read_config(path: str) -> dict[str, Any]:
    try:
        return _with_underscores(tomllib.loads(_read_text(path)), path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InfcError(f"{path} is not valid TOML: {error}.") from None


def _with_underscores(table: dict[str, Any], origin: str) -> dict[str, Any]:
    renamed = {name.replace("-", "_"): value for name, value in table.items()}
    if len(renamed) < len(table):
        raise InfcError(f"{origin} has one setting twice, with dashes and with underscores. Remove one.")
    return renamed


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def use_config(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """A callback that makes the file's settings the command's defaults. Its keys are left to `read_keys`."""
    if path is None:
        return None
    others = (each for each in context.command.params if each is not option)
    known = {each.opts[-1].lstrip("-").replace("-", "_"): each for each in others}
    context.default_map = defaults = {}
    for name, value in _read_config(path).items():
        if name in _KEY_SETTINGS:
            continue
        if not (parameter := known.get(name)):
            close = difflib.get_close_matches(name.lower(), [*known, "keys"], 1)
            advice = f"Did you mean {close[0]}?" if close else "`infc serve --help` lists the options."
            raise InfcError(f"{path} has an unknown setting, {name[:80]!r}. {advice}")
        values = _listed(value) if parameter.multiple else [value]
        if any(isinstance(each, list | dict) for each in values):
            raise InfcError(f"{path}: {name} must be text or a number.")
        # As text, a value is checked just as if it had been typed, and a shell would have expanded its `~`.
        typed = [expand_user(str(each)) for each in values]
        try:
            defaults[str(parameter.name)] = parameter.type_cast_value(
                context, typed if parameter.multiple else typed[0]
            )
        except click.BadParameter as error:
            raise InfcError(f"{path}: {name}: {error.message}") from None
    return path


def read_keys(flags: Sequence[str], files: Sequence[str], config: str | None) -> list["ApiKey"]:
    """From every source. An empty variable or flag is an error, as it would otherwise leave the server open."""
    table = _read_config(config) if config else {}
    keys = [_key({"key": secret}, "--api-key") for secret in flags]
    if (variable := os.environ.get("INFC_API_KEY")) is not None:
        keys += [_key({"key": secret.strip()}, "INFC_API_KEY") for secret in variable.split(",")]
    keys += [_key({"key": secret}, f"{config}: api_key") for secret in _listed(table.get("api_key", []))]
    for path in *files, *map(str, _listed(table.get("api_key_file", []))):
        for number, line in enumerate(_read_text(path).splitlines(), 1):
            if secret := re.sub(r"(^|\s)#.*", "", line).strip():
                keys.append(_key({"key": secret}, f"{path}, line {number}"))
    named = table.get("keys", {})
    if not (isinstance(named, dict) and all(isinstance(each, dict) for each in named.values())):
        raise InfcError(f'{config}: each named key is a table, like [keys.alice] with key = "…" below it.')
    for name, fields in named.items():
        origin = f"{config}: keys.{name[:80]}"
        keys.append(_key(_with_underscores(fields, origin) | {"name": name}, origin))
    return keys


def mentions_keys(config: str | None) -> bool:
    return bool(config and _KEY_SETTINGS & _read_config(config).keys())


def _key(fields: dict[str, Any], origin: str) -> "ApiKey":
    from pydantic import ValidationError

    from infc.runtime.server.accounts import ApiKey

    try:
        return ApiKey.model_validate(fields)
    except ValidationError as error:
        raise InfcError(f"{origin}: {explain_validation_error(error)}.") from None
