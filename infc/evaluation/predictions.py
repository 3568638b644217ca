"""An artifact's logits at the positions that are scored: the second half of each chunk, whose first is context."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.step import MAX_SEQUENCES, Chunk, SamplingMetadata, Step
from infc.errors import InfcError, WeightsChanged
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.runtime.executor.local import LocalExecutor
from infc.runtime.loading.loader import load_executor


def scored_tokens(chunks: np.ndarray) -> np.ndarray:
    """What each row of logits should have predicted."""
    return chunks[:, chunks.shape[1] // 2 + 1 :].ravel()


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
