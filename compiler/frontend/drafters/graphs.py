"""The parts of a drafter's IR that are not traced: how it reads the taps, maps its tokens and selects among them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from infc.compiler.frontend.drafters.settings import DFlash2Settings, DrafterSettings, Eagle3Settings
from infc.ir.graph import TOKENS, Function, Module, Op, Type, Value
from infc.passes.options import DRAFTER, TapReader
from infc.passes.rewrite import Rewriter, rewrite

FC = "model.fc.weight"
_UNKNOWN_TOKEN = -1000
"""The bias of a token outside the drafter's vocabulary. It leaves no probability in fp32."""


def fc_part(index: int) -> str:
    """The name of the columns of `fc` that multiply one tap."""
    return f"{FC}.{index}"


class _Graph(Rewriter):
    """Adds ops to a function."""

    def __init__(self, function: Function, constants: dict[str, np.ndarray] | None = None) -> None:
        super().__init__(function, {} if constants is None else constants)
        self.ops += function.ops

    def parameter(self, name: str, *shape: int) -> Value:
        source = {"tensor": DRAFTER + name, "transposed": False, "first_row": 0}
        return self.emit("weight", name=DRAFTER + name, dtype="f32", shape=shape, **source)

    def squares(self, row: Value) -> Value:
        return self.emit("sum", self.emit("mul", row, row))

    def divide_by_rms(self, row: Value, squares: Value, count: int, epsilon: float) -> Value:
        mean = self.emit("mul", squares, self.emit("constant", value=1 / count))
        return self.emit(
            "mul", row, self.emit("rsqrt", self.emit("add", mean, self.emit("constant", value=epsilon)))
        )

    def norm(self, row: Value, name: str, epsilon: float) -> Value:
        unit = self.divide_by_rms(row, self.squares(row), row.type.size, epsilon)
        return self.emit("mul", unit, self.parameter(name, row.type.size))

    def returning(self, *results: Value) -> Function:
        return replace(self.function, ops=tuple(self.ops), results=results)


def tap_reader(
    settings: DrafterSettings, layers: Sequence[int], tap_width: int, width: int, epsilon: float
) -> TapReader:
    """`fc` of the joined taps is a sum with a term for each. A norm over them all divides that sum at the end."""
    taps = tuple(Value(Type("f32", (tap_width,), TOKENS)) for _ in layers)
    eagle = settings if isinstance(settings, Eagle3Settings) else None
    graph, products, squares = _Graph(Function("sums", taps, (), ())), [], []
    for index in sorted(range(len(taps)), key=layers.__getitem__):
        row, first = taps[index], index * tap_width
        if eagle and eagle.fc_norm:
            row = graph.norm(row, f"model.fc_norm.{index}.weight", epsilon)
        if eagle and eagle.norm_before_fc:
            squares.append(graph.squares(row))
            gains = graph.parameter("model.input_norm.weight", len(taps) * tap_width)
            row = graph.emit(
                "mul", row, graph.emit("slice", gains, axis=0, start=first, stop=first + tap_width)
            )
        products.append(graph.emit("matmul", row, graph.parameter(fc_part(index), width, tap_width)))
    sums = graph.returning(
        *(reduce(partial(graph.emit, "add"), terms) for terms in (products, squares) if terms)
    )

    hidden, *others = totals = tuple(Value(each.type) for each in sums.results)
    graph = _Graph(Function("finish", totals, (), ()))
    if others:
        hidden = graph.divide_by_rms(hidden, others[0], len(taps) * tap_width, epsilon)
    if not eagle:
        hidden = graph.norm(hidden, "model.hidden_norm.weight", epsilon)
    return TapReader(tuple(layers), Module((sums, graph.returning(hidden))))


def with_own_names(module: Module, borrowed: Mapping[str, Op], head_bias: Op | None) -> Module:
    """Put the model's weights in the place of the `borrowed` tensors, and keep the other names apart from its own."""

    def pattern(rewriter: Rewriter, op: Op) -> Value | None:
        if op.kind == "weight" and (theirs := borrowed.get(op.attributes.get("tensor", ""))):
            return rewriter.emit("weight", **theirs.attributes)
        if op.kind == "weight":
            names = {key: DRAFTER + op[key] for key in ("name", "tensor") if key in op.attributes}
            return rewriter.emit("weight", **{**op.attributes, **names})
        if head_bias and op.result is head.result:
            return rewriter.emit("add", rewriter.add(op), rewriter.emit("weight", **head_bias.attributes))
        return None

    head = last_matmul(module)
    constants = {DRAFTER + name: data for name, data in module.constants.items()}
    return replace(rewrite(module, pattern), constants=constants)


def last_matmul(module: Module) -> Op:
    return [op for op in module.functions[0].ops if op.kind == "matmul"][-1]


def in_model_vocabulary(module: Module, tokens: np.ndarray, vocabulary: int) -> Module:
    """Move each logit to its token's place among the model's, where masks, biases and the sampler's noise apply."""
    places, bias = np.zeros(vocabulary, np.float32), np.full(vocabulary, _UNKNOWN_TOKEN, np.float32)
    places[tokens], bias[tokens] = np.arange(len(tokens)), 0
    graph = _Graph(module.functions[0], constants := dict(module.constants))
    table = graph.new_weight(DRAFTER + "token_places", places)
    spread = graph.emit("index_select", *graph.function.results, table, axis=0, limit=len(tokens))
    logits = graph.emit("add", spread, graph.new_weight(DRAFTER + "token_bias", bias))
    return Module((graph.returning(logits),), constants)


def with_selector(module: Module, settings: DFlash2Settings) -> Module:
    """Add a second result: the tokens that DFlash2's selector chooses."""
    graph, hidden, rank = _Graph(module.functions[0]), last_matmul(module).operands[0], settings.selector_rank
    [logits], stem = graph.function.results, "model.candidate_selector"
    listed = graph.emit("top_tokens", logits, count=settings.selector_top_k)
    gates = graph.emit(
        "matmul", hidden, graph.parameter(f"{stem}.hidden_projection.weight", rank, hidden.type.size)
    )
    vectors = [
        graph.emit(
            "lookup", listed, graph.parameter(f"{stem}.{role}_codebook.weight", logits.type.size, rank)
        )
        for role in ("predecessor", "successor")
    ]
    tokens = graph.emit("choose_path", logits, listed, gates, *vectors)
    return replace(module, functions=(graph.returning(logits, tokens),))
