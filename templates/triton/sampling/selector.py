"""The launches of a block drafter's selector: one lists each row's candidates, and one chooses among them."""

from dataclasses import dataclass, replace

from infc.artifact.schema.kernels import LaunchGrid
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import LaunchCost
from infc.templates.jobs import TuningShape
from infc.templates.kernels import ChoosePath, TopTokens
from infc.templates.render import power_of_two
from infc.templates.triton.jobs import TritonJob
from infc.templates.triton.rows import RowCandidate, row_configs, row_job

_MAX_LANES, _MAX_DEPTH = 4096, 4


@dataclass
class TopTokensCandidate(RowCandidate):
    """One program reads a whole row, and then only the lane of each token that it lists."""

    kernel: TopTokens

    def __post_init__(self) -> None:
        self.template, self.grid = "sampling/top_tokens", LaunchGrid()
        self.lanes = self.config.tile_columns
        self.lane_tokens = power_of_two(-(-self.kernel.vocabulary // self.lanes))
        self.depth = min(_MAX_DEPTH, self.lane_tokens)
        """The tokens of each lane that are loaded at once."""

    def cost(self, shape: TuningShape) -> LaunchCost:
        return replace(super().cost(shape), turns=self.lane_tokens / self.depth + self.kernel.count)


@dataclass
class ChoosePathCandidate(RowCandidate):
    def __post_init__(self) -> None:
        self.template, self.grid = "sampling/choose_path", LaunchGrid()


def top_tokens_job(kernel: TopTokens, card: Card) -> TritonJob:
    lanes = min(_MAX_LANES, max(128, power_of_two(kernel.vocabulary) // _MAX_DEPTH))
    # A lane takes two registers, and each of its loads one more.
    configs = [config for config in row_configs(lanes) if lanes <= 8 * config.threads <= 4096]
    return row_job([TopTokensCandidate(kernel, card, config) for config in configs])


def choose_path_job(kernel: ChoosePath, card: Card) -> TritonJob:
    configs = row_configs(power_of_two(kernel.count) * power_of_two(kernel.rank))
    return row_job([ChoosePathCandidate(kernel, card, config) for config in configs])
