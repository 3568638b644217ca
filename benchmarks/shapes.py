"""Compiles the shapes of published hybrids and mixtures of experts with random weights, and audits every cubin.

It needs no GPU. Exits 1 if a kernel fails the audit of its disassembly.
"""

import json
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

import infc
from harness.audit import audit_card, summarize
from harness.model_shapes import SHAPES
from harness.script import keep_option, names_argument, print_heading, print_row, work_folder
from infc.artifact.reader import Artifact
from infc.cli import summary
from infc.utils.sizes import format_size

BUILDS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5-27b": ("rtx4090,rtx5090", {"quant": "q5_k", "draft": "builtin"}),
    "gemma-4-31b": ("rtx4090,rtx5090", {"quant": "q5_k"}),
    "qwen3-235b-a22b": ("rtx4090,cpu:192GB", {"quant": "q4_k"}),
    "qwen3.5-35b-a3b": ("rtx3090,h100", {"quant": "q4_k"}),
    "gpt-oss-20b": ("rtx5090", {}),
    "glm-4.7-flash": ("rtx4090", {"quant": "q4_k"}),
    "devstral-2-small": ("rtx3090", {"quant": "q4_k"}),
    "nemotron-3-nano": ("rtx5090", {"quant": "q4_k"}),
    "deepseek-v3": ("rtx4090,cpu:512GB", {"quant": "q4_k"}),
    "qwen3.8-flash-next": ("rtx4090,cpu:512GB", {"quant": "q4_k"}),
    "deepseek-v4-flash": ("rtx4090,cpu:512GB", {"quant": "q4_k"}),
    "glm-5.3-flash": ("rtx4090,cpu:512GB", {"quant": "q4_k"}),
}


@click.command(help=__doc__)
@names_argument(BUILDS)
@click.option("--target", "only_target", help="Compile for this target, in place of each shape's own.")
@keep_option
def main(names: tuple[str, ...], only_target: str | None, keep: Path | None) -> None:
    print(f"Triton {version('triton')}\n")
    print_heading(
        "Shape | Target | Seconds | Layers | Experts in RAM | KV tokens | Launches | "
        "Instructions a weight | Faults"
    )
    passed = True
    with work_folder() as scratch:
        for name in names:
            (target, options), began = BUILDS[name], time.monotonic()
            target = only_target or target
            Path(scratch, "config.json").write_text(json.dumps(SHAPES[name]))
            output = Path(keep or scratch, name)
            built = Artifact(infc.compile(scratch, target, output, weights="random", **options))
            seconds, program = time.monotonic() - began, built.manifest.program
            reports = [report for card in built.manifest.cards for report in audit_card(built, card)]
            instructions, faults = summarize(reports)
            in_ram = sum(
                stage["expert_bytes_in_ram"] for stage in summary.summarize(built.manifest)["stages"]
            )
            print_row(
                name,
                target,
                f"{seconds:.0f}",
                ", ".join(str(stage.layers[1] - stage.layers[0]) for stage in program.stages),
                format_size(in_ram) if in_ram else "",
                f"{min(stage.kv_tokens or 0 for stage in program.stages):,}",
                len(reports),
                instructions,
                "; ".join(faults) or "none",
            )
            passed &= not faults
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
