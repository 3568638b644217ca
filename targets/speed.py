"""Estimates the time that some layers take on a device, for the planner and for `infc inspect`."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from infc.artifact.schema.program import Block, Program, argument_names
from infc.artifact.schema.stages import HostMachine
from infc.artifact.step import MAX_STEP_TOKENS
from infc.formats.kv_cache import pages_for
from infc.targets.experts import ExpertSizes
from infc.targets.traits import CPU_TRAITS, Throughput

TYPICAL_CONTEXT = 1024


class StageTime(NamedTuple):
    decode_seconds: float
    """For a step of one token."""
    prefill_seconds: float
    """For each token of a long prompt."""


def slowest(times: Iterable[StageTime]) -> StageTime:
    """The time of a stage whose devices take these."""
    return StageTime(*map(max, zip(*times, strict=True)))


def _block_time(program: Program, block: Block, rates: Throughput) -> StageTime:
    weights = (program.weights[name] for name in argument_names((block,), "weight"))
    matrices = [weight for weight in weights if weight.format != "table"]
    read = sum(matrix.bytes * matrix.share for matrix in matrices)
    for spec in (program.caches[name] for name in argument_names((block,), "cache")):
        # A state is read and written.
        context = min(TYPICAL_CONTEXT, spec.window or TYPICAL_CONTEXT)
        read += spec.page_bytes * (2 if spec.kind == "state" else pages_for(context))
    operations = 2 * sum(math.prod(matrix.shape) * matrix.share for matrix in matrices)
    # A mailbox has room for two messages. Each is written to RAM, and then read from there.
    names = (name.partition(":") for call in block.calls for name in call.arguments)
    mailboxes = (program.mailboxes[name] for kind, _, name in names if kind == "mailbox")
    exchange = (
        sum(each.row_bytes / 2 for each in mailboxes if each.source != each.target)
        / rates.link_bytes_per_second
    )
    decode = read / rates.bytes_per_second + rates.call_seconds * len(block.calls)
    return StageTime(decode + exchange, operations / rates.operations_per_second + exchange)


class SpeedModel:
    """The estimated time of any run of a program's layers on one device."""

    def __init__(self, program: Program, rates: Throughput) -> None:
        self._program, self._rates = program, rates
        layers = [_block_time(program, block, rates) for block in program.layers]
        self._decode, self._prefill = ([0.0, *accumulate(times)] for times in zip(*layers, strict=True))
        # The embedding reads one row, and a prompt passes the head only with its last token.
        if program.head:
            self._decode[-1] += _block_time(program, program.head, rates).decode_seconds

    def of(self, first: int, end: int) -> StageTime:
        return StageTime(self._decode[end] - self._decode[first], self._prefill[end] - self._prefill[first])

    def with_expert_cache(self, layers: tuple[int, int], cache: int, machine: HostMachine) -> StageTime:
        """The card computes a token's hits while the CPU computes its misses, and a prompt while experts arrive."""
        whole, experts, rates = self.of(*layers), ExpertSizes.of(self._program, layers), self._rates
        if not experts.lacking(cache):
            return whole
        all_hits = experts.bytes * experts.share / rates.bytes_per_second
        shared = max(all_hits * (1 - experts.miss_rate(cache)), experts.cpu_seconds(1, cache, machine))
        decode = whole.decode_seconds - all_hits + shared + 2 * experts.layers * rates.call_seconds
        if cache < experts.layer_bytes:
            rows = CPU_TRAITS.max_step_tokens
            return StageTime(decode, whole.prefill_seconds + experts.cpu_seconds(rows, cache, machine) / rows)
        # What the ring displaces has to cross the bus too.
        streaming = experts.streaming_seconds(max(0, cache - 2 * experts.layer_bytes), machine)
        return StageTime(decode, max(whole.prefill_seconds, streaming / MAX_STEP_TOKENS))


def tokens_per_second(stages: Sequence[StageTime]) -> tuple[float, float]:
    """Of one decoding stream, which passes the stages in turn, and of a long prompt, which keeps all busy."""
    decode, prefill = zip(*stages, strict=True)
    return 1 / sum(decode), 1 / max(prefill)
