"""The ops that hash token ids, and look the results up in a table that may be larger than any card."""

import numpy as np

from infc.ir.graph import TOKENS, Attributes, Op, Shape, Type
from infc.ir.ops.base import EvalContext, OpDef, Tensor, Trait, register, require
from infc.ir.ops.rows import table_rows

MAX_TOKEN_ID = 1 << 24
CHECKED_ROWS = 4096
"""A kernel check gives a lookup only this many of its table's rows."""


@register("hash_ngrams", title="hash")
class HashNgramsOp(OpDef):
    """Row numbers for each token, from its own id and those before it, the newest first.

    Head h takes the XOR of the first `lengths[h]` ids times their `multipliers`, in 64 bits. Its row is that modulo
    `sizes[h]`, plus `offsets[h]`.
    """

    def infer_type(self, attributes: Attributes, ids: Type) -> Type:
        multipliers, *by_head = (attributes[name] for name in ("multipliers", "lengths", "sizes", "offsets"))
        require(ids == Type("f32", (len(multipliers),), TOKENS), "each id has a multiplier")
        require(all(0 < each < 1 << 63 for each in multipliers), "multipliers are positive and have 63 bits")
        require(len(set(map(len, by_head))) == 1, "each head has a length, a size and an offset")
        for length, size, offset in zip(*by_head, strict=True):
            require(0 < length <= ids.size and 0 <= offset < offset + size < 1 << 31, "rows have 31 bits")
        return Type("i32", (len(by_head[0]),), TOKENS)

    def evaluate(self, op: Op, context: EvalContext, ids: np.ndarray) -> np.ndarray:
        products = ids.astype(np.uint64) * np.array(op["multipliers"], np.uint64)
        hashes = np.bitwise_xor.accumulate(products, 1)[:, np.array(op["lengths"]) - 1]
        return (hashes % np.array(op["sizes"], np.uint64)).astype(np.int32) + np.array(
            op["offsets"], np.int32
        )

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        return generator.integers(0, MAX_TOKEN_ID, shape)


@register("lookup", Trait.DECODES, arity=[2], packed_form="quantized_lookup")
@register("quantized_lookup", Trait.DECODES | Trait.READS_FEW_ROWS, arity=[2], title="embedding")
class LookupOp(OpDef):
    """The rows of a table that each token lists, joined. Like `gather`, it may have only those from `first` on."""

    def infer_type(self, attributes: Attributes, rows: Type, table: Type) -> Type:
        require(rows.axis and rows == Type("i32", (rows.size,), rows.axis), "each token lists some rows")
        require(table.axis is None and len(table.shape) == 2, "a table has fixed rows")
        return Type("f32", (rows.size * table.shape[1],), rows.axis)

    def evaluate(self, op: Op, context: EvalContext, rows: np.ndarray, table: Tensor) -> np.ndarray:
        return table_rows(op, table, rows.ravel()).reshape(len(rows), -1)

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        first, rows = op.attributes.get("first", 0), min(CHECKED_ROWS, op.operands[1].type.shape[0])
        return None if index else generator.integers(max(0, first - rows), first + rows, shape)
