"""`infc compile`"""

import time
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from infc.cli.build_options import BUILD_OPTIONS
from infc.cli.options import ANY_PATH, CACHE_OPTION, command_with, json_object, option
from infc.cli.terminal import print_status, progress_bars


def _counts(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(count) for count in text.split(",")]
    except ValueError:
        raise click.BadParameter("give one layer count for each stage, like 12,18.") from None


@command_with(
    option(
        "-o", "--output", type=ANY_PATH, metavar="DIR", help="The artifact's folder.  [default: NAME.infc]"
    ),
    option(
        "--split",
        callback=_counts,
        metavar="N,N",
        help="How many layers each stage gets.  [default: planned]",
    ),
    option(
        "--optimize",
        default="speed",
        metavar="speed|context",
        help="Split the layers for the most speed, or for the most tokens of KV cache.",
    ),
    option(
        "--cpu-cores",
        type=int,
        help="The cores of the machine that will run it.  [default: 8, or for auto these]",
    ),
    option(
        "--ram-bandwidth",
        metavar="GB/s",
        help="The rate at which its CPU reads RAM.  [default: 60GB/s, or for auto as measured]",
    ),
    option(
        "--bus",
        metavar="LINK",
        help="Its slowest link to a card, like pcie3x8 or 12GB/s.  [default: pcie4x16, or for auto as measured]",
    ),
    option("--rope-scaling", callback=json_object, metavar="JSON", help="Replaces the model's rope scaling."),
    option(
        "--weights",
        default="copy",
        metavar="copy|link|random",
        help="copy packs the weights into the artifact. link leaves them in the checkpoint until the first load. "
        "random needs only config.json.",
    ),
    option(
        "--deterministic/--no-deterministic",
        help="Give the same tokens on cards whatever the batch or cache. It costs speed.",
    ),
    option("--candidates", default=2, help="Configurations to compile for each kernel."),
    option("--print-key", is_flag=True, help="Print the hash of all that goes into the build, and stop."),
    option(
        "--dump",
        type=ANY_PATH,
        metavar="DIR",
        help="Write the IR after each pass, and every kernel's source.",
    ),
    sections={"Build options": (*BUILD_OPTIONS, CACHE_OPTION)},
)
@click.argument("model", type=ANY_PATH)
def command(model: str, output: str | None, print_key: bool, dump: str | None, **options: Any) -> None:
    """Compile MODEL, a hub name, a checkpoint folder, or a GGUF or ONNX file. No GPU is needed.

    MODEL may also be an artifact, which gets new kernels for this release or for another --target. It keeps its
    weights, and the options that are not given.
    """
    began = time.monotonic()
    from infc.compiler.build import create_build
    from infc.utils.sizes import format_size

    source = click.get_current_context().get_parameter_source
    given = {name: value for name, value in options.items() if source(name) != ParameterSource.DEFAULT}
    with progress_bars(at_once=not print_key) as progress:
        build = create_build(model, progress=progress, **given)
        artifact = None if print_key else build.write(output, dump)
    if artifact is None:
        click.echo(build.key)
        return
    size = sum(path.stat().st_size for path in Path(artifact).rglob("*") if path.is_file())
    how = "Took {} from the cache" if build.was_cached else "Compiled {}"
    print_status(f"{how.format(format_size(size))} in {time.monotonic() - began:.1f} s.")
    click.echo(artifact)
