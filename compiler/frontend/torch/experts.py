"""Records a layer's experts as products with the matrices that each token chose."""

from functools import partial, reduce
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from infc.compiler.frontend.builder import TracedTensor, UntracedValue, first_untraced
from infc.compiler.frontend.torch.aten.views import FusedGateUp
from infc.compiler.frontend.torch.recorder import ExpertStack, TorchRecorder, untraced
from infc.formats.weights import ROW_MULTIPLE, round_up
from infc.ir.graph import Value

_MAX_EXPERTS, _MAX_TOP_K = 1024, 16


def record_experts(module: Any, hidden: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Stands in for transformers' own implementations. The activation is the module's code, and is traced."""
    recorder = _get_current_dispatch_mode()
    operands = [
        recorder.build.settled(recorder.symbolic(each)) for each in (hidden, top_k_index, top_k_weights)
    ]
    if failure := first_untraced(operands):
        result: TracedTensor | UntracedValue = failure
    elif not recorder.build.is_choice(operands[1], len(module.down_proj)):
        result = untraced("routing", "chooses experts by something other than topk")
    elif len(module.down_proj) > _MAX_EXPERTS or top_k_index.shape[-1] > _MAX_TOP_K:
        result = untraced("routing", f"has over {_MAX_EXPERTS} experts or {_MAX_TOP_K} choices")
    else:
        result = _ExpertsBuilder(recorder, module, operands[1].value).apply(operands[0], operands[2])
    return recorder.new_tensor(result, len(hidden), hidden.shape[-1])


def computes_every_expert(module: Any) -> bool:
    """Whether a layer is Llama 4's, which runs all its experts on inputs that the router has scaled, most by 0."""
    experts = getattr(module, "experts", None)
    is_own = hasattr(experts, "gate_up_proj") and not hasattr(experts, "is_transposed")
    return is_own and hasattr(module, "router") and hasattr(module, "shared_expert")


def record_scaled_inputs(layer: Any, hidden: Any) -> tuple[Any, Any]:
    """Stands in for such a layer's `forward`, and runs only the chosen experts."""
    hidden, experts = hidden.reshape(-1, hidden.shape[-1]), layer.experts
    scores, logits = layer.router(hidden)
    chosen = logits.topk(layer.top_k)[1]
    inputs = hidden[:, None] * scores.gather(1, chosen)[..., None]
    own = SimpleNamespace(
        gate_up_proj=experts.gate_up_proj,
        down_proj=experts.down_proj,
        is_transposed=True,
        is_concatenated=True,
        has_bias=False,
        _apply_gate=lambda both: experts.act_fn(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1],
    )
    routed = record_experts(own, inputs, chosen, torch.ones_like(chosen))
    return layer.shared_expert(hidden) + routed, logits


class _ExpertsBuilder:
    """Builds the IR of one module of experts, given the experts that each token chose."""

    def __init__(self, recorder: TorchRecorder, module: Any, choices: Value) -> None:
        self.recorder, self.build, self.module, self.choices = recorder, recorder.build, module, choices

    def apply(self, hidden: TracedTensor, weights: TracedTensor) -> TracedTensor | UntracedValue:
        build, count = self.build, self.choices.type.size
        inner = self.recorder.symbolic(self._activations(build.rows(hidden)))
        if isinstance(inner, UntracedValue):
            return inner
        products = self._product("down", "down_proj", build.reshape(build.traced(inner), inner.shape[1:]))
        if getattr(self.module, "has_post_expert_norm", False):
            shape = products.shape[:2]
            experts = self.recorder.new_tensor(TracedTensor(self.choices, shape), *shape, dtype=torch.long)
            normed = self.module._apply_post_expert_norm(
                self.recorder.new_tensor(products, *products.shape), experts
            )
            if isinstance(result := self.recorder.symbolic(normed), UntracedValue):
                return result
            products = build.traced(result)
        outputs = build.reshape(products, products.shape[1:])
        router_weights = build.reshape(weights, (count, 1))

        def choice(index: int) -> Value:
            take = partial(build.emit, "slice", axis=0, start=index, stop=index + 1)
            return build.emit("mul", take(outputs), take(router_weights))

        total = reduce(partial(build.emit, "add"), map(choice, range(count)))
        return TracedTensor(
            build.emit("reshape", total, shape=total.type.shape[1:]), (build.tokens, total.type.size)
        )

    def _activations(self, inputs: Value) -> Any:
        module, new_tensor = self.module, self.recorder.new_tensor
        if not getattr(module, "has_gate", True):
            only = self._product("up", "up_proj", inputs)
            return module.act_fn(new_tensor(only, *only.shape))
        both = range(module.gate_up_proj.shape[2 if module.is_transposed else 1])
        gate, up = both[: len(both) // 2], both[len(both) // 2 :]
        if not getattr(module, "is_concatenated", not module.is_transposed):
            gate, up = both[::2], both[1::2]
        gates = self._product("gate", "gate_up_proj", inputs, gate)
        ups, shape = self._product("up", "gate_up_proj", inputs, up), (*gates.shape[:-1], len(both))
        return module._apply_gate(new_tensor(FusedGateUp(shape, ((gate, gates), (up, ups))), *shape))

    def _product(
        self, part: Literal["gate", "up", "down"], attribute: str, inputs: Value, rows: range | None = None
    ) -> TracedTensor:
        build, choices, transposed = self.build, self.choices, self.module.is_transposed
        parameter = self.recorder.symbolic(getattr(self.module, attribute))
        experts, columns = parameter.shape[0], inputs.type.shape[-1]
        rows = rows or range(parameter.shape[2 if transposed else 1])

        def weight(name: str, columns: int | None, shape: tuple[int, int], **attributes: float) -> Value:
            stack = ExpertStack(name.rpartition(".")[0], part, name, experts, rows, columns, transposed)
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
