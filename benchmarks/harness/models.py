"""The models and the text that the benchmarks run, and the measure of a model's quality."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import infc
from harness.script import work_folder
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.compiler.frontend.registry import local_copy
from infc.evaluation.metrics import measure
from infc.evaluation.scoring import chunks_for, predictions

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_PAGES = "objects", "execmodel", "exceptions", "naming", "customization", "types"
PROSE = "\n".join(map(topics.__getitem__, _PAGES))
"""English that every machine has: pages of Python's own manual."""


def compile_uncached(model: str | Path, folder: Path, **options: Any) -> Artifact:
    """An artifact for the CPU, in place of the one before. A cache would fill the disk with every format."""
    built = infc.compile(model, "cpu", folder / "artifact", cache_dir=folder / "cache", **options)
    BuildCache(folder / "cache").prune(0)
    return Artifact(built)


def toy_checkpoint(folder: Path, layers: int = 1) -> Path:
    """The 135M's vocabulary on narrow layers. Like a card's, its steps leave the host's caches warm."""
    source = local_copy(SMALL, with_weights=False)
    for file in source.glob("token*.json"):
        shutil.copy(file, folder)
    config = json.loads((source / "config.json").read_text())
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def q5_k_artifact(output: Path, model: str | int, target: str = "cpu", **options: Any) -> Path:
    """Compiles a model unless `output` is there already. A number stands for a toy with that many layers."""
    if output.exists():
        return output
    if isinstance(model, str):
        return infc.compile(model, target, output, quant="q5_k", **options)
    with work_folder() as scratch:
        return infc.compile(toy_checkpoint(scratch, model), target, output, quant="q5_k", weights="random")


def write_prose(path: Path) -> Path:
    path.write_text(PROSE, "utf-8")
    return path


class QualityReference:
    """The logits of a model's own weights on some chunks of `PROSE`, against which others are measured."""

    COLUMNS = "Perplexity | KL | KL p99 | Top-1"

    def __init__(self, model: str, folder: Path, chunks: int) -> None:
        source = compile_uncached(model, folder, max_context=1024)
        self.tokens = chunks_for([source], write_prose(folder / "text"), None, chunks)
        with predictions(source, self.tokens) as logits:
            self._logits = [row.copy() for row in logits]
        print(f"{model}, on {len(self._logits):,} tokens of Python's manual, against its own weights.\n")

    def cells(self, logits: Iterable[np.ndarray]) -> str:
        found = measure(self.tokens, logits, self._logits)
        return f"{found.perplexity:.2f} | {found.kl:.4f} | {found.kl_p99:.3f} | {found.top1:.1%}"
