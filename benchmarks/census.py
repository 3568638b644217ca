"""Compiles a small random model of every causal family in the installed transformers, and compares the logits.

A family matches, is refused with an error for the user, or is wrong. Exits 1 if any is wrong.
"""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import click
import numpy as np
import torch
import transformers

import infc
from harness.script import names_argument, print_heading, print_row, threads_option, work_folder
from harness.small_models import causal_families, small_config, small_model
from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.compiler.backends.cpu import backend, c_compiler
from infc.formats.kv_cache import pages_for
from infc.runtime.loading.loader import load_executor

TOLERANCE = 0.02
"""Of a logit, in units of the logits' deviation. The f16 KV cache causes a few thousandths."""
CHUNK_ENDS = 1, 24, 25, 26, 49, 70, 71
PROMPTS = 3
"""A router that nearly ties may choose either way, so a family matches if any one prompt does throughout."""
HEADING = """# Families

`python benchmarks/census.py` writes this page. It builds a small random model of every causal family in transformers
{version}, compiles it for the CPU, and runs {tokens} tokens in ragged chunks. The error is the largest of any logit, as
a share of the logits' deviation, and a family matches if that is at most {tolerance}. "Not built" means that
transformers could not make or run a small one.
"""


@dataclass(frozen=True)
class Result:
    family: str
    outcome: Literal["matches", "refused", "wrong", "not built"]
    detail: str


def steps(prompt: np.ndarray) -> Iterator[Step]:
    pages = np.arange(pages_for(len(prompt)), dtype=np.int32)[::-1].copy()
    for start, end in zip((0, *CHUNK_ENDS), CHUNK_ENDS, strict=False):
        yield Step((Chunk(prompt[start:end], start, pages, SamplingMetadata(), state=0),))


def compiled_logits(folder: Path, prompts: np.ndarray) -> Iterator[np.ndarray]:
    """For each prompt, the logits at the ends of its chunks."""
    with patch.object(backend, "instruction_sets", lambda wide: [c_compiler.best_instruction_set(wide)]):
        artifact = infc.compile(folder, "cpu", folder / "artifact", cache_dir=folder / "cache")
    with closing(load_executor(Artifact(artifact), max_batch=1, threads=1)) as executor:
        for prompt in prompts:
            rows = []
            for step in steps(prompt):
                executor.run(step)
                rows.append(executor.logits(0))
            yield np.stack(rows)


def reference_logits(model: Any, prompts: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        logits = [model(torch.tensor(each).long()[None], use_cache=False).logits[0] for each in prompts]
    chosen = torch.stack(logits).numpy()[:, np.array(CHUNK_ENDS) - 1]
    if not np.isfinite(chosen).all() or not chosen.std():
        raise ValueError("its logits are not finite, or all equal")
    return chosen


def examine(scratch: Path, family: str) -> Result:
    # Low ids are special tokens in many families.
    prompts = np.random.default_rng(0).integers(8, 256, (PROMPTS, CHUNK_ENDS[-1]), np.int32)
    try:
        model = small_model(small_config(family))
        expected = reference_logits(model, prompts)
        model.generation_config = transformers.GenerationConfig()
        model.save_pretrained(folder := scratch / family)
    except Exception as error:
        return Result(family, "not built", _first_sentence(error))
    try:
        pairs = zip(compiled_logits(folder, prompts), expected, strict=True)
        errors = [
            np.nan_to_num(np.abs(ours - theirs).max() / theirs.std(), nan=np.inf) for ours, theirs in pairs
        ]
    except infc.InfcError as error:
        return Result(family, "refused", _first_sentence(error))
    except Exception as error:
        return Result(family, "wrong", f"{type(error).__name__}: {_first_sentence(error)}")
    return Result(family, "matches" if min(errors) <= TOLERANCE else "wrong", f"{min(errors):.4f}")


def _first_sentence(error: Exception) -> str:
    text = re.sub(r"^Unsupported op( in \w+)?: ", "", " ".join(str(error).split()))
    return text.partition(". ")[0][:200].replace("|", "/")


@click.command(help=__doc__)
@names_argument(causal_families())
@threads_option
def main(names: tuple[str, ...], threads: int) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    print(HEADING.format(version=transformers.__version__, tokens=CHUNK_ENDS[-1], tolerance=TOLERANCE))
    print_heading("Family | Outcome | Error, or cause")
    counts: Counter[str] = Counter()
    # A process for each family gives its memory back.
    with work_folder() as scratch, get_context("fork").Pool(threads, maxtasksperchild=1) as pool:
        for result in pool.imap(partial(examine, scratch), names):
            print_row(f"`{result.family}`", result.outcome, result.detail)
            counts[result.outcome] += 1
    built = len(names) - counts["not built"]
    print(
        f"\nOf {built} families that transformers can build small, {counts['matches']} match "
        f"({counts['matches'] / max(built, 1):.0%}), {counts['refused']} are refused and {counts['wrong']} are wrong."
    )
    raise SystemExit(1 if counts["wrong"] else 0)


if __name__ == "__main__":
    main()
