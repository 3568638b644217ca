"""Keeps a model from writing the tokens that its files suppress, such as Gemma 4's markers for pictures."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from infc.ir.graph import Module
from infc.ir.ops.base import make_op

_PENALTY = -1000
"""It leaves a token no probability in fp32. A logit that is not finite would count as a fault of the model."""


def suppress(module: Module, tokens: Collection[int]) -> Module:
    """Adds a bias to a traced module's logits, which then holds for every way of sampling and for drafts."""
    [function] = module.functions
    [logits] = function.results
    bias = np.isin(np.arange(logits.type.size), list(tokens)) * np.float32(_PENALTY)
    if not bias.any():
        return module
    weight = make_op("weight", name="constant.suppressed", dtype="f32", shape=bias.shape)
    lowered = make_op("add", logits, weight.result)
    function = replace(function, ops=(*function.ops, weight, lowered), results=lowered.results)
    return Module((function,), {**module.constants, weight["name"]: bias})
