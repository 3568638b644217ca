from dataclasses import replace

from infc.ir.graph import HIDDEN, Module
from infc.ir.ops import make_op
from infc.passes.options import PassOptions
from infc.passes.rewrite import backward_slice, clone


def keep_hidden(module: Module, settings: PassOptions) -> Module:
    """Keep the head's input in a cache, from which a built-in draft head reads it whenever it runs.

        func head(%0: f32[T,576]) {           func layer29(...) {
          %1 = mul(%0, %gain)            =>     ...
          %2 = matmul(%1, %w)                   %8 = mul(%7, %gain)
                                                %9 = kv_write(%8) <cache="hidden">

    The draft writes there too, for its next guess. It does so in its head, and thus only for the rows that it samples,
    which the model has not reached.
    """
    *earlier, last, head = module.functions
    if not settings.keeps_hidden:
        return module
    hidden = [op for op in head.ops if op.kind == "matmul"][-1].operands[0]
    row = make_op("reshape", hidden, shape=(1, hidden.type.size))
    ops = [row, make_op("kv_write", row.result, cache=HIDDEN, format="f16", role=HIDDEN)]
    if any(op.kind == "recall" for op in earlier[0].ops):
        return replace(module, functions=(*earlier, last, replace(head, ops=(*head.ops, *ops))))
    copies, _ = clone(
        [*backward_slice(head.ops, [hidden]), *ops], dict(zip(head.parameters, last.results, strict=True))
    )
    return replace(module, functions=(*earlier, replace(last, ops=(*last.ops, *copies)), head))
