"""The time and memory of large builds for two cards, with empty caches. It needs no GPU and downloads nothing."""

import os
import sys
import time
from pathlib import Path

import click
import gguf
import numpy as np
import psutil

from harness.script import print_heading, print_row, work_folder
from infc.artifact.reader import Artifact
from infc.selftest.fixtures.model_cases import ModelCase
from infc.utils.sizes import format_size

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
    "max_position_embeddings": 131072,
}
TYPES = "Q2_K", "Q3_K", "IQ4_XS", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0"
# Rows, columns, and how far up TYPES each one is from its layer's level.
LAYER = {
    "attn_q": (4096, 4096, 0),
    "attn_k": (1024, 4096, 1),
    "attn_v": (1024, 4096, 2),
    "attn_output": (4096, 4096, 1),
    "ffn_gate": (14336, 4096, 0),
    "ffn_up": (14336, 4096, 0),
    "ffn_down": (4096, 14336, 2),
}


def write_mixed(path: Path, at_random: bool) -> Path:
    """A Llama 8B of zeros. Its layers have six levels of width, or else every tensor draws its own type."""
    writer, generator = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    sizes = {
        "block_count": 32,
        "context_length": 8192,
        "embedding_length": 4096,
        "feed_forward_length": 14336,
    }
    for key, value in (sizes | {"attention.head_count": 32, "attention.head_count_kv": 8}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)

    def add(name: str, rows: int, columns: int, level: int) -> None:
        kind = gguf.GGMLQuantizationType[TYPES[generator.integers(len(TYPES)) if at_random else level]]
        shape = gguf.quant_shape_to_byte_shape((rows, columns), kind)
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.uint8), raw_dtype=kind)

    add("token_embd", 128256, 4096, 4)
    add("output", 128256, 4096, 6)
    writer.add_tensor("output_norm.weight", np.ones(4096, np.float32))
    for layer in range(32):
        for name, (rows, columns, above) in LAYER.items():
            add(f"blk.{layer}.{name}", rows, columns, layer % 6 + above)
        for name in "attn_norm", "ffn_norm":
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(4096, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def resident_bytes(process: psutil.Process) -> int:
    """With its descendants'."""
    try:
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(["70b", "mixed", "scrambled"]))
def main(names: tuple[str, ...]) -> None:
    print_heading("Build | Kernels for each card | Seconds | Memory | Layers, and tokens of KV")
    for name in names or ("70b", "mixed"):
        with work_folder() as folder:
            flags = ["--quant", "q4_k", "--weights", "random"] * (name == "70b")
            if name == "70b":
                case = ModelCase("llama", "q4_k", "f16", LLAMA_70B, full_size=True)
                model = case.write_config(folder / "model")
            else:
                model = write_mixed(folder / "model.gguf", name == "scrambled")
            command = [sys.executable, "-m", "infc", "compile", model, "--target", "rtx4090,rtx5090", *flags]
            caches = {"INFC_CACHE": str(folder / "cache"), "TRITON_CACHE_DIR": str(folder / "triton")}
            began, peak = time.monotonic(), 0
            with psutil.Popen(
                [*command, "-o", folder / "out"], env=os.environ | caches, stdout=sys.stderr
            ) as build:
                while build.poll() is None:
                    peak = max(peak, resident_bytes(build))
                    time.sleep(0.2)
            seconds, manifest = time.monotonic() - began, Artifact(folder / "out").manifest
            plan = "; ".join(
                f"{stage.layers[1] - stage.layers[0]}, {stage.kv_tokens:,}"
                for stage in manifest.program.stages
            )
            launches = len(manifest.cards["rtx4090"].launches)
            print_row(name, launches, f"{seconds:.0f}", format_size(peak), plan)


if __name__ == "__main__":
    main()
