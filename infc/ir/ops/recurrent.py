"""The token mixers that keep one state for each sequence."""

from itertools import repeat
from typing import Any

import numpy as np

from infc.artifact.step import Step
from infc.ir.graph import STATES, TOKENS, Attributes, Op, Shape, Type
from infc.ir.ops.base import EvalContext, OpDef, Trait, register, require


def _settings(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if name != "buffers"}


class RecurrentOp(OpDef):
    """An op whose last operand is a cache of f32 states, which it reads and writes.

    A subclass gives the types and the arithmetic of one token. Loading and saving states is the same for all.
    """

    def infer_shapes(self, *operands: Any, **unused: Any) -> tuple[Shape, Shape]:
        """The shapes of a state and of a token's result, from the types of the operands before the states."""
        raise NotImplementedError

    def advance(self, state: np.ndarray, *operands: Any, **unused: Any) -> tuple[np.ndarray, np.ndarray]:
        """The next state and the result, from one token's operands."""
        raise NotImplementedError

    def infer_type(self, attributes: Attributes, *operands: Type) -> Type:
        state, result = self.infer_shapes(*operands[:-1], **_settings(attributes))
        require(operands[-1] == (states := Type("f32", state, STATES)), f"the states should be {states}")
        return Type("f32", result, TOKENS)

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        *inputs, states = operands
        # What has no token axis, such as weights, is the same for every token.
        rows = (
            iter(data) if value.type.axis else repeat(data)
            for value, data in zip(op.operands, inputs, strict=False)
        )
        tokens, outputs = zip(*rows, strict=False), []
        for chunk in context.step.chunks:
            state = states[chunk.state].copy() if chunk.first_position else np.zeros_like(states[0])
            saves = dict(chunk.saved_states)
            for count in range(chunk.first_position + 1, chunk.end + 1):
                state, output = self.advance(state, *next(tokens), **_settings(op.attributes))
                outputs.append(output)
                if count in saves:
                    states[saves[count]] = state
        return np.stack(outputs)


@register("convolve", Trait.MIXES_TOKENS, arity=[3])
class ConvolveOp(RecurrentOp):
    """A causal convolution of each channel, whose state is the latest inputs. The last tap is the newest.

    With a `dilation`, the taps lie that many tokens apart.
    """

    def infer_shapes(self, inputs: Type, taps: Type, dilation: int = 1) -> tuple[Shape, Shape]:
        require(inputs.axis == TOKENS and inputs.shape == taps.shape[:1], "each channel has its taps")
        return ((taps.shape[1] - 1) * dilation, inputs.size), inputs.shape

    def advance(
        self, state: np.ndarray, inputs: np.ndarray, taps: np.ndarray, dilation: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        latest = np.concatenate([state, inputs[None]])
        return latest[1:], (latest[::dilation] * taps.T).sum(0)


@register("delta_rule", Trait.MIXES_TOKENS | Trait.DOT, arity=[6], kernel_prefix="delta")
@register("ssm_scan", Trait.MIXES_TOKENS | Trait.DOT, arity=[5])
class DeltaRuleOp(RecurrentOp):
    """A head's state decays, learns to give the value for the key, and then answers the query.

    Gated DeltaNet has a decay for each head, and KDA one for each channel of its keys. Both learn, at some rate, what
    the state gets wrong. Mamba2's `ssm_scan` has no rates, and adds the value itself.
    """

    def infer_shapes(
        self, query: Type, keys: Type, values: Type, decays: Type, *rates: Type
    ) -> tuple[Shape, Shape]:
        (heads, width), (key_heads, key_width) = values.shape, keys.shape
        require(query == keys and heads % key_heads == 0, "each key head serves a whole group of values")
        by_head, by_channel = Type("f32", (heads,), TOKENS), Type("f32", (heads, key_width), TOKENS)
        require(decays in (by_head, by_channel), "each head or each of its channels has a decay")
        require(rates in ((), (by_head,)), "each head has a rate")
        return (heads, key_width, width), values.shape

    def advance(self, state: np.ndarray, *operands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        query, keys, values, decays, *rates = operands
        query, keys = (each.repeat(len(values) // len(each), 0)[..., None] for each in (query, keys))
        state = state * decays.reshape(len(state), -1, 1)
        change = (values - (state * keys).sum(1)) * rates[0][:, None] if rates else values
        state = state + keys * change[:, None]
        return state, (state * query).sum(1)

    def cost(self, op: Op, step: Step, rows: int) -> tuple[int, int]:
        return 0, (3 if self.name == "delta_rule" else 2) * rows * op.operands[-1].type.size

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        """A state stays bounded only with short keys, and with decays and rates below 1."""
        if index == 1:
            return generator.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)
        return generator.uniform(0.5, 1, shape) if 3 <= index < len(op.operands) - 1 else None
