"""Translations of PyTorch's ops into primitives. Ops that are not here are decomposed by PyTorch first.

To support another op, add one rule to the file of its kind. It takes the builder, the shape of the op's result and the
op's own arguments, and returns what stands for the result. The ONNX frontend uses these rules too.
"""

from infc.compiler.frontend.torch.aten import arithmetic, lookups, products, selection, sinkhorn, views

RULES = arithmetic.RULES | views.RULES | selection.RULES | lookups.RULES | products.RULES | sinkhorn.RULES
