"""The definition of every op, in one module for each family. Importing this package registers them all."""

from infc.ir.ops import (  # noqa: F401
    attention,
    drafting,
    elementwise,
    exchange,
    inputs,
    matmul,
    pooling,
    recurrent,
    rows,
    sampling,
    selection,
    tables,
)
