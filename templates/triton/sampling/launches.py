"""The two launches that choose tokens on a card. Each splits a row of logits over many programs."""

from collections.abc import Iterator
from dataclasses import dataclass

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_SEQUENCES
from infc.formats.weights import round_up
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import LaunchCost
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Sample
from infc.templates.render import power_of_two
from infc.templates.triton.jobs import Candidate, TritonJob, ranked_job
from infc.templates.triton.rows import RowConfig, row_configs

_SHAPES = TuningShape(decodes=1), TuningShape(decodes=32)
_ESTIMATES = {"scan": (20, 3, 0), "choose": (90, 12, 3)}
"""For each launch: the instructions for a logit, the reductions over a program, and the round trips at its end."""


class SampleLayout:
    """How a row is split, and where the words of its scratch memory are.

    It follows from the vocabulary alone, so the launches can be tuned apart and no choice changes a token.
    """

    thresholds = 8
    """The most that every part measures its mass above, for top-p without top-k."""

    def __init__(self, vocabulary: int) -> None:
        self.tile = min(2048, max(128, power_of_two(vocabulary) // 64))
        self.parts = -(-vocabulary // self.tile)
        self.capacity = self.tile * -(-self.parts // 8)
        """The length of the list for top-k. If more tokens belong in it, the row itself is searched."""
        # The adjusted logits come first, then the list's logits and its tokens, then what each part reports.
        self.listed = self.tile * self.parts
        self.peaks = self.listed + 2 * self.capacity
        self.winners = self.peaks + 2 * self.parts
        self.results = self.winners + 2 * self.parts
        self.bounds = self.results + 4 * self.thresholds * self.parts
        self.row_words = round_up(self.bounds + self.parts, 32)


@dataclass
class SampleCandidate(Candidate):
    config: RowConfig
    part: str
    layout: SampleLayout

    def __post_init__(self) -> None:
        self.template = f"sampling/{self.part}"
        self.grid = LaunchGrid(second=self.layout.parts)
        self.counters = 2 * MAX_SEQUENCES
        self.scratch_bytes = 4 * MAX_SEQUENCES * self.layout.row_words

    def cost(self, shape: TuningShape) -> LaunchCost:
        each = self.layout.tile // self.config.threads
        instructions, reductions, trips = _ESTIMATES[self.part]
        return LaunchCost(
            programs=shape.rows * self.layout.parts,
            turns=1,
            warps=self.config.warps,
            registers=32 + 4 * each,
            loaded_bytes=4 * self.layout.tile,
            instructions=100 + instructions * each + 40 * reductions,
            closing_trips=trips,
        )


def sample_jobs(kernel: Sample, card: Card) -> Iterator[TritonJob]:
    layout = SampleLayout(kernel.vocabulary)
    # With more than 8 logits to a thread, the code and its registers double.
    configs = [config for config in row_configs(layout.tile) if layout.tile <= 8 * config.threads]
    for part in _ESTIMATES:
        candidates = [SampleCandidate(kernel, card, config, part, layout) for config in configs]
        yield ranked_job(kernel, card, part, (1, MAX_SEQUENCES), _SHAPES, candidates)
