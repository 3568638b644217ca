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
from infc.selftest.fixtures.artifacts import loaded
from infc.selftest.tasks import Check, TaskContext
from infc.tokenizer.codec import TextCodec

CONTEXT = 256
_PROMPT, _TOKENS, _DECODED, _LIKELIEST = "The history of the printing press begins in", 140, 16, 8
_OVER_THE_CPU, _ROUNDING = 1.5, 0.02
"""Quantised weights make most of the error, so a card may be only a little further from transformers than the CPU."""
_CLEAR_LEAD = 6
"""A token that leads by this many times the allowed error must be chosen."""


class KnownAnswer(FrozenModel):
    prompt: list[int]
    likeliest: list[list[int]]
    """For each position of the answer. The first is its token."""
    logprobs: list[list[float]]
    cpu_errors: dict[str, float]
    """Of the same artifact, for each way to read the tokens."""

    @property
    def tokens(self) -> list[int]:
        return [ranked[0] for ranked in self.likeliest]

    @property
    def ways(self) -> dict[str, list[int]]:
        """The lengths of their steps."""
        return {
            "decoded": [len(self.prompt)] + [1] * (_DECODED - 1),
            "as one prompt": [len(self.prompt) + _TOKENS - 1],
        }

    def run(self, pipeline: LocalExecutor, lengths: list[int]) -> tuple[float, list[int]]:
        """Given transformers' tokens so far: the mean error of the logprobs, and each next token."""
        tokens, rows, chosen = np.array(self.prompt + self.tokens, np.int32), [], []
        pages = np.arange(pages_for(len(tokens)), dtype=np.int32)
        for end, length in zip(accumulate(lengths), lengths, strict=True):
            earlier = [SamplingMetadata()] * min(length - 1, end - len(self.prompt))
            chosen += pipeline.run(
                Step((Chunk(tokens[end - length : end], end - length, pages, SamplingMetadata(), earlier),))
            )
            rows += [pipeline.logits(row).astype(np.float64) for row in range(len(earlier) + 1)]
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
    with closing(load_executor(Artifact(artifact), device="cpu", max_batch=1)) as pipeline:
        errors = {way: answer.run(pipeline, lengths)[0] for way, lengths in answer.ways.items()}
    answer_file(artifact).write_text(answer.model_copy(update={"cpu_errors": errors}).model_dump_json())


def check(place: TaskContext) -> Iterator[Check]:
    artifact = Artifact(place.artifact)
    answer = KnownAnswer.model_validate_json(answer_file(artifact.path).read_bytes())
    with loaded(place, artifact, max_batch=1) as pipeline:
        for way, lengths in answer.ways.items():
            (error, chosen), cpu = answer.run(pipeline, lengths), answer.cpu_errors[way]
            allowed = _OVER_THE_CPU * cpu + _ROUNDING
            failures = (
                []
                if error <= allowed
                else [f"the logprobs are off by {error:.3f}, and {allowed:.3f} is allowed"]
            )
            pairs = list(zip(chosen, answer.tokens, answer.logprobs, strict=False))
            failures += [
                f"token {index + 1} is {own}, not {wanted}"
                for index, (own, wanted, (first, second, *_)) in enumerate(pairs)
                if own != wanted and first - second > _CLEAR_LEAD * allowed
            ]
            text = TextCodec(artifact).decode([max(0, token) for token in chosen[:_DECODED]])
            summary = (
                f"{sum(own == wanted for own, wanted, _ in pairs)} of {len(pairs)} tokens are transformers', "
                f"logprobs off by {error:.3f} (the CPU's by {cpu:.3f}): {text!r}"
            )
            yield Check(f"{artifact.manifest.model.name}, {way}", 1 + len(pairs), summary, tuple(failures))
