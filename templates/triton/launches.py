"""For each kernel, the launches that carry it out on a card, with their grids, scratch and candidates."""

from collections.abc import Iterator

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_STEP_TOKENS
from infc.targets.cuda.card import Card
from infc.templates.jobs import TuningShape
from infc.templates.kernels import (
    Attention,
    Convolution,
    Delta,
    Embedding,
    Kernel,
    Linear,
    Recall,
    Rows,
    Sample,
)
from infc.templates.triton import configs as spaces
from infc.templates.triton import printer
from infc.templates.triton.attention.launches import attention_jobs
from infc.templates.triton.configs import FEW_TOKENS
from infc.templates.triton.jobs import Candidate, TritonJob, ranked_job, row_job
from infc.templates.triton.matmul.launches import linear_jobs
from infc.templates.triton.recurrent import programs_of, recurrent_configs, recurrent_work
from infc.templates.triton.sampling import sample_jobs


def jobs_for(
    kernel: Kernel, card: Card, deterministic: bool = False, activation_bits: int = 16
) -> Iterator[TritonJob]:
    """In launch order. A step runs those whose range holds its rows.

    Tile shapes decide the order of sums, so a deterministic kernel has one cubin for every step.
    """
    match kernel:
        case Linear():
            yield from linear_jobs(kernel, card, deterministic, activation_bits)
        case Attention():
            if kernel.outputs:
                # With few tokens, attention does the row ops itself.
                yield _rows_job(kernel, card, "rows", 1 if deterministic else FEW_TOKENS + 1)
            yield from attention_jobs(kernel, card, deterministic)
        case Rows():
            yield _rows_job(kernel, card)
        case Embedding():
            yield row_job(
                kernel,
                card,
                "embedding",
                "",
                spaces.row_configs(512),
                LaunchGrid(second=-(-kernel.columns // 512)),
            )
        case Recall():
            yield row_job(
                kernel,
                card,
                "recall",
                "",
                spaces.row_configs(512),
                LaunchGrid(second=-(-kernel.width // 512)),
            )
        case Convolution() | Delta():
            yield from _recurrent_jobs(kernel, card, deterministic)
        case Sample():
            yield from sample_jobs(kernel, card)


def _rows_job(kernel: Rows | Attention, card: Card, part: str = "", least: int = 1) -> TritonJob:
    shares = list(map(printer.partition_of, kernel.outputs))
    grid = LaunchGrid(second=len(shares), third=max(share.parts for share in shares))
    configs = spaces.row_configs(max(share.size for share in shares))
    return row_job(kernel, card, "rows", part, configs, grid, least=least, shares=shares)


def _recurrent_jobs(kernel: Convolution | Delta, card: Card, deterministic: bool) -> Iterator[TritonJob]:
    """A program's tokens come one after another. Only the delta rule's tiles of them change the order of its sums."""
    decodes, prompt, every = (
        (TuningShape(decodes=1), TuningShape(decodes=FEW_TOKENS)),
        TuningShape(prompt=512, context=512),
        (1, MAX_STEP_TOKENS),
    )
    classes: dict[str, tuple[tuple[int, int], tuple[TuningShape, ...]]] = {"": (every, (*decodes, prompt))}
    if isinstance(kernel, Delta) and not deterministic:
        classes = {"tokens": (every, decodes), "prompts": ((FEW_TOKENS + 1, MAX_STEP_TOKENS), (prompt,))}
    for part, (rows, loads) in classes.items():
        template = "delta_tiles" if part == "prompts" else type(kernel).__name__.lower()
        candidates, parameters = [], {"longest": FEW_TOKENS if part else 0}
        for config in recurrent_configs(kernel, tiled=part == "prompts"):
            grid = LaunchGrid(
                rows_per_program=0, program_per_sequence=True, second=programs_of(kernel, config)
            )
            works = tuple(recurrent_work(kernel, config, load) for load in loads)
            candidates.append(Candidate(template, config, grid, works, 0, 0, parameters))
        yield ranked_job(kernel, card, part, rows, loads, candidates)
