"""Estimates an executor's step times from the sizes of its weights, until steps have been measured."""

from infc.artifact.schema.program import WeightSpec, argument_names
from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.executor.base import Executor, StageInfo
from infc.runtime.scheduling.cost_model import CostModel, ExpertCost


def estimate_costs(executor: Executor) -> CostModel:
    """Start a cost model from the time that the slowest stage takes to read its weights and pages."""
    program = executor.program

    def weights(stage: StageInfo, with_layers: bool = True) -> list[WeightSpec]:
        first, end = stage.layers
        blocks = program.layers[first:end] * with_layers + program.blocks[-1:] * (end == len(program.layers))
        return [program.weights[name] for name in argument_names(blocks, "weight")]

    def experts(stage: StageInfo) -> ExpertCost:
        stacks = [weight for weight in weights(stage) if weight.share < 1 and not weight.is_mapped]
        if not (size := sum(weight.bytes for weight in stacks)):
            return ExpertCost()
        seconds = size / _speed(stage) + stage.expert_miss_seconds
        return ExpertCost(_token_bytes(stacks) / size, seconds)

    def token_seconds(stage: StageInfo) -> float:
        misses = experts(stage).share * stage.expert_miss_seconds
        return _token_bytes(weights(stage)) / _speed(stage) + misses

    slowest = max(executor.stage_infos, key=token_seconds)
    seconds, speed = token_seconds(slowest), _speed(slowest)
    return CostModel(
        seconds,
        _token_bytes(weights(slowest, with_layers=False)) / speed / seconds,
        max(1, program.page_bytes(*slowest.layers)) / PAGE_TOKENS / speed,
        slowest.traits.free_rows,
        experts(slowest),
    )


def _speed(stage: StageInfo) -> float:
    """The bytes that all its devices read in a second."""
    return stage.traits.bytes_per_second * stage.ranks


def _token_bytes(weights: list[WeightSpec]) -> float:
    """What one token reads of them."""
    return sum(weight.bytes * weight.share for weight in weights)
