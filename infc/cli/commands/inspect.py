"""`infc inspect`"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from infc.cli.options import ANY_PATH, CACHE_OPTION, WEIGHTS_OPTION, command_with
from infc.cli.terminal import print_table, progress_bars
from infc.utils.sizes import format_size

if TYPE_CHECKING:
    from infc.artifact.reader import Artifact


_COLUMNS = "Target", "Code", "Layers", "Memory", "Weights", "With buffers", "KV tokens", "ms/token", "Kernels"


@command_with(WEIGHTS_OPTION, CACHE_OPTION)
@click.argument("artifact", type=ANY_PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--kernels", is_flag=True, help="List every kernel with its configuration.")
@click.option("--tensors", is_flag=True, help="List every matrix with its format.")
@click.option(
    "--verify", is_flag=True, help="Check every file's hash, and with --weights-from the checkpoint's."
)
def command(
    artifact: str, as_json: bool, kernels: bool, tensors: bool, verify: bool, weights_from: tuple[str, ...]
) -> None:
    """Show an artifact's stages, memory, kernels and estimated speed."""
    from infc.artifact.reader import Artifact
    from infc.cli.summary import summarize

    opened = Artifact(artifact, weights_from, to_run=False)
    for name in opened.manifest.files:
        opened.sized_file(name)
    if verify:
        _verify(opened)
    summary = summarize(opened.manifest)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
        return
    if opened.is_outdated:
        click.echo(
            f"It has format version {summary['format_version']}, so these kernels are replaced before it runs. "
            f"To do that once: {opened.migration_command}",
            err=True,
        )
    click.echo("\n".join(_model_lines(summary)) + "\n")
    print_table(list(_COLUMNS), list(map(_row, summary["stages"])))
    click.echo("\n".join(_plan_lines(summary)))
    if kernels:
        _print_kernels(summary["stages"])
    if tensors:
        click.echo()
        rows = [[each["name"], each["format"], format_size(each["bytes"])] for each in summary["matrices"]]
        print_table(["Matrix", "Format", "Size"], rows)


def _verify(artifact: "Artifact") -> None:
    """Hash every file again. This also corrects the hashes that the cache remembers."""
    from infc.build_cache.store import BuildCache
    from infc.weights.loader import check_sources, verify_packed

    manifest, store = artifact.manifest, BuildCache(rehash=True)
    with progress_bars() as progress:
        for done, name in enumerate(manifest.files, 1):
            artifact.file(name, rehash=True)
            progress("Checking files", done, len(manifest.files))
        packed = sum(verify_packed(artifact, role, store, progress) for role in manifest.links)
        unchecked = [role for role in manifest.links if not check_sources(artifact, role, store, progress)]
    cached = f" So do those of the {packed} that the build cache has packed." * bool(packed)
    later = " The checkpoint is checked when it is packed, or here with --weights-from." * bool(unchecked)
    click.echo(f"The hashes of all {len(manifest.files)} files match.{cached}{later}", err=True)


def _model_lines(summary: dict[str, Any]) -> Iterator[str]:
    model = summary["model"]
    yield f"{model['name']} ({model['architecture']}), context of {model['max_context']:,} tokens"
    if summary["builtin_draft"]:
        yield "Draft: built in, on the last device."
    elif summary["draft"]:
        yield f"Draft: {summary['draft']['name']}, on the first device."
    for name, program in summary["programs"].items():
        if program["task"] == "encode":
            yield f"Encoder {name}: {', '.join(program['inputs'])} to {', '.join(program['outputs'])}."
    if model["adapters"]:
        yield f"Adapters: {', '.join(model['adapters'])}."
    if summary["deterministic"]:
        yield "Deterministic kernels."
    formats = ", ".join(f"{name} {format_size(size)}" for name, size in summary["weight_formats"].items())
    (usual, _), *others = sorted(summary["kv_layers"].items(), key=lambda entry: -len(entry[1])) or [
        ("none", [])
    ]
    exceptions = "".join(
        f"; {name} in layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}" for name, layers in others
    )
    yield f"Weights{_origin(summary)}: {formats}. KV: {usual}{exceptions}."


def _origin(summary: dict[str, Any]) -> str:
    if not (link := summary["links"].get("model")):
        return " (random)" * summary["random_weights"]
    if not link["hub"]:
        return " (linked, by --weights-from)"
    return f" (linked to {link['hub']}@{link['revision'][:12]})"


def _plan_lines(summary: dict[str, Any]) -> Iterator[str]:
    from infc.artifact.schema.kernels import HOST
    from infc.targets.memory import MAX_KV_TOKENS

    stages, speed = summary["stages"], summary["estimated_tokens_per_second"]
    for stage in stages:
        if layers := stage["experts_in_ram"]:
            size = format_size(stage["expert_bytes_in_ram"])
            yield f"The experts of layers {layers[0]}-{layers[-1]} stay in RAM ({size}), and the CPU computes them."
    how = summary["split"] if len(stages) > 1 else None
    plan = {None: "", "hand": "Split by hand. "}.get(how, f"Split for {how}. ")
    counted = {"window": f"pages for windows of {summary['window']:,}", "state": "recurrent states"}
    pools = "".join(
        f", {summary['pools'][kind]:,} {what}" for kind, what in counted.items() if kind in summary["pools"]
    )
    tokens = summary["kv_tokens"]
    room = f"room for {tokens:,} tokens" if tokens < MAX_KV_TOKENS else "no limit on tokens"
    uses_cpu = any(stage["target"] == HOST or stage["experts_in_ram"] for stage in stages)
    yield (
        f"\n{plan}Estimates: {room}{pools}; {speed['decode']:,.0f} tokens/s for one "
        f"stream, {speed['prefill']:,.0f} for a prompt.{' A cpu is taken to be two Zen 3 cores.' * uses_cpu}"
    )


def _print_kernels(stages: list[dict[str, Any]]) -> None:
    for target, kernels in {stage["target"]: stage["kernels"] for stage in stages}.items():
        click.echo()
        rows = [
            [
                each["name"],
                each["tuned"],
                " ".join(f"{name}={value}" for name, value in each["config"].items()),
            ]
            for each in kernels
        ]
        print_table([target, "Tuned", "Configuration"], rows)


def _row(stage: dict[str, Any]) -> list[str]:
    from infc.targets.memory import MAX_KV_TOKENS

    (first, end), tuned = stage["layers"], Counter(kernel["tuned"] for kernel in stage["kernels"])
    return [
        stage["target"],
        stage["architecture"],
        f"{first}-{end - 1}",
        *(
            format_size(size) if size else ""
            for size in map(stage.get, ("memory_bytes", "weight_bytes", "fixed_bytes"))
        ),
        f"{stage['kv_tokens']:,}" if stage["kv_tokens"] < MAX_KV_TOKENS else "no limit",
        f"{stage['estimated_decode_seconds'] * 1000:.1f}",
        ", ".join(f"{count} {how}" for how, count in sorted(tuned.items(), reverse=True)),
    ]
