"""The fused groups that passes make. Their types and their values are those of the ops in their bodies."""

from infc.ir.ops.base import OpDef, Trait, register

# Matmuls of one input, with row-wise ops before them and elementwise ops after them.
register("linear", Trait.GROUP)(OpDef)
# Row-wise ops and stores.
register("rows", Trait.GROUP)(OpDef)
# Row-wise ops and stores, and then a `paged_attention` that gives the last result.
register("rows_attention", Trait.GROUP, title="attention")(OpDef)
