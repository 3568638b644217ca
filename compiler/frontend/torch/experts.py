"""Records a layer's experts: products with each token's chosen matrices, and their weighted sum."""

from functools import partial, reduce
from typing import Any, Literal

from torch.utils._python_dispatch import _get_current_dispatch_mode

from infc.compiler.frontend.common.imported_model import ExpertStack
from infc.compiler.frontend.torch.builder import FusedGateUp, TracedTensor
from infc.compiler.frontend.torch.recorder import TorchRecorder, UntracedValue, untraced
from infc.formats.weights import ROW_MULTIPLE, round_up
from infc.ir.graph import Value

MAX_EXPERTS, MAX_TOP_K = 1024, 16


def record_experts(module: Any, hidden: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Stands in for transformers' own implementations. The activation is the module's code, and is traced."""
    recorder = _get_current_dispatch_mode()
    operands = [recorder.meaning(tensor) for tensor in (hidden, top_k_index, top_k_weights)]
    if failures := [operand for operand in operands if isinstance(operand, UntracedValue)]:
        meaning: TracedTensor | UntracedValue = failures[0]
    elif getattr(operands[1], "value", None) not in recorder.build.choices:
        meaning = untraced("routing", "chooses experts by something other than topk")
    elif getattr(module, "has_post_expert_norm", False):
        meaning = untraced("a norm", "for each expert has no kernel")
    elif len(module.down_proj) > MAX_EXPERTS or top_k_index.shape[-1] > MAX_TOP_K:
        meaning = untraced("routing", f"has over {MAX_EXPERTS} experts or {MAX_TOP_K} choices")
    else:
        meaning = _Experts(recorder, module, operands[1].value).apply(operands[0], operands[2])
    return recorder.fresh(meaning, *hidden.shape)


class _Experts:
    def __init__(self, recorder: TorchRecorder, module: Any, choices: Value) -> None:
        self.recorder, self.build, self.module, self.choices = recorder, recorder.build, module, choices

    def apply(self, hidden: TracedTensor, weights: TracedTensor) -> TracedTensor | UntracedValue:
        build, count = self.build, self.choices.type.size
        inner = self.recorder.meaning(self._activations(build.rows(hidden)))
        if isinstance(inner, UntracedValue):
            return inner
        outputs = self._product("down", "down_proj", build.shaped(inner, inner.shape[1:])).value
        shares = build.shaped(weights, (count, 1))

        def choice(index: int) -> Value:
            own = (
                build.emit("slice", each, axis=0, start=index, stop=index + 1) for each in (outputs, shares)
            )
            return build.emit("mul", *own)

        total = reduce(partial(build.emit, "add"), map(choice, range(count)))
        return TracedTensor(build.emit("reshape", total, shape=total.type.shape[1:]), hidden.shape)

    def _activations(self, inputs: Value) -> Any:
        module, fresh = self.module, self.recorder.fresh
        if not getattr(module, "has_gate", True):
            only = self._product("up", "up_proj", inputs)
            return module.act_fn(fresh(only, *only.shape))
        both = range(module.gate_up_proj.shape[2 if module.is_transposed else 1])
        middle, is_interleaved = (
            len(both) // 2,
            not getattr(module, "is_concatenated", not module.is_transposed),
        )
        gate, up = (both[::2], both[1::2]) if is_interleaved else (both[:middle], both[middle:])
        products = (
            self._product("gate", "gate_up_proj", inputs, gate),
            self._product("up", "gate_up_proj", inputs, up),
        )
        shape = *products[0].shape[:-1], len(both)
        return module._apply_gate(
            fresh(FusedGateUp(shape, tuple(zip((gate, up), products, strict=True))), *shape)
        )

    def _product(
        self, part: Literal["gate", "up", "down"], attribute: str, inputs: Value, rows: range | None = None
    ) -> TracedTensor:
        build, choices, transposed = self.build, self.choices, self.module.is_transposed
        parameter = self.recorder.meaning(getattr(self.module, attribute))
        experts, columns = parameter.shape[0], inputs.type.shape[-1]
        rows = rows or range(parameter.shape[2 if transposed else 1])

        def weight(name: str, columns: int | None, shape: tuple[int, int], **attributes: float) -> Value:
            layout = rows.start, rows.step, transposed and bool(columns)
            stack = ExpertStack(name.rpartition(".")[0], part, name, experts, len(rows), columns, *layout)
            self.recorder.stacks[stack.name] = stack
            return build.emit(
                "weight", name=stack.name, dtype="f32", shape=shape, tensor=stack.name, **attributes
            )

        shape = experts * round_up(len(rows), ROW_MULTIPLE), columns
        matrices = weight(parameter.name, columns, shape, share=choices.type.size / experts)
        product = build.emit("expert_matmul", inputs, choices, matrices, experts=experts, rows=len(rows))
        if self.module.has_bias:
            biases = weight(f"{parameter.name}_bias", None, (experts, len(rows)))
            product = build.emit("add", product, build.emit("take", biases, choices))
        return TracedTensor(product, (build.tokens, *product.type.shape))
