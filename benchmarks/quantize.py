"""The squared error and the time of `--quant`, beside llama.cpp's quantiser. Needs `pip install ".[bench]"`."""

import time
from pathlib import Path

import click
import gguf
import numpy as np

import infc
from harness import llama_peer
from harness.models import LARGE
from harness.script import print_heading, print_row, work_folder
from infc.artifact.reader import Artifact
from infc.compiler.frontend.huggingface.safetensors_files import list_tensors
from infc.compiler.frontend.registry import local_copy
from infc.formats.packing import PackedMatrix
from infc.host.processor import usable_cores
from infc.hub.folder import ModelFolder
from infc.weights.loader import load_weight


def squared_errors(checkpoint: Path, artifact: Artifact, wide: Path, narrow: Path) -> np.ndarray:
    """A row of infc's errors and a row of llama.cpp's, with a column for each matrix."""
    sources = list_tensors(ModelFolder(checkpoint))
    before, after = (
        {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors} for path in (wide, narrow)
    )
    errors = []
    for name in artifact.manifest.program.weights:
        if isinstance(matrix := load_weight(artifact, name), PackedMatrix):
            theirs = llama_peer.gguf_name(name, len(artifact.manifest.program.layers))
            assert after[theirs].tensor_type.name.lower() == matrix.format.name, (
                "the two chose different formats"
            )
            exact, rounded = (
                gguf.quants.dequantize(side[theirs].data, side[theirs].tensor_type)
                for side in (before, after)
            )
            differences = matrix.dense() - sources[name].map().astype(np.float32), rounded - exact
            errors.append([np.square(difference).sum(dtype=np.float64) for difference in differences])
    return np.transpose(errors)


@click.command(help=__doc__)
@click.option("--model", default=LARGE, show_default=True, help="A Llama model.")
def main(model: str) -> None:
    checkpoint = local_copy(model, with_weights=True)
    print(f"{model}, {usable_cores()} threads")
    print_heading("Format | Error ratio | Worst matrix | Packing | Whole compile | llama.cpp")
    ends: dict[str, float] = {}

    def note(task: str, done: int, total: int) -> None:
        ends[task] = time.perf_counter()

    with work_folder() as scratch:
        wide, narrow, output = (Path(scratch, name) for name in ("source.gguf", "quantized.gguf", "artifact"))
        llama_peer.write_gguf(checkpoint, wide)
        for quant in llama_peer.FILE_TYPES:
            theirs = llama_peer.quantize(wide, narrow, quant, usable_cores())
            # Packing starts when the task before it ends, and shares the cores with the C compiler.
            began = time.perf_counter()
            infc.compile(checkpoint, "cpu", output, quant=quant, cache_dir=scratch / "cache", progress=note)
            whole, packing = time.perf_counter() - began, ends["Packing weights"] - ends["Tracing the model"]
            errors = squared_errors(checkpoint, Artifact(output), wide, narrow)
            ratios = f"{errors[0].sum() / errors[1].sum():.3f} | {(errors[0] / errors[1]).max():.3f}"
            print_row(quant, ratios, *(f"{seconds:.0f} s" for seconds in (packing, whole, theirs)))


if __name__ == "__main__":
    main()
