"""What `infc inspect` knows of an artifact, in the shape of its `--json`."""

from collections import Counter
from typing import Any

from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.program import argument_names
from infc.artifact.schema.stages import StagePlan
from infc.artifact.step import table_words
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.host.processor import usable_memory
from infc.runtime.loading.sizing import host_pool
from infc.targets.catalog import TargetDevice, targets_of
from infc.targets.memory import MemoryModel, ram_bytes
from infc.targets.pools import PoolSizer
from infc.targets.speed import SpeedModel, StageTime, tokens_per_second


def summarize(manifest: Manifest) -> dict[str, Any]:
    program, planning, slots = manifest.program, manifest.planning, targets_of(manifest)
    draft = manifest.draft
    speeds = [
        SpeedModel(program, slot.throughput, stage.experts_in_ram).of(*stage.layers)
        for stage, slot in zip(program.stages, slots, strict=True)
    ]
    stages = [_stage(manifest, *each) for each in zip(program.stages, slots, speeds, strict=True)]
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
            role: link.model_dump(exclude={"sources", "format4_recipes"})
            for role, link in manifest.links.items()
        },
        "split": "hand" if planning.by_hand else planning.goal,
        "kv_tokens": tokens,
        "window": program.window,
        "pools": PoolSizer(program, draft).counts(pages_for(tokens)),
        "builtin_draft": bool(draft and draft.borrowed),
        "estimated_tokens_per_second": dict(
            zip(("decode", "prefill"), tokens_per_second(speeds), strict=True)
        ),
        "stages": stages,
    }


def _stage(manifest: Manifest, stage: StagePlan, slot: TargetDevice, speed: StageTime) -> dict[str, Any]:
    program, kernels = manifest.program, manifest.kernels[stage.target]
    words = table_words(manifest.model.max_context, manifest.model.vocabulary, bool(program.window))
    memory = MemoryModel(program, manifest.draft, words, slot.traits).of(*stage.layers, stage.experts_in_ram)
    pool = host_pool(stage, program.weight_bytes(*stage.layers), usable_memory(), len(program.stages))
    here = int(memory.tokens_in(memory.total(0) + pool))
    in_ram = ram_bytes(program, stage.experts_in_ram)
    return {
        "target": stage.target,
        "architecture": kernels.architecture,
        "layers": stage.layers,
        "memory_bytes": slot.memory,
        "weight_bytes": program.weight_bytes(*stage.layers) - in_ram,
        "experts_in_ram": stage.experts_in_ram,
        "expert_bytes_in_ram": in_ram,
        "fixed_bytes": memory.total(0) + kernels.scratch_bytes,
        "kv_bytes_per_token": memory.unit_bytes("pages") // PAGE_TOKENS,
        "window_bytes_per_token": memory.unit_bytes("window") // PAGE_TOKENS,
        "state_bytes": memory.unit_bytes("state"),
        "kv_tokens": here if stage.kv_tokens is None else stage.kv_tokens,
        "estimated_decode_seconds": speed.decode_seconds,
        "kernels": kernels.summary(),
    }
