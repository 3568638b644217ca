"""The passes that add what generation needs to a model's head."""

from dataclasses import replace

from infc.ir.graph import HIDDEN, TOKENS, Module, Value
from infc.ir.ops.base import make_op
from infc.passes.options import PassOptions
from infc.passes.rewrite import Rewriter, backward_slice, clone


def keep_hidden(module: Module, options: PassOptions) -> Module:
    """Keep the head's input in a cache, from which a built-in draft head reads it whenever it runs.

        func head(%0: f32[T,576]) {           func layer29(...) {
          %1 = mul(%0, %gain)            =>     ...
          %2 = matmul(%1, %w)                   %8 = mul(%7, %gain)
                                                %9 = kv_write(%8) <cache="hidden">

    A wider draft reads the residual streams, as the last layer leaves them.
    The draft writes there too, for its next token. It does so in its head, and thus only for the rows that it samples,
    which the model has not reached. A drafter marks what it writes with a `tap`.
    """
    *earlier, last, head = module.functions
    if not options.hidden_width:
        return module
    marked = [op for op in head.ops if op.kind == "tap"] or [op for op in head.ops if op.kind == "matmul"]
    hidden = marked[-1].operands[0]
    if hidden.type.size != options.hidden_width:
        [hidden] = head.parameters
    row = make_op("reshape", hidden, shape=(1, hidden.type.size))
    ops = [row, make_op("kv_write", row.result, cache=HIDDEN, format="f16", role=HIDDEN)]
    if any(op.kind == "recall" for op in earlier[0].ops):
        return replace(module, functions=(*earlier, last, replace(head, ops=(*head.ops, *ops))))
    copies, _ = clone(
        [*backward_slice(head.ops, [hidden]), *ops], dict(zip(head.parameters, last.results, strict=True))
    )
    return replace(module, functions=(*earlier, replace(last, ops=(*last.ops, *copies)), head))


def attach_sampling(module: Module, options: PassOptions) -> Module:
    """Run the head only for the tokens that are sampled from, and choose the next token on the device.

    func head(%0: f32[T,576]) {           func head(%0: f32[T,576]) {
      %1 = matmul(%0, %w)            =>     %1 = gather(%0) <by="sampled">
      return %1                             %2 = matmul(%1, %w) : f32[S,49152]
    }                                       %3 = sample(%2)
                                            return %3, %2

    A head with a second result chooses its tokens itself.
    """
    *layers, head = module.functions
    rewriter = Rewriter(head, {})

    def sampled(value: Value) -> Value:
        return rewriter.emit("gather", value, by="sampled") if value.type.axis == TOKENS else value

    renamed = {parameter: sampled(parameter) for parameter in head.parameters}
    for op in head.ops:
        operands = (renamed[value] for value in op.operands)
        renamed[op.result] = sampled(rewriter.emit(op.kind, *operands, **op.attributes))
    logits, *chosen = (renamed[result] for result in head.results)
    tokens = chosen[0] if chosen else rewriter.emit("sample", logits)
    head = replace(head, ops=tuple(rewriter.ops), results=(tokens, logits))
    return replace(module, functions=(*layers, head))
