"""The speculation policy and its proposers on a fake clock, with answers that are known ahead.

A step takes what its machine's function says, which is unlike the cost model's prior. The host's time counts only
for a step that could not be prepared while the one before ran.
"""

import random
from array import array
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

from fake_engine import FakeEngine
from infc.artifact.step import SamplingMetadata
from infc.runtime.scheduling.cost_model import CostModel, ExpertCost
from infc.runtime.scheduling.scheduler import Scheduler
from infc.runtime.scheduling.sequence import Sequence
from infc.runtime.speculation.block_proposer import BlockProposer
from infc.runtime.speculation.draft_model_proposer import DraftModelProposer
from infc.runtime.speculation.ngram_proposer import NgramProposer
from infc.runtime.speculation.policy import SpeculationPolicy

VOCABULARY, PROMPT = 50_000, 40


class Machine(NamedTuple):
    seconds: Callable[[int], float]
    """Of a step with that many rows."""
    prior: tuple
    """The arguments of its `CostModel`."""


def _reached(rows):
    """The share of 128 experts that some rows reach, if each takes 8."""
    return 1 - (15 / 16) ** rows


MACHINES = {
    "processor": Machine(lambda rows: max(0.06 + 0.008 * rows, 0.0145 * rows), (0.08, 0.05, 1e-7, 8)),
    # Each class of tiles has its own time.
    "card": Machine(
        lambda rows: 0.004 * (1 + 0.15 * (rows > 1) + 0.5 * (rows > 16) + rows / 200), (0.003, 0.1, 1e-8, 64)
    ),
    "experts in RAM": Machine(
        lambda rows: 0.006 + 0.2 * _reached(rows) + 1e-4 * rows,
        (0.012, 0.1, 1e-8, 64, ExpertCost(1 / 16, 0.13)),
    ),
}


class Stream(Sequence):
    """Its samplings carry the token that the model will choose, for the fake drafter to see."""

    def sampling_at(self, position, drafts=()):
        return SamplingMetadata(key=(self.text[position], 0))

    unmasked_sampling_at = sampling_at


class FakeDrafter:
    """An executor whose steps take a tenth of the model's, and whose tokens are right with some chance."""

    step_tokens = 512

    def __init__(self, engine, accuracy, block_size):
        model = SimpleNamespace(max_context=4096, vocabulary=VOCABULARY, block_size=block_size, mask_token=0)
        self.engine, self.accuracy = engine, accuracy
        self.program = SimpleNamespace(model=model, borrowed=())

    def prepare(self, step):
        seconds, chance = self.engine.machine.seconds(len(step.tokens)) / 10, self.engine.random.random
        tokens = [each.key[0] + (chance() >= self.accuracy) for each in step.samplings]
        self.engine.clock += seconds + 1e-4
        return SimpleNamespace(submit=lambda: None, wait=lambda: tokens, stage_seconds=lambda: [seconds])


class SpeculatingEngine(FakeEngine):
    """`drafter` is "off", "ngram", "model" or "block". The last two come with n-grams, as under `auto`."""

    def __init__(self, machine, drafter, accuracy=0.0, seed=0):
        super().__init__(4096, checked=False, seed=seed)
        self.machine, self.costs, self.drafted = machine, CostModel(*machine.prior), 0
        own_costs, proposers = CostModel(machine.prior[0] / 10, *machine.prior[1:4]), [NgramProposer(None)]
        if drafter == "model":
            executor = FakeDrafter(self, accuracy, 0)
            proposers.append(
                DraftModelProposer(executor, own_costs, self.costs, self.kv_manager.pool, VOCABULARY)
            )
        elif drafter == "block":
            proposers.append(BlockProposer(FakeDrafter(self, accuracy, 8), own_costs))
        self.policy = SpeculationPolicy(proposers, self.costs)
        self.scheduler = Scheduler(
            self.kv_manager, self.costs, self.limits, None if drafter == "off" else self.policy
        )

    def answer(self, texts):
        """The seconds from each text's first new token to its last. They all start together."""
        streams = [Stream(array("i", text[:PROMPT]), len(text)) for text in texts]
        for stream, text in zip(streams, texts, strict=True):
            stream.text, self.token_times[stream] = text, []
            self.kv_manager.add(stream)
        self.open.update(streams)
        self.run_out()
        return [self.token_times[each][-1] - self.token_times[each][0] for each in streams]

    def step(self):
        if not self.in_flight and (output := self.scheduler.schedule()):
            self.clock += 2e-4 + 3e-5 * len(output.chunks)
            self.policy.fill(output.drafting, lambda handle: handle.wait())
            self.in_flight.append(output)
        if not self.in_flight:
            return False
        output = self.in_flight.popleft()
        self.in_flight.extend(filter(None, [self.scheduler.schedule(after=output)]))
        self.update(output)
        return True

    def update(self, output):
        self.clock += (seconds := self.machine.seconds(output.shape.rows))
        for chunk in output.chunks:
            stream, drafts, accepted = chunk.sequence, chunk.draft.tokens, 0
            if chunk.generates:
                while accepted < len(drafts) and drafts[accepted] == stream.text[chunk.end + accepted]:
                    accepted += 1
                stream.tokens.extend(stream.text[chunk.end : chunk.end + accepted + 1])
                self.token_times[stream].append(self.clock)
            if drafts:
                self.drafted += len(drafts)
                self.policy.observe(chunk, accepted)
            if len(stream.tokens) == stream.max_length:
                self.leave(stream)
                self.policy.release(stream)
            self.kv_manager.complete(chunk, accepted)
        if self.costs.should_measure(output.shape):
            self.costs.observe(output.shape, seconds * self.random.uniform(0.95, 1.05))


def fresh(generator, length):
    return [generator.randrange(VOCABULARY - 1) for _ in range(length)]


def few_words(generator, length):
    """Every few tokens have been seen before, and the next is one of three."""
    return [generator.randrange(3) for _ in range(length)]


def broken_copies(generator, length):
    """It copies its prompt just long enough for a match, and then goes elsewhere."""
    text = fresh(generator, PROMPT)
    while len(text) < length:
        first = generator.randrange(PROMPT - 8)
        text += [*text[first : first + generator.choice((2, 4, 8))], *fresh(generator, 1)]
    return text[:length]


def copies(generator, length):
    return (fresh(generator, PROMPT - 1) * length)[:length]


class Speedup(NamedTuple):
    of_slowest: float
    """By the time of each batch's slowest stream."""
    of_all: float
    """By the sum of all streams' times."""


def speedup(machine, drafter, text, streams, accuracy=0.0, length=32, batches=8, seed=0):
    """How many times as fast as with no speculation some batches are, from a cold start."""
    generator, totals = random.Random(seed), []
    work = [[text(generator, PROMPT + length) for _ in range(streams)] for _ in range(batches)]
    for engine in SpeculatingEngine(machine, "off"), SpeculatingEngine(machine, drafter, accuracy, seed):
        times = list(map(engine.answer, work))
        totals.append((sum(map(max, times)), sum(map(sum, times))))
    return Speedup(*(off / auto for off, auto in zip(*totals, strict=True)))
