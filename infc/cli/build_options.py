"""The options of a build, and the build that lets other commands take a model in place of an artifact."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from infc.cli.options import CACHE_OPTION, ExistingPath, engine_device, json_object, option
from infc.errors import InfcError
from infc.utils.paths import user_path
from infc.utils.progress import Progress


def _not_for_eval(
    context: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> tuple[str, ...]:
    if given and context.command.name == "eval":
        raise click.BadParameter("`infc eval` measures only the base. Merge the adapter into it first.")
    return given


def _complete_target(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from infc.targets.catalog import cards

    last = typed.replace("+", ",").rpartition(",")[2]
    return [typed.removesuffix(last) + name for name in ("auto", "cpu", *cards()) if name.startswith(last)]


def _complete_quant(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from infc.formats.weights import QUANT_TARGETS
    from infc.passes.options import QUANT_MIXES

    return [name for name in (*QUANT_TARGETS, *QUANT_MIXES) if name.startswith(typed)]


BUILD_OPTIONS = (
    option(
        "--target",
        metavar="DEVICES",
        shell_complete=_complete_target,
        help="A card, a .toml file, cpu, or a list of them for a pipeline. A plus, as in rtx3090+rtx3090, "
        "joins devices for tensor parallel. A size after a colon, as in rtx4090:20GB, is that device's memory.  "
        "[default: auto, the cards here or else cpu]",
    ),
    option(
        "--quant",
        metavar="FORMAT",
        shell_complete=_complete_quant,
        help="The weights' format: q8_0, q6_k, q5_k_m, q4_k_m, fp8, nvfp4, f16 and others.  [default: the model's]",
    ),
    option(
        "--quant-override",
        multiple=True,
        metavar="PATTERN=FORMAT",
        help="The format of the matrices whose names match. May be repeated, and the last match wins.",
    ),
    option("--kv", metavar="FORMAT", help="The KV cache's format: f16, fp8 or int8.  [default: f16]"),
    option("--force-kv", is_flag=True, default=None, help="Use --kv even in layers that it would harm."),
    option(
        "--activation-bits",
        type=int,
        metavar="16|8|4",
        help="The narrowest numbers in which cards may multiply quantised weights by a long prompt.  "
        "[default: 8 for weights of 5 bits or fewer, else 16]",
    ),
    option("--max-context", type=int, help="The longest prompt plus answer.  [default: the model's]"),
    option(
        "--draft",
        metavar="MODEL",
        help="For speculation: a DFlash, DFlash2 or EAGLE-3 drafter, a small model with the same tokenizer, or "
        "`builtin` for the model's own draft head.",
    ),
    option(
        "--lora",
        multiple=True,
        metavar="NAME=PATH",
        callback=_not_for_eval,
        help="A LoRA adapter's folder, safetensors file or hub name, for requests that name it. May be repeated.",
    ),
    option(
        "--chat-template",
        type=ExistingPath(dir_okay=False),
        help="A Jinja file or a tokenizer_config.json that replaces the model's chat templates.",
    ),
    option(
        "--override-generation-config",
        callback=json_object,
        metavar="JSON",
        help="Replaces the model's generation settings. A null removes one.",
    ),
    option(
        "--tuning",
        multiple=True,
        type=ExistingPath(dir_okay=False),
        help="A file of records from `infc tune`. May be repeated.",
    ),
)
"""`infc compile` has these and more. The other commands take them only with a model."""
BUILD_SECTION = {"Build options, for a model in place of an artifact": (*BUILD_OPTIONS, CACHE_OPTION)}
_SUFFIXES = ".gguf", ".onnx"


def is_model(name: str) -> bool:
    """Whether a name on the command line means a model that has to be compiled, or else an artifact."""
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
    name: str, device: str, options: dict[str, Any], progress: Progress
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

    build = Build(name, progress=progress, **{"target": engine_device(device), **given})
    try:
        build.inputs  # noqa: B018
    except InfcError as error:
        # The name may have been meant as either.
        is_absent = str(error).startswith(f"{name} is not")
        raise InfcError(f"{absent * (could_be_on_hub and is_absent)}{error}") from None
    return build.in_cache()
