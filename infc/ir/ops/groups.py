"""The fused groups that passes make. Their types and their values are those of the ops in their bodies."""

from infc.ir.ops.base import OpDef, Trait, register


@register("linear")
class LinearOp(OpDef):
    """Matmuls of one input, with row-wise ops before them and elementwise ops after them."""

    traits = Trait.GROUP


@register("rows")
class RowsOp(OpDef):
    """Row-wise ops and stores."""

    traits = Trait.GROUP


@register("rows_attention")
class RowsAttentionOp(OpDef):
    """Row-wise ops and stores, and then a `paged_attention` that gives the last result."""

    traits, title = Trait.GROUP, "attention"
