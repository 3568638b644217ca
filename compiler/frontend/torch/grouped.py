"""Records a linear layer that has a matrix for each group of its inputs, such as DeepSeek-V4's output projection."""

from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from infc.compiler.frontend.builder import HeadStack, TracedTensor, UntracedValue
from infc.formats.weights import ROW_MULTIPLE, round_up


def is_grouped_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear) and hasattr(module, "n_groups") and module.bias is None


def record_grouped_linear(module: Any, inputs: Any) -> Any:
    """Stands in for its `forward`, which takes [1, tokens, groups, columns]."""
    recorder, groups, columns = _get_current_dispatch_mode(), module.n_groups, module.in_features
    build, operand, rows = recorder.build, recorder.symbolic(inputs), module.out_features // groups
    shape = *inputs.shape[:-2], groups, rows
    if isinstance(operand, UntracedValue):
        return recorder.new_tensor(operand, *shape)
    parameter = recorder.symbolic(module.weight).name
    name, stacked = f"{parameter}.groups", (groups * round_up(rows, ROW_MULTIPLE), columns)
    build.head_stacks[name] = HeadStack(name, parameter, groups, rows, range(rows), columns, transposed=False)
    stack = build.emit("weight", name=name, dtype="f32", shape=stacked, tensor=name)
    by_group = build.reshape(build.traced(operand), (groups, columns))
    return recorder.new_tensor(
        TracedTensor(build.emit("grouped_matmul", by_group, stack, rows=rows), shape), *shape
    )
