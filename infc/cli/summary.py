"""What `infc inspect` knows of an artifact, in the shape of its `--json`, and the same as text."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import click

from infc.artifact.schema.kernels import HOST
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.program import argument_names
from infc.artifact.schema.stages import StagePlan, by_stage
from infc.artifact.step import table_words
from infc.cli.terminal import print_table
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.host.processor import usable_memory
from infc.runtime.loading.sizing import host_pool
from infc.targets.catalog import TargetDevice, targets_of
from infc.targets.experts import ExpertSizes
from infc.targets.memory import MAX_KV_TOKENS, MemoryModel, PoolSizer
from infc.targets.speed import SpeedModel, StageTime, slowest, tokens_per_second
from infc.utils.sizes import format_size

_DRAFTERS = {"eagle3": "EAGLE-3", "dflash": "DFlash", "dflash2": "DFlash2"}
_COLUMNS = "Target", "Code", "Layers", "Memory", "Weights", "With buffers", "KV tokens", "ms/token", "Kernels"


def summarize(manifest: Manifest) -> dict[str, Any]:
    program, planning, targets = manifest.program, manifest.planning, targets_of(manifest)
    draft = manifest.draft
    groups = by_stage(zip(program.stages, targets, strict=True), lambda each: each[0].rank)
    speeds = [[_speed(manifest, stage, target, len(group)) for stage, target in group] for group in groups]
    stages = [_stage(manifest, *each) for each in zip(program.stages, targets, chain(*speeds), strict=True)]
    decode, prefill = tokens_per_second(list(map(slowest, speeds)))
    formats: Counter[str] = Counter()
    for weight in program.weights.values():
        formats[weight.format] += weight.bytes
    used = argument_names(program.blocks, "weight")
    paged = {name: cache.format for name, cache in program.caches.items() if cache.kind != "state"}
    tokens = min(stage["kv_tokens"] for stage in stages)
    kv_layers: dict[str, list[int]] = {}
    for index, layer in enumerate(program.layers):
        for format in sorted({paged[name] for name in argument_names((layer,), "cache") if name in paged}):
            kv_layers.setdefault(format, []).append(index)
    return {
        "format_version": manifest.format_version,
        "model": manifest.model.model_dump(exclude={"special_tokens"}),
        "draft": draft and draft.model.model_dump(exclude={"special_tokens"}),
        "programs": {
            name: {"task": each.task, "inputs": [*each.inputs], "outputs": [*each.outputs]}
            for name, each in manifest.programs.items()
        },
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
        "links": {
            name: link.model_dump(exclude={"sources", "format4_recipes"})
            for name, link in manifest.links.items()
        },
        "split": "hand" if planning.by_hand else planning.goal,
        "reason": planning.reason,
        "machine": planning.machine.model_dump(),
        "kv_tokens": tokens,
        "window": program.window,
        "pools": PoolSizer(program, draft).counts(pages_for(tokens)),
        "builtin_draft": bool(draft and draft.borrowed and draft.model.architecture not in _DRAFTERS),
        "estimated_tokens_per_second": {"decode": decode, "prefill": prefill},
        "stages": stages,
    }


def _speed(manifest: Manifest, stage: StagePlan, target: TargetDevice, ranks: int) -> StageTime:
    machine, is_shared = manifest.planning.machine, bool(stage.experts_in_ram)
    model = SpeedModel(
        manifest.program if stage.host_shard else manifest.program_of(stage),
        target.throughput(machine, ranks),
    )
    return (
        model.with_expert_cache(stage.layers, stage.expert_cache, machine)
        if is_shared
        else model.of(*stage.layers)
    )


def _stage(manifest: Manifest, stage: StagePlan, target: TargetDevice, speed: StageTime) -> dict[str, Any]:
    whole, program, kernels = manifest.program, manifest.program_of(stage), manifest.kernels[stage.target]
    words = table_words(manifest.model.max_context, manifest.model.vocabulary, bool(program.window))
    model = MemoryModel(
        program, manifest.draft, words, target.traits, PoolSizer(whole, manifest.draft), stage.rank
    )
    memory, weights = model.of(*stage.layers), program.weight_bytes(*stage.layers)
    pool = host_pool(stage, weights, usable_memory(), len(whole.stages))
    here, experts = int(memory.tokens_in(memory.total(0) + pool)), ExpertSizes.of(whole, stage.layers)
    lacking = experts.lacking(stage.expert_cache) if stage.host_shard else 0
    return {
        "target": stage.target,
        "architecture": kernels.architecture,
        "layers": stage.layers,
        "memory_bytes": target.memory,
        "rank": stage.rank,
        "weight_bytes": weights + stage.expert_cache,
        "expert_cache_bytes": stage.expert_cache,
        "cached_experts": 1 - lacking,
        "experts_in_ram": stage.experts_in_ram,
        "expert_bytes_in_ram": int(lacking * experts.bytes),
        "fixed_bytes": memory.total(0) + stage.expert_cache + kernels.scratch_bytes,
        "kv_bytes_per_token": memory.unit_bytes("pages") // PAGE_TOKENS,
        "window_bytes_per_token": memory.unit_bytes("window") // PAGE_TOKENS,
        "state_bytes": memory.unit_bytes("state"),
        "kv_tokens": here if stage.kv_tokens is None else stage.kv_tokens,
        "estimated_decode_seconds": speed.decode_seconds,
        "kernels": kernels.summary(),
    }


def print_summary(summary: dict[str, Any], kernels: bool, tensors: bool) -> None:
    click.echo("\n".join(_model_lines(summary)) + "\n")
    print_table(_COLUMNS, map(_row, summary["stages"]))
    click.echo("\n".join(_plan_lines(summary)))
    if kernels:
        for target, own in {stage["target"]: stage["kernels"] for stage in summary["stages"]}.items():
            click.echo()
            print_table([target, "Tuned", "Configuration"], map(_kernel_row, own))
    if tensors:
        click.echo()
        rows = [[each["name"], each["format"], format_size(each["bytes"])] for each in summary["matrices"]]
        print_table(["Matrix", "Format", "Size"], rows)


def _model_lines(summary: dict[str, Any]) -> Iterator[str]:
    model = summary["model"]
    yield f"{model['name']} ({model['architecture']}), context of {model['max_context']:,} tokens"
    if kind := _DRAFTERS.get(summary["draft"] and summary["draft"]["architecture"]):
        yield f"Draft: {summary['draft']['name']} ({kind}), on the last stage."
    elif summary["builtin_draft"]:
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
    by_use = sorted(summary["kv_layers"].items(), key=lambda entry: -len(entry[1]))
    (usual, _), *others = by_use or [("none", [])]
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
    stages, speed = summary["stages"], summary["estimated_tokens_per_second"]
    for stage in stages:
        if in_ram := stage["expert_bytes_in_ram"]:
            yield (
                f"The expert cache of {stage['target']} has {format_size(stage['expert_cache_bytes'])}, for "
                f"{stage['cached_experts']:.0%} of its experts. The other {format_size(in_ram)} stay in RAM."
            )
    yield from filter(None, [summary["reason"]])
    how = summary["split"] if sum(not stage["rank"] for stage in stages) > 1 else None
    plan = {None: "", "hand": "Split by hand. "}.get(how, f"Split for {how}. ")
    counted = {"window": f"pages for windows of {summary['window']:,}", "state": "recurrent states"}
    pools = "".join(
        f", {summary['pools'][kind]:,} {what}" for kind, what in counted.items() if kind in summary["pools"]
    )
    tokens = summary["kv_tokens"]
    room = f"room for {tokens:,} tokens" if tokens < MAX_KV_TOKENS else "no limit on tokens"
    yield (
        f"\n{plan}Estimates: {room}{pools}; {speed['decode']:,.0f} tokens/s for one "
        f"stream, {speed['prefill']:,.0f} for a prompt.{_machine(summary)}"
    )


def _machine(summary: dict[str, Any]) -> str:
    """The figures of the machine on which the estimates depend."""
    stages, machine = summary["stages"], summary["machine"]
    has_experts = any(stage["expert_bytes_in_ram"] for stage in stages)
    uses_cpu = has_experts or any(stage["target"] == HOST for stage in stages)
    uses_bus = has_experts or any(stage["rank"] and stage["target"] != HOST for stage in stages)
    phrases = {"cores": "{:g} cores", "ram_gb_per_second": "RAM of {:g} GB/s"} if uses_cpu else {}
    phrases |= {"bus_gb_per_second": "a bus of {:g} GB/s"} if uses_bus else {}
    said = [
        f"{text.format(machine[name])} ({machine['origins'].get(name, 'assumed')})"
        for name, text in phrases.items()
    ]
    return f" The machine has {', '.join(said)}." if said else ""


def _kernel_row(kernel: dict[str, Any]) -> list[str]:
    config = " ".join(f"{name}={value}" for name, value in kernel["config"].items())
    return [kernel["name"], kernel["tuned"], config]


def _row(stage: dict[str, Any]) -> list[str]:
    (first, end), tuned = stage["layers"], Counter(kernel["tuned"] for kernel in stage["kernels"])
    sizes = stage["memory_bytes"], stage["weight_bytes"], stage["fixed_bytes"]
    return [
        "+ " * bool(stage["rank"]) + stage["target"],
        stage["architecture"],
        f"{first}-{end - 1}",
        *(format_size(size) if size else "" for size in sizes),
        f"{stage['kv_tokens']:,}" if stage["kv_tokens"] < MAX_KV_TOKENS else "no limit",
        f"{stage['estimated_decode_seconds'] * 1000:.1f}",
        ", ".join(f"{count} {how}" for how, count in sorted(tuned.items(), reverse=True)),
    ]
