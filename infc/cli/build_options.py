"""Lets `run`, `serve`, `bench` and `eval` take a model in place of an artifact."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from infc.cli.options import generation_option, template_option, tuning_option
from infc.errors import InfcError
from infc.utils.paths import user_path
from infc.utils.progress import Progress


def _not_for_eval(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    if given and context.command.name == "eval":
        raise click.BadParameter("`infc eval` measures only the base. Merge the adapter into it first.")
    return given


BUILD_OPTIONS = (
    click.option("--target", help="With a MODEL: as for `infc compile`, and so are the next eleven."),
    click.option("--quant", metavar="FORMAT"),
    click.option("--quant-override", multiple=True, metavar="PATTERN=FORMAT"),
    click.option("--kv", metavar="FORMAT"),
    click.option("--force-kv", is_flag=True, default=None),
    click.option("--activation-bits", type=int, metavar="16|8|4"),
    click.option("--max-context", type=int),
    click.option("--draft", metavar="MODEL"),
    click.option("--lora", multiple=True, metavar="NAME=PATH", callback=_not_for_eval),
    template_option,
    generation_option,
    tuning_option,
)
BUILD_NAMES = (
    "target",
    "quant",
    "quant_override",
    "kv",
    "force_kv",
    "activation_bits",
    "max_context",
    "draft",
    "lora",
    "chat_template",
    "override_generation_config",
    "tuning",
)
_SUFFIXES = ".gguf", ".onnx"


def is_model(name: str) -> bool:
    """As opposed to an artifact."""
    from infc.artifact.layout import refuse_archive
    from infc.hub.names import parse_hub_name, split_tag

    refuse_archive(path := user_path(name))
    if not path.exists():
        is_file = path.suffix.lower() in _SUFFIXES
        return not name.endswith(".infc") and (is_file or bool(parse_hub_name(name) or split_tag(name)))
    # A checkpoint may have a manifest.json of its own, and an artifact has no config.json.
    if not path.is_dir() or (path / "config.json").is_file():
        return True
    files = (file for pattern in ("*", "*/*") for file in path.glob(pattern))
    return not (path / "manifest.json").is_file() and any(file.suffix.lower() in _SUFFIXES for file in files)


def artifact_for(
    name: str, on_cpu: bool, options: dict[str, Any], progress: Progress
) -> AbstractContextManager[Path]:
    """The artifact of that name, or the model's in the build cache."""
    path = user_path(name)
    given = {key: value for key, value in options.items() if value not in (None, ())}
    could_be_on_hub = not path.exists() and not set(":@") & set(name)
    if not is_model(name):
        if given and (path / "manifest.json").is_file():
            flag = "--" + next(iter(given)).replace("_", "-")
            raise InfcError(
                f"{flag} is chosen when compiling, and {name} is an artifact. Give it to `infc compile`."
            )
        return nullcontext(path)
    absent = f"{name} is not an artifact: there is no such folder. Build one with `infc compile`. "
    if not find_spec("torch"):
        raise InfcError(
            f"{absent * could_be_on_hub}This infc only runs artifacts, so it cannot take a model. Compile it elsewhere."
        )
    from infc.compiler.build import Build

    build = Build(name, progress=progress, **{"target": "cpu" if on_cpu else "auto", **given})
    try:
        build.inputs  # noqa: B018
    except InfcError as error:
        # The name may have been meant as either.
        is_absent = str(error).startswith(f"{name} is not")
        raise InfcError(f"{absent * (could_be_on_hub and is_absent)}{error}") from None
    return build.in_cache()
