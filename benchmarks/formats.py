"""The size, KL divergence, top-1 agreement and CPU speed of each weight format and KV type, as one table."""

import statistics
import time
from pathlib import Path

import click
import numpy as np

import infc
from harness.models import LARGE, compile_uncached, work_folder
from harness.prose import write_prose
from harness.tables import print_heading, print_row
from infc.artifact.reader import Artifact
from infc.evaluation.metrics import measure, scored_tokens
from infc.evaluation.scoring import chunks_for, predictions
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS
from infc.formats.weights import QUANT_TARGETS
from infc.host.processor import usable_cores
from infc.passes.options import QUANT_MIXES
from infc.utils.sizes import format_size

ROWS = [
    *((quant, "f16") for quant in (*QUANT_TARGETS, *QUANT_MIXES)),
    *(("source", kv) for kv in CACHE_FORMATS if kv != "f16"),
]


def speeds(artifact: Path, prompt: list[int], new_tokens: int, rounds: int, threads: int) -> list[float]:
    """The median tokens a second of prefill and of decode."""
    runs = []
    with infc.Engine(artifact, threads=threads, speculate="off", max_batch=1) as engine:
        engine.generate(prompt[:8], max_tokens=2)
        for number in range(rounds):
            began = time.perf_counter()
            # Tenants share no cached pages.
            stream = engine.stream(prompt, max_tokens=new_tokens + 1, ignore_eos=True, tenant=str(number))
            first, *_, last = (time.perf_counter() for _ in stream)
            runs.append((len(prompt) / (first - began), new_tokens / (last - first)))
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def sizes(artifact: Artifact, kv: str) -> tuple[str, ...]:
    program = artifact.manifest.program
    matrices = [weight for weight in program.weights.values() if weight.format != "table"]
    size, count = sum(weight.bytes for weight in matrices), sum(np.prod(weight.shape) for weight in matrices)
    kept = sum(cache.format != kv for cache in program.caches.values()) // 2
    per_token = program.page_bytes(0, len(program.layers)) / PAGE_TOKENS / 1024
    return (
        kv + f" ({kept} layers f16)" * bool(kept),
        format_size(size),
        f"{8 * size / count:.2f}",
        f"{per_token:.1f}",
    )


@click.command(help=__doc__)
@click.option("--model", default=LARGE, show_default=True)
@click.option(
    "--text", type=click.Path(exists=True, path_type=Path), help="[default: some of Python's manual]"
)
@click.option("--chunks", default=4, show_default=True, help="Of 512 tokens.")
@click.option("--only", metavar="ROW,ROW", help="Weight formats, and KV types as kv-fp8 and kv-int8.")
@click.option("--prompt-tokens", type=click.IntRange(8, 512), default=256, show_default=True)
@click.option("--new-tokens", type=click.IntRange(1, 512), default=32, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--threads", default=usable_cores(), show_default=True)
def main(
    model: str,
    text: Path | None,
    chunks: int,
    only: str | None,
    prompt_tokens: int,
    new_tokens: int,
    rounds: int,
    threads: int,
) -> None:
    rows = {quant if kv == "f16" else f"kv-{kv}": (quant, kv) for quant, kv in ROWS}
    chosen = only.split(",") if only else list(rows)
    if unknown := set(chosen) - set(rows):
        raise click.UsageError(f"There is no row {unknown.pop()}. Choose from {', '.join(rows)}.")
    with work_folder() as folder:
        origin = text.name if text else "Python's manual"
        text = text or write_prose(folder / "text")
        reference = compile_uncached(model, folder, max_context=1024)
        tokens = chunks_for([reference], text, None, chunks)
        shape = len(scored_tokens(tokens)), reference.manifest.model.vocabulary
        saved = np.memmap(folder / "logits", np.float32, "w+", shape=shape)
        with predictions(reference, tokens, threads=threads) as logits:
            for index, row in enumerate(logits):
                saved[index] = row

        print(
            f"{model} on {threads} CPU threads. Quality on {len(saved):,} tokens of {origin}, against the source's "
            f"weights with f16 KV. Speed for a prompt of {prompt_tokens} tokens and {new_tokens} more, as the median "
            f"of {rounds}.\n"
        )
        print_heading(
            "Weights | KV | Size | Bits | KV KiB/token | Perplexity | KL | KL p99 | Top-1 | "
            "Prefill tokens/s | Decode tokens/s"
        )
        for quant, kv in map(rows.__getitem__, chosen):
            artifact = compile_uncached(
                model, folder, quant=None if quant == "source" else quant, kv=kv, max_context=1024
            )
            with predictions(artifact, tokens, threads=threads) as logits:
                found = measure(tokens, logits, np.asarray(saved))
            prefill, decode = speeds(
                artifact.path, tokens[0, :prompt_tokens].tolist(), new_tokens, rounds, threads
            )
            quality = f"{found.perplexity:.2f}", f"{found.kl:.4f}", f"{found.kl_p99:.3f}", f"{found.top1:.1%}"
            print_row(quant, *sizes(artifact, kv), *quality, f"{prefill:.0f}", f"{decode:.1f}")


if __name__ == "__main__":
    main()
