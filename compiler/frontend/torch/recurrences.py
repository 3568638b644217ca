"""Stand-ins for the functions in which transformers computes recurrences, which record them as whole ops."""

import math
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from infc.compiler.frontend.builder import IRBuilder, Operand, TracedTensor, first_untraced
from infc.compiler.frontend.rearranged import Rearranged
from infc.compiler.frontend.torch.recorder import untraced

_MAX_STATE_WIDTH = 256


def _delta_rule(
    query: Any, key: Any, value: Any, g: Any, beta: Any, use_qk_l2norm_in_kernel: bool = False, **options: Any
) -> tuple[Any, None]:
    """It takes [1, tokens, heads, width], and the logarithms of the decays of each head or of each key channel."""
    query, key = _distinct_heads(query, key)

    def normal(x: Any) -> Any:
        return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) if use_qk_l2norm_in_kernel else x

    return _record(
        "delta_rule", normal(query) * key.shape[-1] ** -0.5, normal(key), value, g.exp(), beta
    ), None


def _mamba2_scan(
    hidden_states: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    chunk_size: int,
    D: Any = None,
    z: None = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **options: Any,
) -> Any:
    """It takes [1, tokens, heads, width]. B and C are the keys and the queries, which a group of heads shares."""
    steps = dt if dt_bias is None else dt + dt_bias
    steps = torch.nn.functional.softplus(steps) if dt_softplus else steps
    if not dt_softplus or tuple(dt_limit) != (0, math.inf):
        steps = steps.clamp(*dt_limit)
    scanned = _record("ssm_scan", C, B, hidden_states * steps[..., None], (A * steps).exp())
    return scanned if D is None else scanned + D[..., None] * hidden_states


STAND_INS = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
}
"""These have no interface. They are functions of a model's file, which older layers keep a copy of."""


def _distinct_heads(*tensors: Any) -> tuple[Any, ...]:
    """Undo the repetition with which a model gives each value head a query and a key of its own."""
    recorder = _get_current_dispatch_mode()
    operands = list(map(recorder.symbolic, tensors))
    times = math.gcd(*map(_repeats, operands))
    if times == 1:
        return tensors
    return tuple(recorder.new_tensor(*_every(recorder.build, each, times)) for each in operands)


def _repeats(operand: object) -> int:
    """How often each head occurs in a row."""
    if not isinstance(operand, Rearranged):
        return 1
    heads = operand.places[0, 0]
    return math.gcd(len(heads), *(np.flatnonzero((heads[1:] != heads[:-1]).any(1)) + 1).tolist())


def _every(build: IRBuilder, operand: Rearranged, times: int) -> tuple[Operand, int, int, int, int]:
    _, tokens, heads, width = operand.shape
    shape = 1, tokens, heads // times, width
    return build.traced(operand.moved(shape, lambda places: places[:, :, ::times])), *shape


def _record(kind: str, *tensors: Any) -> Any:
    recorder = _get_current_dispatch_mode()
    build, operands, shape = recorder.build, list(map(recorder.symbolic, tensors)), tuple(tensors[2].shape)
    if any(width % 8 or width > _MAX_STATE_WIDTH for width in (shape[-1], tensors[1].shape[-1])):
        operands = [
            untraced("a recurrent state", f"needs widths that are multiples of 8 up to {_MAX_STATE_WIDTH}")
        ]
    if failure := first_untraced(operands):
        return recorder.new_tensor(failure, *shape)
    values = [build.reshape(build.traced(operand), operand.shape[2:]) for operand in operands]
    return recorder.new_tensor(TracedTensor(build.recurrent(kind, *values), shape), *shape)
