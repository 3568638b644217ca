"""Estimates of a stage's speed, for the planner and `infc inspect`. No card's figure here is measured."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import accumulate, starmap
from operator import add

from infc.artifact.schema.program import Block, Program, argument_names
from infc.formats.kv_cache import pages_for
from infc.targets.cuda.card import Card

TYPICAL_CONTEXT = 1024
SHARE_OF_BANDWIDTH, SHARE_OF_ARITHMETIC, _CALL_SECONDS = 0.75, 0.5, 5e-6
_CPU_BYTES_PER_SECOND, _CPU_OPERATIONS_PER_SECOND = 16e9, 0.28e12
"""What two Zen 3 cores reach in q5_k. A build does not know the processor that will run it."""


@dataclass(frozen=True)
class StageTime:
    decode_seconds: float
    """For a step of one token."""
    prefill_seconds: float
    """For each token of a long prompt."""


def _speed(program: Program, block: Block, card: Card | None) -> StageTime:
    bandwidth, rate, call_seconds = _CPU_BYTES_PER_SECOND, _CPU_OPERATIONS_PER_SECOND, 0.0
    if card:
        bandwidth = SHARE_OF_BANDWIDTH * card.bandwidth_gb_per_second * 1e9
        rate, call_seconds = SHARE_OF_ARITHMETIC * card.fp16_tflops * 1e12, _CALL_SECONDS
    weights = (program.weights[name] for name in argument_names((block,), "weight"))
    matrices = [weight for weight in weights if weight.format != "table"]
    read = sum(matrix.bytes * matrix.share for matrix in matrices)
    for cache in (program.caches[name] for name in argument_names((block,), "cache")):
        # A state is read and written.
        context = min(TYPICAL_CONTEXT, cache.window or TYPICAL_CONTEXT)
        read += cache.page_bytes * (2 if cache.kind == "state" else pages_for(context))
    operations = 2 * sum(math.prod(matrix.shape) * matrix.share for matrix in matrices)
    return StageTime(read / bandwidth + call_seconds * len(block.calls), operations / rate)


class SpeedModel:
    """For any run of a model's layers on one device."""

    def __init__(self, program: Program, card: Card | None, experts_in_ram: Sequence[int] = ()) -> None:
        def speed(index: int, block: Block) -> StageTime:
            if index not in experts_in_ram:
                return _speed(program, block, card)
            rest, experts = map(_speed, (program, program), block.parted(), (card, None))
            return StageTime(*map(add, astuple(rest), astuple(experts)))

        # The embedding reads one row, and a prompt passes the head only with its last token.
        layers, self._head = (
            list(starmap(speed, enumerate(program.layers))),
            _speed(program, program.head, card).decode_seconds if program.head else 0,
        )
        self._decode = [0.0, *accumulate(layer.decode_seconds for layer in layers)]
        self._prefill = [0.0, *accumulate(layer.prefill_seconds for layer in layers)]

    def of(self, first: int, end: int) -> StageTime:
        head = self._head if end == len(self._decode) - 1 else 0
        return StageTime(
            self._decode[end] - self._decode[first] + head, self._prefill[end] - self._prefill[first]
        )


def tokens_per_second(stages: Sequence[StageTime]) -> tuple[float, float]:
    """Of one decoding stream, which passes the stages in turn, and of a long prompt, which keeps all busy."""
    return 1 / sum(stage.decode_seconds for stage in stages), 1 / max(
        stage.prefill_seconds for stage in stages
    )
