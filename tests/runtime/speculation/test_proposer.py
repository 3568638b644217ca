"""A proposer that the engine has never heard of, which drafts a whole block in one pass."""

import pytest

import infc
import support
from infc.runtime.scheduling.sequence import Draft
from infc.runtime.speculation.proposer import DraftCost, max_draft_length

FIELDS = {"prompt": [1, 2, 3], "max_tokens": 41, "temperature": 1.0, "seed": 0, "ignore_eos": True}


class BlockProposer:
    """It knows the answer, and gets the fourth token of each block wrong."""

    def __init__(self, answer, seconds):
        self.answer, self.seconds, self.accepted, self.released = answer, seconds, [], 0

    def offer(self, batch, min_chance):
        return {each: [1.0] * min(5, max_draft_length(each)) for each in batch.sequences}

    def cost(self, sequences):
        return DraftCost(self.seconds, 0)

    def propose(self, lengths, batch):
        return {each: Draft([0] * length, self) for each, length in lengths.items()}

    def fill(self, chunks, wait):
        for chunk in chunks:
            block = self.answer[chunk.end - chunk.sequence.prompt_length :][: len(chunk.draft.tokens)]
            chunk.draft.tokens[:] = [
                (token + (at == 3)) % support.VOCABULARY for at, token in enumerate(block)
            ]

    def observe(self, chunk, accepted):
        self.accepted.append(accepted)

    def release(self, sequence):
        self.released += 1


@pytest.mark.parametrize(("seconds", "accepted"), [(0, [3] * 10), (10, [])])
def test_a_new_proposer_drafts_when_its_cost_pays_and_hears_what_was_accepted(
    cpu_artifact, monkeypatch, seconds, accepted
):
    [expected] = support.alone(cpu_artifact, [FIELDS])
    proposer = BlockProposer(expected.token_ids, seconds)
    monkeypatch.setattr("infc.runtime.core.builder.NgramProposer", lambda corpus: proposer)
    # Every step is taken to last a second, so that the clock decides nothing.
    monkeypatch.setattr("infc.runtime.scheduling.cost_model.CostModel.seconds", lambda *arguments: 1.0)
    monkeypatch.setattr("infc.runtime.scheduling.cost_model.CostModel.observe", lambda *arguments: None)
    with infc.Engine(cpu_artifact) as engine:
        answer = engine.generate(**FIELDS)
    assert answer.token_ids == expected.token_ids
    assert (proposer.accepted, proposer.released) == (accepted, 1)
    assert answer.usage.accepted_tokens == sum(accepted)
