"""The definition of every op, in one module for each family. Importing this package registers them all."""

from infc.ir.ops import attention, elementwise, inputs, matmul, recurrent, rows, sampling, selection, tables  # noqa: F401
