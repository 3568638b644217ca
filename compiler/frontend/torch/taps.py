"""Marks the hidden states between a model's layers, some of which a drafter reads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from infc.compiler.frontend.builder import TracedTensor, UntracedValue


def record_op(kind: str, tensor: Any, **attributes: object) -> Any:
    """Apply an op of the IR that PyTorch lacks, and whose result has its operand's shape."""
    recorder, shape = _get_current_dispatch_mode(), tuple(tensor.shape)
    if isinstance(operand := recorder.symbolic(tensor), UntracedValue):
        return tensor
    value = recorder.build.emit(kind, recorder.build.traced(operand).value, **attributes)
    return recorder.new_tensor(TracedTensor(value, shape), *shape)


@contextmanager
def with_taps(model: Any) -> Iterator[None]:
    """Number the states as transformers' `hidden_states` does: each layer's input, and then the last norm's result."""
    count = getattr(model.config, "num_hidden_layers", None)
    lists = ((owner, each) for owner in model.modules() for each in owner.children())
    found = (pair for pair in lists if isinstance(pair[1], torch.nn.ModuleList) and len(pair[1]) == count)
    decoder, layers = next(found, (None, ()))
    with ExitStack() as undo:
        for index, layer in enumerate(layers):
            undo.enter_context(layer.register_forward_pre_hook(partial(_tap_input, index), with_kwargs=True))
        if decoder:
            undo.enter_context(decoder.register_forward_hook(partial(_tap_output, len(layers))))
        yield


def _tap_input(index: int, layer: object, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    if args:
        return (record_op("tap", args[0], layer=index), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": record_op("tap", kwargs["hidden_states"], layer=index)}


def _tap_output(index: int, decoder: object, args: tuple, outputs: Any) -> None:
    if hasattr(outputs, "last_hidden_state"):
        outputs.last_hidden_state = record_op("tap", outputs.last_hidden_state, layer=index)
