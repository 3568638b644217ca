"""`infc inspect`"""

import json
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from infc.cli.options import weights_option
from infc.cli.terminal import print_table, progress_bars
from infc.sizes import format_size

if TYPE_CHECKING:
    from infc.artifact.manifest import Manifest, Stage
    from infc.artifact.reader import Artifact
    from infc.targets.catalog import Slot
    from infc.targets.speed import Speed


@click.command("inspect")
@click.argument("artifact")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--kernels", is_flag=True, help="List every kernel with its configuration.")
@click.option("--tensors", is_flag=True, help="List every matrix with its format.")
@click.option(
    "--verify", is_flag=True, help="Check every file's hash, and with --weights-from the checkpoint's."
)
@weights_option
def command(
    artifact: str, as_json: bool, kernels: bool, tensors: bool, verify: bool, weights_from: tuple[str, ...]
) -> None:
    """Show an artifact's stages, memory, kernels and estimated speed."""
    from infc.artifact.reader import Artifact

    opened = Artifact(artifact, weights_from)
    for name in opened.manifest.files:
        opened.sized_file(name)
    if verify:
        _verify(opened)
    summary = _summarize(opened.manifest)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        _print(summary, kernels)
        if tensors:
            click.echo()
            rows = [
                [each["name"], each["format"], format_size(each["bytes"])] for each in summary["matrices"]
            ]
            print_table(["Matrix", "Format", "Size"], rows)


def _verify(artifact: "Artifact") -> None:
    from infc.artifact.linked_weights import check_sources
    from infc.artifact.store import Store

    manifest = artifact.manifest
    with progress_bars() as progress:
        for done, name in enumerate(manifest.files, 1):
            artifact.file(name, afresh=True)
            progress("Checking files", done, len(manifest.files))
        unchecked = [role for role in manifest.links if not check_sources(artifact, role, Store(), progress)]
    later = " Linked weights are checked at load, or here with --weights-from." * bool(unchecked)
    click.echo(f"The hashes of all {len(manifest.files)} files match.{later}", err=True)


def _summarize(manifest: "Manifest") -> dict[str, Any]:
    from infc.artifact.manifest import names_in
    from infc.artifact.pages import pages_for
    from infc.targets.catalog import slots_of
    from infc.targets.pools import Pools
    from infc.targets.speed import Speeds, tokens_per_second

    program, planning, slots = manifest.program, manifest.planning, slots_of(manifest)
    draft = manifest.programs.get("draft")
    speeds = [
        Speeds(program, slot.card, stage.experts_in_ram).of(*stage.layers)
        for stage, slot in zip(program.stages, slots, strict=True)
    ]
    stages = [_stage(manifest, *each) for each in zip(program.stages, slots, speeds, strict=True)]
    formats: Counter[str] = Counter()
    for weight in program.weights.values():
        formats[weight.format] += weight.bytes
    used = names_in(program.blocks(0, len(program.layers)), "weight")
    paged = {name: cache.format for name, cache in program.caches.items() if cache.kind != "state"}
    tokens = min(stage["kv_tokens"] for stage in stages)
    kv_layers: dict[str, list[int]] = {}
    for index, layer in enumerate(program.layers):
        for format in sorted({paged[name] for name in names_in((layer,), "cache") if name in paged}):
            kv_layers.setdefault(format, []).append(index)
    return {
        "format_version": manifest.format_version,
        "model": manifest.model.model_dump(exclude={"special_tokens"}),
        "draft": manifest.draft and manifest.draft.model_dump(exclude={"special_tokens"}),
        "deterministic": manifest.deterministic,
        "toolchain": manifest.toolchain,
        "weight_formats": dict(formats.most_common()),
        "matrices": [
            {"name": name, "format": weight.format, "shape": weight.shape, "bytes": weight.bytes}
            for name in used
            if (weight := program.weights[name]).format != "table"
        ],
        "random_weights": any(weight.file is None for weight in program.weights.values()),
        "kv_formats": sorted(set(paged.values())),
        "kv_layers": kv_layers,
        "links": {role: link.model_dump(exclude={"recipes"}) for role, link in manifest.links.items()},
        "split": planning and ("hand" if planning.by_hand else planning.goal),
        "kv_tokens": tokens,
        "window": program.window,
        "pools": Pools(program, draft).counts(pages_for(tokens)),
        "builtin_draft": bool(draft and draft.borrowed),
        "estimated_tokens_per_second": dict(
            zip(("decode", "prefill"), tokens_per_second(speeds), strict=True)
        ),
        "stages": stages,
    }


