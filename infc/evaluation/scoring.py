"""`infc.evaluate`: scores an artifact on a text, alone or beside a reference."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.step import MAX_SEQUENCES, Chunk, SamplingMetadata, Step
from infc.errors import InfcError, WeightsChanged
from infc.evaluation.metrics import EvalMetrics, measure
from infc.evaluation.text import MIN_CONTEXT, read_chunks, tokenizer_of
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.runtime.config import MAX_THREADS, PathLike
from infc.runtime.devices.registry import Driver, parse_device
from infc.runtime.executor.local import LocalExecutor
from infc.runtime.loading.loader import load_executor
from infc.runtime.loading.migration import open_artifact
from infc.tokenizer.codec import same_tokens
from infc.utils.progress import Progress, silent

DEFAULT_CONTEXT = 512


def evaluate(
    artifact: PathLike,
    text: PathLike,
    *,
    reference: PathLike | None = None,
    context: int | None = None,
    chunks: int | None = None,
    device: str = "auto",
    reference_device: str | None = None,
    threads: int | None = None,
    weights_from: PathLike | Sequence[PathLike] = (),
    driver: Driver | None = None,
    progress: Progress = silent,
) -> EvalMetrics:
    """Score the file `text`. The arguments are the options of `infc eval`, and `driver` is as for `Engine`."""
    devices = parse_device(device), parse_device(reference_device or device)
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InfcError(f"--threads must be between 1 and {MAX_THREADS}, not {threads}.")
    places = [weights_from] if isinstance(weights_from, str | os.PathLike) else weights_from
    opened = open_artifacts(filter(None, (artifact, reference)), places, progress)
    tokens = chunks_for(opened, Path(text), context, chunks)
    with ExitStack() as loaded:
        ours, *theirs = (
            loaded.enter_context(
                predictions(each, tokens, device=where, driver=driver, threads=threads, progress=progress)
            )
            for each, where in zip(opened, devices, strict=False)
        )
        return measure(tokens, ours, theirs[0] if theirs else None, progress)


def open_artifacts(
    paths: Iterable[PathLike], weights_from: Sequence[PathLike], progress: Progress = silent
) -> list[Artifact]:
    """`weights_from` goes to those with linked weights. With none, it is a mistake."""
    opened = [open_artifact(path, (), progress) for path in paths]
    linked = [each for each in opened if each.manifest.links] or opened
    return [
        open_artifact(each.path, weights_from) if weights_from and each in linked else each for each in opened
    ]


def chunks_for(
    artifacts: Sequence[Artifact], text: Path, context: int | None, max_chunks: int | None
) -> np.ndarray:
    """The text in the first artifact's tokens, which the others must share."""
    shortest = min(artifacts, key=lambda each: each.manifest.model.max_context)
    limit, (first, *others) = shortest.manifest.model.max_context, artifacts
    context = min(DEFAULT_CONTEXT, limit) if context is None else context
    if not MIN_CONTEXT <= context <= limit:
        raise InfcError(
            f"--context must be between {MIN_CONTEXT} and {limit:,}, the context of {shortest.path}, "
            f"not {context:,}."
        )
    if max_chunks is not None and max_chunks < 1:
        raise InfcError(f"--chunks must be at least 1, not {max_chunks}.")
    if (tokenizer := tokenizer_of(first)) is None:
        raise InfcError(f"{first.path} has no tokenizer, so it cannot read a text. Compile a model with one.")
    for other in others:
        same_width = first.manifest.model.vocabulary == other.manifest.model.vocabulary
        if not (same_tokens(tokenizer, its) if (its := tokenizer_of(other)) else same_width):
            raise InfcError(
                f"{other.path} has other tokens than {first.path}, so their predictions do not compare. "
                "Give --reference the same model in a wider format."
            )
    return read_chunks(text, tokenizer, context, max_chunks)


@contextmanager
def predictions(artifact: Artifact, chunks: np.ndarray, **placement: Any) -> Iterator[Iterator[np.ndarray]]:
    """A row of logits for each scored token, good until the next is taken. `placement` is for `load_executor`."""
    context, vocabulary = chunks.shape[1], artifact.manifest.model.vocabulary
    if chunks.max() >= vocabulary:
        raise InfcError(
            f"The text has the token {chunks.max()}, and the ids of {artifact.path} end at {vocabulary - 1}. "
            "Compile the model with its own tokenizer."
        )
    with closing(load_executor(artifact, max_batch=1, context=context, **placement)) as executor:
        if (held := executor.pages * PAGE_TOKENS) < context:
            raise InfcError(f"The memory left for {artifact.path} holds {held:,} tokens. Lower --context.")
        yield chain.from_iterable(map(partial(_checked_rows, executor), chunks))


def _checked_rows(executor: LocalExecutor, tokens: np.ndarray) -> Iterator[np.ndarray]:
    """A chunk starts again if a weight file is touched meanwhile, and is still right."""
    given = 0
    while True:
        try:
            for row in islice(_rows(executor, tokens), given, None):
                given += 1
                yield row
            return
        except WeightsChanged:
            executor.check_weights()


def _rows(executor: LocalExecutor, tokens: np.ndarray) -> Iterator[np.ndarray]:
    half, last, greedy = len(tokens) // 2, len(tokens) - 1, SamplingMetadata()
    pages = np.arange(pages_for(len(tokens)), dtype=np.int32)
    step_tokens = executor.step_tokens
    starts = *range(0, half, step_tokens), *range(half, last, min(step_tokens, MAX_SEQUENCES))
    for first, end in pairwise((*starts, last)):
        chunk, wanted = Chunk(tokens[first:end], first, pages), range(end - first if first >= half else 0)
        if wanted:
            chunk = chunk._replace(sampling=greedy, earlier=[greedy] * (len(wanted) - 1))
        handle = executor.prepare(Step((chunk,)), wanted)
        handle.submit()
        handle.wait()
        yield from handle.logits().values()
