"""Files that llama.cpp has quantised: infc's perplexity and size beside llama.cpp's, on the same file and text.

It needs llama-quantize and llama-perplexity on the path. Exits 1 if a perplexity differs by 1%, or a size by 5%.
"""

import re
import subprocess
from pathlib import Path

import click

import infc
from harness import llama_peer
from harness.models import LARGE, compile_uncached, write_prose
from harness.script import keep_option, print_heading, print_row, threads_option, work_folder
from infc.compiler.frontend.registry import local_copy
from infc.utils.sizes import format_size

TYPES = "Q2_K", "Q3_K_M", "Q4_0", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"


def tool(*arguments: object) -> str:
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{arguments[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


@click.command(help=__doc__)
@click.argument("types", nargs=-1)
@click.option("--model", default=LARGE, show_default=True, help="A SmolLM2.")
@click.option("--chunks", default=4, show_default=True, help="Of 512 tokens.")
@threads_option
@keep_option
def main(types: tuple[str, ...], model: str, chunks: int, threads: int, keep: Path | None) -> None:
    print_heading("File | llama.cpp's perplexity | infc's | Difference | File's size | Packed | Difference")
    missed = False
    with work_folder() as scratch, work_folder(keep and keep / Path(model).name) as folder:
        text = write_prose(scratch / "text")
        if not (wide := folder / "F16.gguf").exists():
            llama_peer.write_gguf(local_copy(model, with_weights=True), wide, f16=True)
        for kind in types or TYPES:
            if not (file := folder / f"{kind}.gguf").exists():
                tool("llama-quantize", wide, partial := file.with_suffix(".part"), kind, threads)
                partial.rename(file)
            printed = tool("llama-perplexity", "-m", file, "-f", text, "--chunks", chunks, "-t", threads)
            theirs = float(re.findall(r"Final estimate: PPL = (\S+)", printed)[0])
            artifact = compile_uncached(file, scratch)
            ours = infc.evaluate(artifact.path, text, chunks=chunks, threads=threads).perplexity
            program, size = artifact.manifest.program, file.stat().st_size
            packed = program.weight_bytes(0, len(program.layers))
            missed |= abs(ours / theirs - 1) > 0.01 or packed / size > 1.05
            quality = f"{theirs:.3f} | {ours:.3f} | {ours / theirs - 1:+.2%}"
            sizes = f"{format_size(size)} | {format_size(packed)} | {packed / size - 1:+.1%}"
            print_row(kind, quality, sizes)
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