def _stage(manifest: "Manifest", stage: "Stage", slot: "Slot", speed: "Speed") -> dict[str, Any]:
    from infc.artifact.pages import PAGE_TOKENS
    from infc.artifact.step import table_words
    from infc.runtime.sizing import default_cpu_pool
    from infc.targets.memory import Ledger
    from infc.targets.offload import ram_bytes

    program, card = manifest.program, manifest.cards.get(stage.target)
    if card:
        shown = {"name", "config", "tuned", "rows", "registers", "shared_bytes", "cubin", "source"}
        kernels = [launch.model_dump(include=shown) for launch in card.launches]
    else:
        kernels = [
            {"name": name, **kernel.model_dump(include={"config", "tuned"})}
            for name, kernel in manifest.cpu.kernels.items()
        ]
    words = table_words(manifest.model.max_context, manifest.model.vocabulary, bool(program.window))
    memory = Ledger(program, manifest.programs.get("draft"), words, bool(card)).of(
        *stage.layers, stage.experts_in_ram
    )
    here = int(memory.tokens_in(memory.total(0) + default_cpu_pool(len(program.stages))))
    in_ram = ram_bytes(program, stage.experts_in_ram)
    return {
        "target": stage.target,
        "architecture": f"sm_{card.capability}"
        if card
        else "/".join(build.name for build in manifest.cpu.libraries),
        "layers": stage.layers,
        "memory_bytes": slot.memory,
        "weight_bytes": program.weight_bytes(*stage.layers) - in_ram,
        "experts_in_ram": stage.experts_in_ram,
        "expert_bytes_in_ram": in_ram,
        "fixed_bytes": memory.total(0)
        + (max(launch.scratch_bytes for launch in card.launches) if card else 0),
        "kv_bytes_per_token": memory.unit_bytes("pages") // PAGE_TOKENS,
        "window_bytes_per_token": memory.unit_bytes("window") // PAGE_TOKENS,
        "state_bytes": memory.unit_bytes("state"),
        "kv_tokens": here if stage.kv_tokens is None else stage.kv_tokens,
        "estimated_decode_seconds": speed.decode_seconds,
        "kernels": kernels,
    }


def _print(summary: dict[str, Any], with_kernels: bool) -> None:
    model, stages, speed = summary["model"], summary["stages"], summary["estimated_tokens_per_second"]
    formats = ", ".join(f"{name} {format_size(size)}" for name, size in summary["weight_formats"].items())
    click.echo(f"{model['name']} ({model['architecture']}), context of {model['max_context']:,} tokens")
    if summary["draft"]:
        where = (
            "built in, on the last"
            if summary["builtin_draft"]
            else f"{summary['draft']['name']}, on the first"
        )
        click.echo(f"Draft: {where} device.")
    if model["adapters"]:
        click.echo(f"Adapters: {', '.join(model['adapters'])}.")
    if summary["deterministic"]:
        click.echo("Deterministic kernels.")
    origin = " (random)" * summary["random_weights"]
    if link := summary["links"].get("model"):
        origin = (
            f" (linked to {link['hub']}@{link['revision'][:12]})"
            if link["hub"]
            else " (linked, by --weights-from)"
        )
    (usual, _), *others = sorted(summary["kv_layers"].items(), key=lambda entry: -len(entry[1]))
    exceptions = "".join(
        f"; {name} in layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}" for name, layers in others
    )
    click.echo(f"Weights{origin}: {formats}. KV: {usual}{exceptions}.\n")
    header = [
        "Target",
        "Code",
        "Layers",
        "Memory",
        "Weights",
        "With buffers",
        "KV tokens",
        "ms/token",
        "Kernels",
    ]
    print_table(header, list(map(_row, stages)))
    for stage in (stage for stage in stages if stage["experts_in_ram"]):
        first, *_, last = stage["experts_in_ram"] * 2
        size = format_size(stage["expert_bytes_in_ram"])
        click.echo(f"The experts of layers {first}-{last} stay in RAM ({size}), and the CPU computes them.")
    pools = "".join(
        f", {summary['pools'][kind]:,} {what}"
        for kind, what in (
            ("window", f"pages for windows of {summary['window']:,}"),
            ("state", "recurrent states"),
        )
        if kind in summary["pools"]
    )
    plan = {None: "", "hand": "Split by hand. "}.get(how := summary["split"], f"Split for {how}. ") * (
        len(stages) > 1
    )
    basis = " A cpu is taken to be two Zen 3 cores." * any(
        stage["target"] == "cpu" or stage["experts_in_ram"] for stage in stages
    )
    click.echo(
        f"\n{plan}Estimates: room for {summary['kv_tokens']:,} tokens{pools}; {speed['decode']:,.0f} tokens/s for one "
        f"stream, {speed['prefill']:,.0f} for a prompt.{basis}"
    )
    for target, listed in {stage["target"]: stage["kernels"] for stage in stages if with_kernels}.items():
        click.echo()
        settings = [
            " ".join(f"{name}={value}" for name, value in kernel["config"].items()) for kernel in listed
        ]
        print_table(
            [target, "Tuned", "Configuration"],
            [[kernel["name"], kernel["tuned"], text] for kernel, text in zip(listed, settings, strict=True)],
        )


def _row(stage: dict[str, Any]) -> list[str]:
    (first, end), tuned = stage["layers"], Counter(kernel["tuned"] for kernel in stage["kernels"])
    return [
        stage["target"],
        stage["architecture"],
        f"{first}-{end - 1}",
        *(
            format_size(size) if size else ""
            for size in map(stage.get, ("memory_bytes", "weight_bytes", "fixed_bytes"))
        ),
        f"{stage['kv_tokens']:,}",
        f"{stage['estimated_decode_seconds'] * 1000:.1f}",
        ", ".join(f"{count} {how}" for how, count in sorted(tuned.items(), reverse=True)),
    ]
