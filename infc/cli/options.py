"""Parameter types, and the single options that several commands share."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from infc.errors import explain_os_error
from infc.utils.paths import user_path

Sections = Mapping[str, Sequence[click.Option]]
ANY_PATH = click.Path(readable=False)
"""Text that may name a file or a folder. It is not checked here, but the shell completes it as a path."""


class ExistingPath(click.Path):
    """A path that must exist. Unlike click's own type, it names other causes too, such as a missing permission."""

    def __init__(self, **options: Any) -> None:
        super().__init__(exists=True, **options)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            with suppress(FileNotFoundError):
                Path(value).stat()
        except OSError as error:
            self.fail(explain_os_error(error), param, ctx)
        return super().convert(value, param, ctx)


def option(*flags: str, **settings: Any) -> click.Option:
    """An option whose help shows the default that it is given. Several commands may share one."""
    settings.setdefault("show_default", settings.get("default") is not None)
    return click.Option(flags, **settings)


class SectionedCommand(click.Command):
    """A command whose options from `sections` stand under their own headings in the help."""

    def __init__(self, sections: Sections, **settings: Any) -> None:
        super().__init__(**settings)
        self.headings = {option: heading for heading, options in sections.items() for option in options}
        self.params += self.headings

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(context):
            if isinstance(each, click.Option) and (record := each.get_help_record(context)):
                sections.setdefault(self.headings.get(each, "Options"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def command_with(*options: click.Option, sections: Sections | None = None) -> Callable[..., SectionedCommand]:
    """A decorator like `click.command()`, which takes the command's options."""
    return click.command(cls=SectionedCommand, params=list(options), sections=sections or {})


def pop_options(arguments: dict[str, Any], options: Iterable[click.Option]) -> dict[str, Any]:
    """Take the values of these options out of a command's arguments, as far as it has them."""
    return {option.name: arguments.pop(option.name) for option in options if option.name in arguments}


def device_option(help: str) -> click.Option:
    choices = click.Choice(["auto", "cpu", "simulated"])
    return option("--device", type=choices, default="auto", help=help)


def _use_cache(context: click.Context, parameter: click.Parameter, folder: str | None) -> None:
    if folder:
        os.environ["INFC_CACHE"] = str(user_path(folder))


def json_object(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> dict[str, Any] | None:
    if text is None:
        return None
    with suppress(ValueError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    example = {"rope_type": "yarn", "factor": 4} if parameter.name == "rope_scaling" else {"temperature": 0.6}
    raise click.BadParameter(f"give a JSON object, like '{json.dumps(example)}'.")


CACHE_OPTION = option(
    "--cache-dir",
    type=ANY_PATH,
    metavar="DIR",
    expose_value=False,
    callback=_use_cache,
    help="The folder of the build cache.  [default: $INFC_CACHE, or ~/.cache/infc]",
)
WEIGHTS_OPTION = option(
    "--weights-from",
    multiple=True,
    type=ExistingPath(),
    help="The checkpoint of an artifact with linked weights. Repeat it for the draft's.  [default: the hub]",
)
THREADS_OPTION = option(
    "--threads", type=int, help="CPU threads.  [default: one for each core that the process may use]"
)


def engine_device(device: str) -> str:
    """The runtime's word for a `--device`, which is also a `--target`. Simulated cards differ only in their driver."""
    return "auto" if device == "simulated" else device
