"""The models that the benchmarks run, and the folders that hold their files."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import infc
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.compiler.frontend.registry import local_copy

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
keep_option = click.option(
    "--keep", type=click.Path(path_type=Path), help="A folder that keeps the models' files for the next run."
)


@contextmanager
def work_folder(keep: Path | None = None, parent: str | None = None) -> Iterator[Path]:
    """The folder of `--keep`, or else a temporary one. infc's notices are left out of the tables."""
    logging.getLogger("infc").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        (folder := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        yield folder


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
