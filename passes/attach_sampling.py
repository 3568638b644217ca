from dataclasses import replace

from infc.ir.graph import TOKENS, Module, Value
from infc.passes.options import PassOptions
from infc.passes.rewrite import Rewriter


def attach_sampling(module: Module, settings: PassOptions) -> Module:
    """Run the head only for the tokens that are sampled from, and choose the next token on the device.

    func head(%0: f32[T,576]) {           func head(%0: f32[T,576]) {
      %1 = matmul(%0, %w)            =>     %1 = gather(%0) <by="sampled">
      return %1                             %2 = matmul(%1, %w) : f32[S,49152]
    }                                       %3 = sample(%2)
                                            return %3, %2
    """
    *layers, head = module.functions
    rewriter = Rewriter()

    def sampled(value: Value) -> Value:
        return rewriter.emit("gather", value, by="sampled") if value.type.axis == TOKENS else value

    renamed = {parameter: sampled(parameter) for parameter in head.parameters}
    for op in head.ops:
        renamed[op.result] = sampled(
            rewriter.emit(op.kind, *map(renamed.__getitem__, op.operands), **op.attributes)
        )
    logits = renamed[head.results[0]]
    tokens = rewriter.emit("sample", logits)
    return replace(
        module, functions=(*layers, replace(head, ops=tuple(rewriter.ops), results=(tokens, logits)))
    )
