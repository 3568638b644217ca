"""`infc compile`"""

import time
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from infc.cli.options import cache_option, generation_option, json_object, template_option, tuning_option
from infc.cli.terminal import progress_bars


def _counts(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(count) for count in text.split(",")]
    except ValueError:
        raise click.BadParameter("give one layer count for each target, like 12,18.") from None


@click.command("compile")
@click.argument("model")
@click.option(
    "--target",
    default="auto",
    show_default=True,
    help="A card, a .toml file, cpu, or a list of them for a pipeline. A size after a colon is that device's memory.",
)
@click.option("-o", "--output", metavar="DIR", help="The artifact's folder.  [default: NAME.infc]")
@click.option(
    "--quant",
    metavar="FORMAT",
    help="q8_0, q6_k, q5_k_m, q4_k_m, fp8, nvfp4, f16 and others.  [default: the source's]",
)
@click.option(
    "--quant-override",
    multiple=True,
    metavar="PATTERN=FORMAT",
    help="The format of the matrices whose names match. May be repeated, and the last match wins.",
)
@click.option("--kv", default="f16", show_default=True, metavar="FORMAT", help="f16, fp8 or int8.")
@click.option("--force-kv", is_flag=True, help="Use --kv even in the layers that it is predicted to harm.")
@click.option("--max-context", type=int, help="The longest prompt plus answer.  [default: the model's]")
@click.option("--split", callback=_counts, metavar="N,N", help="Layers on each target.  [default: planned]")
@click.option(
    "--optimize",
    default="speed",
    show_default=True,
    metavar="speed|context",
    help="What the planner splits layers for.",
)
@click.option(
    "--rope-scaling", callback=json_object, metavar="JSON", help="Replaces the model's rope scaling."
)
@template_option
@generation_option
@click.option(
    "--weights",
    default="copy",
    show_default=True,
    metavar="copy|link|random",
    help="link leaves the weights in the checkpoint until the first load. random needs only config.json.",
)
@click.option(
    "--draft",
    metavar="MODEL",
    help="For speculation: a small model with the same tokenizer, or `builtin` for the model's own draft head.",
)
@click.option(
    "--lora",
    multiple=True,
    metavar="NAME=PATH",
    help="A LoRA adapter's folder, safetensors file or hub name, for requests that name it. May be repeated.",
)
@click.option(
    "--deterministic/--no-deterministic",
    help="Equal tokens on cards whatever the batch or cache, at some speed.",
)
@click.option(
    "--activation-bits",
    type=int,
    metavar="16|8|4",
    help="The narrowest numbers in which cards may multiply quantised weights by a long prompt. The default is 8 "
    "for weights of 5 bits or fewer, and 16 for others.",
)
@click.option(
    "--candidates", type=int, default=2, show_default=True, help="Configurations to compile for each kernel."
)
@tuning_option
@cache_option
@click.option("--print-key", is_flag=True, help="Print the hash of all that goes into the build, and stop.")
@click.option("--dump", metavar="DIR", help="Write the IR after each pass, and every kernel's source.")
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
    click.echo(f"{how.format(format_size(size))} in {time.monotonic() - began:.1f} s.", err=True)
    click.echo(artifact)
