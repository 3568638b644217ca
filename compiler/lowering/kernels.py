"""Lowers the ops that are whole kernels, and those that store a kernel's results, with one function for each op."""

from dataclasses import replace

from infc.artifact.schema.program import RowAxis
from infc.compiler.lowering.exchange import lower_exchange
from infc.compiler.lowering.rows import Lowerings, RowLowering, unsupported
from infc.formats.weights import round_up
from infc.ir.graph import PAGED, WINDOW, Function, Op, Type, Value, runs_on_samples
from infc.ir.ops.attention import page_layout
from infc.ir.ops.base import Trait, has_trait
from infc.ir.ops.matmul import format_of, matrix_of, packed_matmuls
from infc.templates.expressions import Constant, Load, Row, Span
from infc.templates.kernels import (
    Attention,
    ChoosePath,
    Convolution,
    DeltaRule,
    Embedding,
    ExtraScores,
    Indexer,
    Kernel,
    Linear,
    LinearOutput,
    MatrixPointer,
    NgramHash,
    Pointer,
    PoolBlocks,
    PooledAttention,
    Recall,
    Routing,
    RowOutput,
    Rows,
    Sample,
    Shift,
    Sinkhorn,
    SparseAttention,
    TopTokens,
)

KERNELS = Lowerings[Kernel]()
STORES = Lowerings[RowOutput]()
"""For the ops that end a run of row-wise ops. Each changes how its operand would be written."""


class KernelLowering(RowLowering):
    """What a lowering gets beside its op."""

    def __init__(self, kernel: Function, max_context: int) -> None:
        super().__init__(kernel)
        self.max_context = max_context
        axis: RowAxis = "samples" if runs_on_samples(kernel) else "tokens"
        pointers = tuple(_pointer(name, value.type) for value, name in self.pointers.items())
        self.signature = kernel.name, axis, pointers
        """The first fields of every `Kernel`."""


def lower(function: Function, max_context: int) -> Kernel:
    """`function` holds one fused op. The kernel's pointers are its parameters, then its results."""
    [op] = function.ops
    return KERNELS[op.kind](KernelLowering(function, max_context), op)


@KERNELS.register("linear")
def _linear(kernel: KernelLowering, op: Op) -> Kernel:
    matmul = packed_matmuls(op.body)[0]
    (inputs, *others), matrix = matmul.operands, matrix_of(matmul).type
    prologue = _prologue(kernel, inputs, format_of(matmul).span)
    outputs = tuple(_section(kernel, result) for result in op.results)
    places = routing = None
    if has_trait(matmul, Trait.ROUTED):
        choices, rows = others[0], inputs.type.size // matrix.shape[1]
        routing = Routing(kernel.pointers[choices], matmul["experts"], choices.type.size, rows)
    elif groups := inputs.type.shape[:-1]:
        routing = Routing(None, experts=groups[0], choices=groups[0], inputs=groups[0])
    elif others[1:]:
        places = kernel.pointers[others[1]]
    return Linear(*kernel.signature, prologue, outputs, matrix.shape[1], places, routing)


@KERNELS.register("rows")
def _rows(kernel: KernelLowering, op: Op) -> Kernel:
    return Rows(*kernel.signature, tuple(_output(kernel, result) for result in op.results))


@KERNELS.register("quantized_gather")
def _embedding(kernel: KernelLowering, op: Op) -> Kernel:
    if op["by"] != "tokens":
        raise unsupported(f"{op.kind} that no pass could fuse")
    return Embedding(*kernel.signature, format_of(op), op.result.type.size, held=_held_rows(op))


@KERNELS.register("quantized_lookup")
def _lookup(kernel: KernelLowering, op: Op) -> Kernel:
    rows, table = op.operands
    return Embedding(*kernel.signature, format_of(op), table.type.shape[1], rows.type.size, _held_rows(op))


def _held_rows(op: Op) -> range | None:
    return range(op["first"], op["first"] + matrix_of(op).type.shape[0]) if "first" in op.attributes else None


@KERNELS.register("hash_ngrams")
def _hash_ngrams(kernel: KernelLowering, op: Op) -> Kernel:
    return NgramHash(*kernel.signature, op["multipliers"], op["lengths"], op["sizes"], op["offsets"])


@KERNELS.register("paged_attention", "rows_attention", "latent_attention", "sparse_attention")
def _attention(kernel: KernelLowering, op: Op) -> Kernel:
    attention, pointers = (op, *op.body)[-1], kernel.pointers
    query, keys, *others = attention.operands
    settings = {name: attention[name] for name in attention.attributes.keys() - {"buffers"}}
    kind, extra = SparseAttention if "block" in settings else Attention, None
    if kind is SparseAttention:
        chosen = others.pop()
        settings |= {"selection": pointers[chosen], "selection_width": chosen.type.size}
    if attention.kind == "latent_attention":
        if others:
            extra = ExtraScores(pointers[others[0]], pointers[others[1]], page_layout(others[1].type))
        others = [keys]
    values, *sinks = others
    return kind(
        *kernel.signature,
        queries=pointers[query],
        keys=pointers[keys],
        values=pointers[values],
        sinks=pointers[sinks[0]] if sinks else None,
        outputs=tuple(_output(kernel, result) for result in op.results[:-1]),
        cache=page_layout(keys.type),
        group=query.type.size // keys.type.size,
        max_context=kernel.max_context,
        in_window=keys.type.axis == WINDOW,
        extra=extra,
        **settings,
    )


