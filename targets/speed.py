"""Estimates of a stage's speed, for the planner and `infc inspect`."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from infc.artifact.schema.program import Block, Program, argument_names
from infc.formats.kv_cache import pages_for
from infc.targets.traits import CPU_THROUGHPUT, Throughput

TYPICAL_CONTEXT = 1024


class StageTime(NamedTuple):
    decode_seconds: float
    """For a step of one token."""
    prefill_seconds: float
    """For each token of a long prompt."""


def _block_time(program: Program, block: Block, rates: Throughput) -> StageTime:
    weights = (program.weights[name] for name in argument_names((block,), "weight"))
    matrices = [weight for weight in weights if weight.format != "table"]
    read = sum(matrix.bytes * matrix.share for matrix in matrices)
    for cache in (program.caches[name] for name in argument_names((block,), "cache")):
        # A state is read and written.
        context = min(TYPICAL_CONTEXT, cache.window or TYPICAL_CONTEXT)
        read += cache.page_bytes * (2 if cache.kind == "state" else pages_for(context))
    operations = 2 * sum(math.prod(matrix.shape) * matrix.share for matrix in matrices)
    decode = read / rates.bytes_per_second + rates.call_seconds * len(block.calls)
    return StageTime(decode, operations / rates.operations_per_second)


class SpeedModel:
    """The estimated time of any run of a model's layers on one device."""

    def __init__(self, program: Program, rates: Throughput, experts_in_ram: Sequence[int] = ()) -> None:
        def layer_time(index: int, block: Block) -> StageTime:
            if index not in experts_in_ram:
                return _block_time(program, block, rates)
            parts = map(_block_time, (program, program), block.split_experts(), (rates, CPU_THROUGHPUT))
            return StageTime(*map(sum, zip(*parts, strict=True)))

        layers = [layer_time(index, block) for index, block in enumerate(program.layers)]
        self._decode, self._prefill = ([0.0, *accumulate(times)] for times in zip(*layers, strict=True))
        # The embedding reads one row, and a prompt passes the head only with its last token.
        if program.head:
            self._decode[-1] += _block_time(program, program.head, rates).decode_seconds

    def of(self, first: int, end: int) -> StageTime:
        return StageTime(self._decode[end] - self._decode[first], self._prefill[end] - self._prefill[first])


def tokens_per_second(stages: Sequence[StageTime]) -> tuple[float, float]:
    """Of one decoding stream, which passes the stages in turn, and of a long prompt, which keeps all busy."""
    decode, prefill = zip(*stages, strict=True)
    return 1 / sum(decode), 1 / max(prefill)
