"""The launches that send rows to a stage's other devices, and that wait for theirs."""

from dataclasses import dataclass

from infc.artifact.schema.kernels import LaunchGrid
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import LaunchCost
from infc.templates.exchange import Exchange, Send
from infc.templates.jobs import TuningShape
from infc.templates.triton.jobs import TritonJob
from infc.templates.triton.rows import RowCandidate, row_configs, row_job


@dataclass
class ExchangeCandidate(RowCandidate):
    """A fixed number of programs take the cells in turn."""

    kernel: Exchange

    def __post_init__(self) -> None:
        self.template, units = self.kernel.kind, self.card.multiprocessors
        # Programs that wait leave half of the card empty, where the sender can run if both are on one card.
        programs = 2 * units if isinstance(self.kernel, Send) else max(1, units // 2)
        self.grid = LaunchGrid(rows_per_program=0, programs=programs)

    def cost(self, shape: TuningShape) -> LaunchCost:
        config, cells = self.config, shape.rows * self.kernel.layout.cells
        each = len(self.kernel.parts) * config.tile_columns / config.threads
        return LaunchCost(
            programs=min(cells, self.grid.programs),
            turns=-(-cells // self.grid.programs),
            warps=config.warps,
            registers=min(64, 24 + int(each)),
            loaded_bytes=4 * config.tile_columns * (1 + len(self.kernel.parts)),
            instructions=60 + 3 * each,
        )


def exchange_job(kernel: Exchange, card: Card) -> TritonJob:
    return row_job([ExchangeCandidate(kernel, card, config) for config in row_configs(kernel.layout.tile)])
