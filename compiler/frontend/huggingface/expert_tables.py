"""Reads the tables that give each token id its experts, as DeepSeek-V4's first layers have."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from infc.compiler.frontend.builder import are_choices
from infc.compiler.frontend.huggingface.weight_finder import WeightFinder
from infc.errors import InfcError


def fill_expert_tables(model: Any, finder: Callable[[Any], WeightFinder]) -> None:
    """Give each router's table of integers its data. With random weights, tokens take the experts in turn."""
    for name, buffer in model.named_buffers():
        router = model.get_submodule(name.rpartition(".")[0])
        if buffer.is_floating_point() or not hasattr(router, "num_experts"):
            continue
        if tuple(buffer.shape) != (model.config.vocab_size, getattr(router, "top_k", 0)):
            continue
        experts, (tokens, count) = router.num_experts, buffer.shape
        if (table := finder(model).table(name)) is None:
            table = np.arange(tokens * count).reshape(tokens, count) % experts
        if table.shape != (tokens, count) or not are_choices(table, experts):
            raise InfcError(
                f"The tensor {name} should give each of {tokens} tokens {count} different experts from 0 to "
                f"{experts - 1}, but does not. Use the config.json that came with these weights, or download "
                "them again."
            )
        buffer.copy_(torch.from_numpy(table.astype(np.int64)))