@KERNELS.register("pooled_attention")
def _pooled_attention(kernel: KernelLowering, op: Op) -> Kernel:
    (query, latents, sinks, *others), pointers = op.operands, kernel.pointers
    return PooledAttention(
        *kernel.signature,
        queries=pointers[query],
        keys=pointers[latents],
        values=pointers[latents],
        sinks=pointers[sinks],
        outputs=(),
        cache=page_layout(latents.type),
        group=query.type.shape[0],
        scale=op["scale"],
        window=op["window"],
        max_context=kernel.max_context,
        in_window=latents.type.axis == WINDOW,
        entries=pointers[others[0]] if others else None,
        selection=pointers[others[1]] if others[1:] else "",
        selection_width=others[1].type.size if others[1:] else 0,
        block=op["block"],
    )


@KERNELS.register("pool", "overlapped_pool")
def _pool(kernel: KernelLowering, op: Op) -> Kernel:
    (block, channels), width = op.operands[2].type.shape, op.result.type.size
    return PoolBlocks(*kernel.signature, width, block, channels // width)


@KERNELS.register("select_tokens")
def _select_tokens(kernel: KernelLowering, op: Op) -> Kernel:
    heads, width = op.operands[0].type.shape
    return Indexer(*kernel.signature, heads, width, op["block"], op["count"], kernel.max_context)


@KERNELS.register("convolve")
def _convolve(kernel: KernelLowering, op: Op) -> Kernel:
    channels, taps = op.operands[1].type.shape
    return Convolution(*kernel.signature, channels, taps, op.attributes.get("dilation", 1))


@KERNELS.register("delta_rule", "ssm_scan")
def _delta_rule(kernel: KernelLowering, op: Op) -> Kernel:
    heads, key_width, width = op.operands[-1].type.shape
    sizes = heads, op.operands[0].type.shape[0], key_width, width
    return DeltaRule(*kernel.signature, *sizes, op.kind == "delta_rule", len(op.operands[3].type.shape) > 1)


@KERNELS.register("recall")
def _recall(kernel: KernelLowering, op: Op) -> Kernel:
    return Recall(*kernel.signature, op.result.type.size)


@KERNELS.register("send", "receive")
def _exchange(kernel: KernelLowering, op: Op) -> Kernel:
    return lower_exchange(Kernel(*kernel.signature), op, kernel.pointers)


@KERNELS.register("shift")
def _shift(kernel: KernelLowering, op: Op) -> Kernel:
    return Shift(*kernel.signature, op.result.type.size, op["distance"])


@KERNELS.register("top_tokens")
def _top_tokens(kernel: KernelLowering, op: Op) -> Kernel:
    return TopTokens(*kernel.signature, op.operands[0].type.size, op["count"])


@KERNELS.register("choose_path")
def _choose_path(kernel: KernelLowering, op: Op) -> Kernel:
    vocabulary, listed, rank = (value.type.size for value in op.operands[:3])
    return ChoosePath(*kernel.signature, vocabulary, listed - 1, rank)


@KERNELS.register("sample")
def _sample(kernel: KernelLowering, op: Op) -> Kernel:
    return Sample(*kernel.signature, op.operands[0].type.size)


def _pointer(name: str, type: Type) -> Pointer:
    if type.axis in PAGED:
        return Pointer(name, "bytes")
    return Pointer(name, "f32" if type.dtype == "f32" else "i32" if type.dtype == "i32" else "words")


def _prologue(kernel: KernelLowering, inputs: Value, span: int) -> Row:
    """A matmul's input, padded with zeros to a multiple of `span` columns."""
    spans, width = kernel.row(inputs).spans, round_up(columns := inputs.type.shape[-1], span)
    if len(inputs.type.shape) > 1:
        # Each of a token's choices is a row of its own.
        spans = (Span(0, columns, Load(kernel.pointers[inputs], columns, 0, 0, 1)),)
    padding = (Span(columns, width - columns, Constant(0.0)),) if width > columns else ()
    return Row(1, width, spans + padding)


def _section(kernel: KernelLowering, result: Value) -> LinearOutput:
    kernel.matmuls = []
    span, *others = kernel.row(result).spans
    if others:
        raise unsupported("concatenated bias")
    matrices = (
        MatrixPointer(
            kernel.pointers[matrix_of(op)], format_of(op), *map(kernel.pointers.get, op.operands[3:])
        )
        for op in kernel.matmuls
    )
    return LinearOutput(kernel.pointers[result], span.width, tuple(matrices), span.value)


def _output(kernel: KernelLowering, result: Value) -> RowOutput:
    op, pointer = kernel.producer[result], kernel.pointers[result]
    if has_trait(op, Trait.STORE):
        return STORES[op.kind](op, RowOutput(pointer, kernel.row(op.operands[0])))
    return RowOutput(pointer, kernel.row(result))


@STORES.register("top")
def _top(op: Op, operand: RowOutput) -> RowOutput:
    return replace(operand, top=op["count"])


@STORES.register("sinkhorn")
def _sinkhorn(op: Op, operand: RowOutput) -> RowOutput:
    if len(operand.row.spans) > 1:
        raise unsupported("Sinkhorn iteration over a concatenation")
    return replace(operand, sinkhorn=Sinkhorn(op["steps"], float(op["epsilon"])))


@STORES.register("kv_write")
def _kv_write(op: Op, operand: RowOutput) -> RowOutput:
    cache, is_keys = op.result.type, op["role"] == "keys"
    return replace(operand, cache=page_layout(cache), is_keys=is_keys, in_window=cache.axis == WINDOW)
