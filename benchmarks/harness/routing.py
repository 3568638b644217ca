"""Records which experts a real model chooses, and replays that trace through the policies of a cache."""

import heapq
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np

import infc
from infc.runtime.executor.experts.policy import ExpertPolicy, Move

Trace = Sequence[np.ndarray]
"""For each step, how many of its rows chose each [layer, expert]."""


def record(model: str, artifact: Path, questions: Sequence[str], length: int) -> list[np.ndarray]:
    """infc answers each question in turn, and transformers routes the same tokens. A prompt is one step."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": question}] for question in questions]
    texts = (
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats
    )
    prompts = [tokenizer.encode(str(text)) for text in texts]
    with infc.Engine(artifact) as engine:
        fields = {"max_tokens": length, "temperature": 0.7, "seed": 0}
        answers = list(engine.generate_batch([{"prompt": prompt, **fields} for prompt in prompts]))
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    topk, steps, chosen = torch.Tensor.topk, [], list[np.ndarray]()

    def watched(scores: torch.Tensor, *arguments: int, **options: int) -> object:
        found = topk(scores, *arguments, **options)
        chosen.append(np.zeros(scores.shape, np.int16))
        np.put_along_axis(chosen[-1], found[1].numpy(), 1, -1)
        return found

    for prompt, answer in zip(prompts, answers, strict=True):
        if isinstance(answer, Exception):
            raise answer
        chosen.clear()
        with (
            torch.no_grad(),
            patch.object(torch.Tensor, "topk", watched),
            patch.object(torch, "topk", watched),
        ):
            reference.model(torch.tensor([prompt + list(answer.token_ids[:-1])]), use_cache=False)
        by_token = np.stack(chosen, 1)
        steps += [by_token[: len(prompt)].sum(0, np.int16), *by_token[len(prompt) :]]
    return steps


def uses(trace: Trace) -> int:
    """An expert counts once for each step that chose it, as it is read once."""
    return sum(map(np.count_nonzero, trace))


def whole_layers(trace: Trace, slots: int) -> int:
    """The misses of a card that holds whole layers."""
    return uses([step[slots // step.shape[1] :] for step in trace])


def best_fixed(trace: Trace, slots: int) -> int:
    """The misses of the best set that never changes, chosen with hindsight."""
    counts = np.sort(sum((step > 0).ravel().astype(int) for step in trace))
    return int(counts[: len(counts) - slots].sum())


def replay(trace: Trace, slots: int, choices: int) -> tuple[int, int]:
    """The misses and moves of infc's policy, from a cold start. What a step decides arrives during the next one."""
    policy, misses, moved = ExpertPolicy(np.ones(trace[0].shape, bool), slots), 0, 0
    policy.enter(policy.choose())
    moves: list[Move] = []
    for step in trace:
        misses += int(np.count_nonzero(step.ravel()[policy.slot_of < 0]))
        policy.enter(moves)
        policy.release()
        policy.observe(step.ravel(), int(step[0].sum()) // choices)
        moved += len(moves := policy.choose())
    return misses, moved


def belady(trace: Trace, slots: int) -> tuple[int, int]:
    """The fewest misses of any cache that takes in only what it has missed, and the moves. It knows the future."""
    accesses = np.concatenate([np.flatnonzero(step) for step in trace]).tolist()
    next_use, seen = [0] * len(accesses), dict[int, int]()
    for time in reversed(range(len(accesses))):
        next_use[time], seen[accesses[time]] = seen.get(accesses[time], len(accesses) + time), time
    held, latest, misses, moves = set[int](), list[tuple[int, int]](), 0, 0
    for expert, due in zip(accesses, next_use, strict=True):
        is_miss = expert not in held
        held.add(expert)
        heapq.heappush(latest, (-due, expert))
        if len(held) > slots:
            held.remove(heapq.heappop(latest)[1])
        misses, moves = misses + is_miss, moves + (is_miss and expert in held)
    return misses, moves
