"""`infc inspect`"""

import json
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from infc.cli.terminal import print_table

if TYPE_CHECKING:
    from infc.artifact.manifest import Manifest, Stage


@click.command("inspect")
@click.argument("artifact")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--kernels", is_flag=True, help="List every kernel with its configuration.")
def command(artifact: str, as_json: bool, kernels: bool) -> None:
    """Show an artifact's stages, memory and kernels."""
    from infc.artifact.reader import Artifact

    opened = Artifact(artifact)
    for name in opened.manifest.files:
        opened.sized_file(name)
    summary = _summarize(opened.manifest)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        _print(summary, kernels)


def _summarize(manifest: "Manifest") -> dict[str, Any]:
    program = manifest.program
    formats: Counter[str] = Counter()
    for weight in program.weights.values():
        formats[weight.format] += weight.bytes
    return {
        "format_version": manifest.format_version,
        "model": manifest.model.model_dump(exclude={"special_tokens"}),
        "draft": manifest.draft and manifest.draft.model_dump(exclude={"special_tokens"}),
        "deterministic": manifest.deterministic,
        "toolchain": manifest.toolchain,
        "weight_formats": dict(formats.most_common()),
        "random_weights": any(weight.file is None for weight in program.weights.values()),
        "kv_formats": sorted({cache.format for cache in program.caches.values()}),
        "stages": [_stage(manifest, stage) for stage in program.stages],
    }


def _stage(manifest: "Manifest", stage: "Stage") -> dict[str, Any]:
    from infc.artifact.pages import PAGE_TOKENS
    from infc.runtime.loading import default_cpu_pool

    program, card = manifest.program, manifest.cards.get(stage.target)
    if card:
        shown = {"name", "config", "tuned", "rows", "registers", "shared_bytes", "cubin", "source"}
        kernels = [launch.model_dump(include=shown) for launch in card.launches]
    else:
        kernels = [
            {"name": name, **kernel.model_dump(include={"config", "tuned"})}
            for name, kernel in manifest.cpu.kernels.items()
        ]
    here = default_cpu_pool(len(program.stages)) // program.page_bytes(*stage.layers) * PAGE_TOKENS
    return {
        "target": stage.target,
        "architecture": f"sm_{card.capability}"
        if card
        else "/".join(build.name for build in manifest.cpu.libraries),
        "layers": stage.layers,
        "weight_bytes": program.weight_bytes(*stage.layers),
        "kv_tokens": here if stage.kv_tokens is None else stage.kv_tokens,
        "kernels": kernels,
    }


def _print(summary: dict[str, Any], with_kernels: bool) -> None:
    from infc.targets.catalog import format_size

    model, stages = summary["model"], summary["stages"]
    formats = ", ".join(f"{name} {format_size(size)}" for name, size in summary["weight_formats"].items())
    click.echo(f"{model['name']} ({model['architecture']}), context of {model['max_context']:,} tokens")
    if summary["draft"]:
        click.echo(f"Draft: {summary['draft']['name']}, on the first device.")
    if summary["deterministic"]:
        click.echo("Deterministic kernels.")
    click.echo(
        f"Weights{' (random)' * summary['random_weights']}: {formats}. KV: {', '.join(summary['kv_formats'])}.\n"
    )
    rows = []
    for stage in stages:
        first, end = stage["layers"]
        tuned = Counter(kernel["tuned"] for kernel in stage["kernels"])
        kernels = ", ".join(f"{count} {how}" for how, count in tuned.items())
        size = format_size(stage["weight_bytes"])
        rows.append(
            [
                stage["target"],
                stage["architecture"],
                f"{first}-{end - 1}",
                size,
                f"{stage['kv_tokens']:,}",
                kernels,
            ]
        )
    print_table(["Target", "Code", "Layers", "Weights", "KV tokens (estimate)", "Kernel tuning"], rows)
    for target, listed in {stage["target"]: stage["kernels"] for stage in stages if with_kernels}.items():
        click.echo()
        settings = [
            " ".join(f"{name}={value}" for name, value in kernel["config"].items()) for kernel in listed
        ]
        print_table(
            [target, "Configuration"],
            [[kernel["name"], text] for kernel, text in zip(listed, settings, strict=True)],
        )
