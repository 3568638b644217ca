"""A simulated CUDA driver, which executes each kernel's PTX on the CPU and is stricter than a card.

`ptx` parses a kernel, `instructions` turns it into the micro-operations that the C in `core` implements, and
`executor` runs launches. `driver` has the driver's calls, and builds on `contexts`, `memory` and `modules`.
"""
