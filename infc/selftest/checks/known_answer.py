"""A real model's known answer: transformers' greedy tokens and likeliest logprobs, kept beside its artifact."""

from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate
from pathlib import Path

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.files.records import FrozenModel
from infc.formats.kv_cache import pages_for
from infc.runtime.executor.local import LocalExecutor
from infc.runtime.loading.loader import load_executor
from infc.selftest.fixtures.artifacts import open_executor
from infc.selftest.tasks import CheckSummary, TaskContext
from infc.tokenizer.codec import TextCodec

CONTEXT = 256
_PROMPT, _TOKENS, _DECODED, _LIKELIEST = "The history of the printing press begins in", 140, 16, 8
_MAX_ERROR_RATIO, _ROUNDING = 1.5, 0.02
"""Quantised weights make most of the error, so a card may be only a little further from transformers than the CPU."""
_DECISIVE_MARGIN = 6
"""A token that leads by this many times the allowed error must be chosen."""


class KnownAnswer(FrozenModel):
    """What transformers answers to a prompt."""

    prompt: list[int]
    likeliest: list[list[int]]
    """The likeliest tokens at each position of the answer. The first of them was chosen."""
    logprobs: list[list[float]]
    cpu_errors: dict[str, float]
    """The same artifact's error on the CPU, for each key of `step_lengths`."""

    @property
    def tokens(self) -> list[int]:
        return [ranked[0] for ranked in self.likeliest]

    @property
    def step_lengths(self) -> dict[str, list[int]]:
        """The tokens in each step, for a run that decodes and for one that only prefills."""
        return {
            "decoded": [len(self.prompt)] + [1] * (_DECODED - 1),
            "as one prompt": [len(self.prompt) + _TOKENS - 1],
        }

    def run(self, executor: LocalExecutor, lengths: list[int]) -> tuple[float, list[int]]:
        """Feeds transformers' tokens, and returns the mean error of the logprobs and the token chosen after each."""
        tokens, rows, chosen = np.array(self.prompt + self.tokens, np.int32), [], []
        pages = np.arange(pages_for(len(tokens)), dtype=np.int32)
        for end, length in zip(accumulate(lengths), lengths, strict=True):
            earlier = [SamplingMetadata()] * min(length - 1, end - len(self.prompt))
            chunk = Chunk(tokens[end - length : end], end - length, pages, SamplingMetadata(), earlier)
            chosen += executor.run(Step((chunk,)))
            rows += [executor.logits(row).astype(np.float64) for row in range(len(earlier) + 1)]
        own = [
            row[ranked] - np.logaddexp.reduce(row) for row, ranked in zip(rows, self.likeliest, strict=False)
        ]
        return float(np.abs(np.array(own) - self.logprobs[: len(own)]).mean()), chosen


def answer_file(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + ".json")


def write_answer(name: str, artifact: Path) -> None:
    import torch
    import transformers

    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(_PROMPT)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens, ranked = list(prompt), []
    with torch.inference_mode():
        for _ in range(_TOKENS):
            logits = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits[0, -1]
            ranked.append(logits.log_softmax(0).topk(_LIKELIEST))
            tokens.append(int(ranked[-1].indices[0]))
    answer = KnownAnswer(
        prompt=prompt,
        likeliest=[each.indices.tolist() for each in ranked],
        logprobs=[each.values.tolist() for each in ranked],
        cpu_errors={},
    )
    with closing(load_executor(Artifact(artifact), device="cpu", max_batch=1)) as executor:
        errors = {mode: answer.run(executor, lengths)[0] for mode, lengths in answer.step_lengths.items()}
    answer_file(artifact).write_text(answer.model_copy(update={"cpu_errors": errors}).model_dump_json())


def check(ctx: TaskContext) -> Iterator[CheckSummary]:
    artifact = Artifact(ctx.artifact)
    answer = KnownAnswer.model_validate_json(answer_file(artifact.path).read_bytes())
    with open_executor(ctx, artifact, max_batch=1) as executor:
        for mode, lengths in answer.step_lengths.items():
            (error, chosen), cpu = answer.run(executor, lengths), answer.cpu_errors[mode]
            allowed = _MAX_ERROR_RATIO * cpu + _ROUNDING
            failures = []
            if not error <= allowed:
                failures.append(f"the logprobs are off by {error:.3f}, and {allowed:.3f} is allowed")
            pairs = list(zip(chosen, answer.tokens, answer.logprobs, strict=False))
            failures += [
                f"token {index + 1} is {own}, not {wanted}"
                for index, (own, wanted, (first, second, *_)) in enumerate(pairs)
                if own != wanted and first - second > _DECISIVE_MARGIN * allowed
            ]
            text = TextCodec(artifact).decode([max(0, token) for token in chosen[:_DECODED]])
            summary = (
                f"{sum(own == wanted for own, wanted, _ in pairs)} of {len(pairs)} tokens are transformers', "
                f"logprobs off by {error:.3f} (the CPU's by {cpu:.3f}): {text!r}"
            )
            subject = f"{artifact.manifest.model.name}, {mode}"
            yield CheckSummary(subject, 1 + len(pairs), summary, tuple(failures))
