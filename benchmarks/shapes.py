"""Compiles the shapes of published hybrids and mixtures of experts with random weights, and audits every cubin.

It needs no GPU. Exits 1 if a kernel fails the audit of its disassembly.
"""

import json
import logging
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

import infc
from infc.artifact.reader import Artifact
from infc.selftest.audit import audit_card
from infc.selftest.shapes import SHAPES
from infc.targets.offload import ram_bytes
from infc.utils.sizes import format_size

BUILDS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5-27b": ("rtx4090,rtx5090", {"quant": "q5_k", "draft": "builtin"}),
    "gemma-4-31b": ("rtx4090,rtx5090", {"quant": "q5_k"}),
    "qwen3-235b-a22b": ("rtx4090,cpu:192GB", {"quant": "q4_k"}),
    "qwen3.5-35b-a3b": ("rtx3090,h100", {"quant": "q4_k"}),
    "gpt-oss-20b": ("rtx5090", {}),
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BUILDS)))
@click.option("--target", "only_target", help="Compile for this target, in place of each shape's own.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder to leave the artifacts in.")
def main(names: tuple[str, ...], only_target: str | None, keep: Path | None) -> None:
    logging.getLogger("infc").setLevel(logging.ERROR)
    print(f"Triton {version('triton')}\n")
    print(
        "| Shape | Target | Seconds | Layers | Experts in RAM | KV tokens | Launches | Instructions a weight | Faults |"
    )
    print("|---" * 9 + "|")
    sound = True
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or BUILDS:
            (target, options), began = BUILDS[name], time.monotonic()
            target = only_target or target
            Path(scratch, "config.json").write_text(json.dumps(SHAPES[name]))
            built = Artifact(
                infc.compile(scratch, target, Path(keep or scratch, name), weights="random", **options)
            )
            seconds, program = time.monotonic() - began, built.manifest.program
            reports = [report for card in built.manifest.cards for report in audit_card(built, card)]
            faults = [fault for report in reports for fault in report.faults]
            counts = [report.instructions_per_weight for report in reports if report.instructions_per_weight]
            in_ram = [layer for stage in program.stages for layer in stage.experts_in_ram]
            cells = (
                name,
                target,
                f"{seconds:.0f}",
                ", ".join(str(stage.layers[1] - stage.layers[0]) for stage in program.stages),
                f"{len(in_ram)} layers, {format_size(ram_bytes(program, in_ram))}" if in_ram else "",
                f"{min(stage.kv_tokens or 0 for stage in program.stages):,}",
                len(reports),
                f"{min(counts):.1f} to {max(counts):.1f}",
                "; ".join(faults) or "none",
            )
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            sound &= not faults
    raise SystemExit(not sound)


if __name__ == "__main__":
    main()
