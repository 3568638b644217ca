"""The configurations of the Triton templates that keep a state, and the work that each would give a card."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from infc.targets.cuda.costs import LaunchCost
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Convolution, Delta
from infc.templates.render import power_of_two
from infc.templates.triton.configs import LaunchConfig


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig(LaunchConfig):
    tile_columns: int
    tile_tokens: int = 1


def recurrent_configs(kernel: Convolution | Delta, tiled: bool) -> Iterator[RecurrentConfig]:
    """`tiled` is for a delta rule that takes its tokens through tensor cores."""
    if isinstance(kernel, Convolution):
        # The first tile of tokens must reach all that the state holds.
        for columns, tokens in (32, 16), (64, 8), (128, 8), (32, 32):
            yield RecurrentConfig(warps=4, tile_columns=columns, tile_tokens=tokens)
    elif tiled:
        # Longer tiles of tokens spill.
        for columns, warps in (16, 2), (32, 2), (32, 4), (64, 4), (64, 8):
            if columns <= max(16, power_of_two(kernel.width)):
                yield RecurrentConfig(warps=warps, stages=2, tile_columns=columns, tile_tokens=16)
    else:
        # With no pipeline, Triton gives the state a layout in which every sum crosses all lanes.
        for columns, warps in product((8, 16, 32), (1, 2, 4)):
            if kernel.width % columns == 0 and power_of_two(kernel.key_width) * columns <= 64 * 32 * warps:
                yield RecurrentConfig(warps=warps, stages=3, tile_columns=columns)


def programs_of(kernel: Convolution | Delta, config: RecurrentConfig) -> int:
    """For one sequence."""
    heads, width = (kernel.heads, kernel.width) if isinstance(kernel, Delta) else (1, kernel.channels)
    return heads * -(-width // config.tile_columns)


def recurrent_work(kernel: Convolution | Delta, config: RecurrentConfig, load: TuningShape) -> LaunchCost:
    tokens, columns, threads = config.tile_tokens, config.tile_columns, 32 * config.warps
    turns, moved, products = -(-(load.prompt or 1) // tokens), 8.0 * tokens * columns, 0
    if isinstance(kernel, Convolution):
        held, read, instructions = (
            tokens * columns,
            4 * tokens * columns * kernel.taps,
            100 + 8 * tokens * columns / threads,
        )
    else:
        held, read = kernel.key_width * columns, 8 * tokens * kernel.key_width
        moved += 8 * held / turns
        # Sums that cross warps go through shared memory.
        instructions = 120 + 60 * (config.warps > 1) + 5 * held / threads
        if tokens > 1:
            # Every warp works out how the tile's tokens overlap.
            products = tokens * (
                3 * held + 2 * tokens * columns + config.warps * tokens * (2 * kernel.key_width + 6 * tokens)
            )
            instructions += 500 + products / config.warps / 512
    return LaunchCost(
        programs=(load.decodes or 1) * programs_of(kernel, config),
        turns=turns,
        warps=config.warps,
        stages=config.stages,
        registers=48 + 2 * held // threads + 64 * (products > 0),
        shared_bytes=(config.stages * read + 4 * held) * (products > 0),
        memory_bytes=moved,
        loaded_bytes=moved + read,
        multiply_adds=products,
        instructions=instructions,
    )
