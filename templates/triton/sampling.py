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
from infc.templates.triton.configs import RowConfig, row_configs
from infc.templates.triton.jobs import Candidate, TritonJob, ranked_job

_LOADS = TuningShape(decodes=1), TuningShape(decodes=32)
_SHAPES = {"scan": (20, 3, 0), "choose": (90, 12, 3)}
"""Estimates for each launch: instructions for a logit, reductions over a program, and round trips at its end."""


@dataclass(frozen=True)
class SampleLayout:
    """How a row is split, and where the words of its scratch memory are. Its adjusted logits come first.

    It follows from the vocabulary alone, so the launches can be tuned apart and no choice changes a token.
    """

    tile: int
    parts: int
    thresholds: int = 8
    """The most that every part measures its mass above, for top-p without top-k."""

    @classmethod
    def of(cls, vocabulary: int) -> "SampleLayout":
        tile = min(2048, max(128, power_of_two(vocabulary) // 64))
        return cls(tile, -(-vocabulary // tile))

    @property
    def capacity(self) -> int:
        """Of the list for top-k. If more tokens belong in it, the row itself is searched."""
        return self.tile * -(-self.parts // 8)

    @property
    def listed(self) -> int:
        """The list's logits, then its tokens."""
        return self.tile * self.parts

    @property
    def peaks(self) -> int:
        return self.listed + 2 * self.capacity

    @property
    def winners(self) -> int:
        return self.peaks + 2 * self.parts

    @property
    def results(self) -> int:
        return self.winners + 2 * self.parts

    @property
    def bounds(self) -> int:
        return self.results + 4 * self.thresholds * self.parts

    @property
    def row_words(self) -> int:
        return round_up(self.bounds + self.parts, 32)


def sample_jobs(kernel: Sample, card: Card) -> Iterator[TritonJob]:
    layout = SampleLayout.of(kernel.vocabulary)
    grid, scratch = LaunchGrid(second=layout.parts), 4 * MAX_SEQUENCES * layout.row_words
    # With more than 8 logits to a thread, the code and its registers double.
    configs = [config for config in row_configs(layout.tile) if layout.tile <= 8 * 32 * config.warps]
    for part in _SHAPES:
        candidates = [
            Candidate(
                f"sample_{part}",
                config,
                grid,
                tuple(_work(part, config, load.rows * layout.parts) for load in _LOADS),
                scratch,
                2 * MAX_SEQUENCES,
                {"layout": layout},
            )
            for config in configs
        ]
        yield ranked_job(kernel, card, part, (1, MAX_SEQUENCES), _LOADS, candidates)


def _work(part: str, config: RowConfig, programs: int) -> LaunchCost:
    each, (instructions, reductions, trips) = config.tile_columns // (32 * config.warps), _SHAPES[part]
    return LaunchCost(
        programs=programs,
        turns=1,
        warps=config.warps,
        registers=32 + 4 * each,
        loaded_bytes=4 * config.tile_columns,
        instructions=100 + instructions * each + 40 * reductions,
        closing_trips=trips,
    )
