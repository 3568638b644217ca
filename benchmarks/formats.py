"""The size, KL divergence, top-1 agreement and CPU speed of each weight format and KV type, as one table."""

import statistics
import time
from pathlib import Path

import click
import numpy as np

import infc
from harness.models import LARGE, QualityReference, compile_uncached
from harness.script import names_argument, print_heading, print_row, work_folder
from infc.artifact.reader import Artifact
from infc.evaluation.scoring import predictions
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS
from infc.formats.weights import QUANT_TARGETS
from infc.passes.options import QUANT_MIXES
from infc.utils.sizes import format_size

ROWS: dict[str, tuple[str | None, str]] = {quant: (quant, "f16") for quant in (*QUANT_TARGETS, *QUANT_MIXES)}
ROWS |= {f"kv-{kv}": (None, kv) for kv in CACHE_FORMATS if kv != "f16"}
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 256, 32, 3


def speeds(artifact: Path, prompt: list[int]) -> list[float]:
    """The median tokens a second of prefill and of decode."""
    runs = []
    with infc.Engine(artifact, speculate="off", max_batch=1) as engine:
        engine.generate(prompt[:8], max_tokens=2)
        for number in range(ROUNDS):
            began = time.perf_counter()
            # Tenants share no cached pages.
            stream = engine.stream(prompt, max_tokens=NEW_TOKENS + 1, ignore_eos=True, tenant=str(number))
            first, *_, last = (time.perf_counter() for _ in stream)
            runs.append((len(prompt) / (first - began), NEW_TOKENS / (last - first)))
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def sizes(artifact: Artifact, kv: str) -> tuple[str, ...]:
    program = artifact.manifest.program
    matrices = [weight for weight in program.weights.values() if weight.format != "table"]
    size, count = sum(weight.bytes for weight in matrices), sum(np.prod(weight.shape) for weight in matrices)
    kept = sum(cache.format != kv for cache in program.caches.values()) // 2
    per_token = program.page_bytes(0, len(program.layers)) / PAGE_TOKENS / 1024
    kv += f" ({kept} layers f16)" * bool(kept)
    return kv, format_size(size), f"{8 * size / count:.2f}", f"{per_token:.1f}"


@click.command(help=__doc__)
@names_argument(ROWS)
@click.option("--model", default=LARGE, show_default=True)
@click.option("--chunks", default=4, show_default=True, help="Of 512 tokens.")
def main(names: tuple[str, ...], model: str, chunks: int) -> None:
    with work_folder() as folder:
        reference = QualityReference(model, folder, chunks)
        print_heading(
            f"Weights | KV | Size | Bits | KV KiB/token | {reference.COLUMNS} | Prefill tokens/s | Decode tokens/s"
        )
        for quant, kv in map(ROWS.__getitem__, names):
            artifact = compile_uncached(model, folder, quant=quant, kv=kv, max_context=1024)
            with predictions(artifact, reference.tokens) as logits:
                quality = reference.cells(logits)
            prefill, decode = speeds(artifact.path, reference.tokens[0, :PROMPT_TOKENS].tolist())
            print_row(quant or "source", *sizes(artifact, kv), quality, f"{prefill:.0f}", f"{decode:.1f}")


if __name__ == "__main__":
    main()
