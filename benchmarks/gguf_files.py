"""Files that llama.cpp has quantised: infc's perplexity and size beside llama.cpp's, on the same file and text.

It needs llama-quantize and llama-perplexity on the path. Exits 1 if a perplexity differs by 1%, or a size by 5%.
"""

import logging
import re
import subprocess
import tempfile
from pathlib import Path

import click

import infc
import llama_peer
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.compiler.frontend.registry import local_copy
from infc.host.processor import usable_cores
from infc.utils.sizes import format_size
from prose import write_prose

TYPES = "Q2_K", "Q3_K_M", "Q4_0", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"


def tool(*arguments: object) -> str:
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{arguments[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


@click.command(help=__doc__)
@click.argument("types", nargs=-1)
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", show_default=True, help="A SmolLM2.")
@click.option("--chunks", default=4, show_default=True, help="Of 512 tokens.")
@click.option("--threads", default=usable_cores(), show_default=True)
@click.option(
    "--keep", type=click.Path(path_type=Path), help="A folder to keep the GGUF files in, for the next run."
)
def main(types: tuple[str, ...], model: str, chunks: int, threads: int, keep: Path | None) -> None:
    logging.getLogger("infc").setLevel(logging.ERROR)
    print("| File | llama.cpp's perplexity | infc's | Difference | File's size | Packed | Difference |")
    print("|---" * 7 + "|")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        text, cache = write_prose(Path(scratch, "text")), Path(scratch, "cache")
        (folder := (keep or Path(scratch)) / Path(model).name).mkdir(parents=True, exist_ok=True)
        if not (wide := folder / "F16.gguf").exists():
            llama_peer.write_gguf(local_copy(model, with_weights=True), wide, f16=True)
        for kind in types or TYPES:
            if not (file := folder / f"{kind}.gguf").exists():
                tool("llama-quantize", wide, partial := file.with_suffix(".part"), kind, threads)
                partial.rename(file)
            printed = tool("llama-perplexity", "-m", file, "-f", text, "--chunks", chunks, "-t", threads)
            theirs = float(re.findall(r"Final estimate: PPL = (\S+)", printed)[0])
            artifact = infc.compile(file, "cpu", Path(scratch, "artifact"), cache_dir=cache)
            BuildCache(cache).prune(0)
            ours = infc.evaluate(artifact, text, chunks=chunks, threads=threads).perplexity
            program, size = Artifact(artifact).manifest.program, file.stat().st_size
            packed = program.weight_bytes(0, len(program.layers))
            missed |= abs(ours / theirs - 1) > 0.01 or packed / size > 1.05
            quality = f"{theirs:.3f} | {ours:.3f} | {ours / theirs - 1:+.2%}"
            sizes = f"{format_size(size)} | {format_size(packed)} | {packed / size - 1:+.1%}"
            print(f"| {kind} | {quality} | {sizes} |", flush=True)
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
