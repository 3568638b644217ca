"""From logits to perplexity, KL divergence and top-1 agreement, one row at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from infc.utils.progress import Progress, silent


@dataclass(frozen=True)
class EvalMetrics:
    """An `_error` is a standard error. The fields that start as None need a reference."""

    context: int
    chunks: int
    scored_tokens: int
    perplexity: float
    perplexity_error: float
    reference_perplexity: float | None = None
    perplexity_ratio: float | None = None
    kl: float | None = None
    """The mean of KL(reference || artifact), in nats."""
    kl_error: float | None = None
    kl_p99: float | None = None
    kl_max: float | None = None
    top1: float | None = None
    """The share of positions at which the two favour the same token."""


def scored_tokens(chunks: np.ndarray) -> np.ndarray:
    """What each row of logits should have predicted: the second half of each chunk, whose first is context."""
    return chunks[:, chunks.shape[1] // 2 + 1 :].ravel()


@np.errstate(all="ignore")
def measure(
    chunks: np.ndarray,
    logits: Iterable[np.ndarray],
    reference: Iterable[np.ndarray] | None = None,
    progress: Progress = silent,
) -> EvalMetrics:
    """Both give a row for each of `scored_tokens(chunks)`. A row with NaN makes the figures NaN."""
    targets, others = scored_tokens(chunks), None if reference is None else iter(reference)
    losses, reference_losses, divergences, agreements = np.zeros((4, len(targets)))
    for index, (target, row) in enumerate(zip(targets, logits, strict=True)):
        ours = _log_softmax(row)
        losses[index] = -ours[target]
        if others:
            theirs = _log_softmax(next(others))
            reference_losses[index] = -theirs[target]
            # One tokenizer's models are padded to different widths, with tokens that are never chosen.
            if len(ours) != len(theirs):
                ours, theirs = _log_softmax(ours[: len(theirs)]), _log_softmax(theirs[: len(ours)])
            divergences[index] = np.maximum(np.sum(np.exp(theirs) * (theirs - ours)), 0)
            agreements[index] = ours.argmax() == theirs.argmax()
        progress("Scoring the text", index + 1, len(targets))

    perplexity = float(np.exp(losses.mean()))
    own = chunks.shape[1], len(chunks), len(targets), perplexity, perplexity * _standard_error(losses)
    if others is None:
        return EvalMetrics(*own)
    return EvalMetrics(
        *own,
        reference_perplexity=float(np.exp(reference_losses.mean())),
        perplexity_ratio=float(np.exp(losses.mean() - reference_losses.mean())),
        kl=float(divergences.mean()),
        kl_error=_standard_error(divergences),
        kl_p99=float(np.percentile(divergences, 99)),
        kl_max=float(divergences.max()),
        top1=float(agreements.mean()),
    )


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def _standard_error(samples: np.ndarray) -> float:
    return float(np.sqrt(samples.var() / max(1, len(samples) - 1)))
