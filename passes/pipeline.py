"""The passes that each task takes, in order."""

from collections.abc import Callable, Iterator

from infc.artifact.schema.program import Task
from infc.ir.graph import Module
from infc.ir.verifier import verify
from infc.passes.attach_adapters import attach_adapters
from infc.passes.attach_head import attach_sampling, keep_hidden
from infc.passes.attach_taps import attach_taps
from infc.passes.choose_formats import choose_formats
from infc.passes.fuse_attention import fuse_attention, fuse_attention_rows
from infc.passes.fuse_matmuls import fuse_dequantization, fuse_epilogues
from infc.passes.fuse_rows import fuse_rows
from infc.passes.options import PassOptions
from infc.passes.page_attention import page_attention
from infc.passes.plan_buffers import plan_buffers
from infc.passes.simplify import canonicalize, split_matmuls, tabulate_positions
from infc.passes.split_layers import split_layers

Pass = Callable[[Module, PassOptions], Module]

LATE_PASSES = fuse_attention_rows, plan_buffers
"""They also take finished IR, and so bring an older artifact's up to date."""
_SIMPLIFY = canonicalize, tabulate_positions, split_matmuls
_DECODER = page_attention, split_layers, keep_hidden, attach_taps, attach_adapters, attach_sampling
"""They give a causal model its KV cache, its layers and its sampler."""
_FUSE = fuse_attention, fuse_dequantization, fuse_epilogues, fuse_rows, *LATE_PASSES
PASSES: dict[Task, tuple[Pass, ...]] = {
    "generate": (*_SIMPLIFY, choose_formats, *_DECODER, *_FUSE),
    "draft": (*_SIMPLIFY, choose_formats, *_DECODER, *_FUSE),
    "encode": (*_SIMPLIFY, choose_formats, *_FUSE),
}
LAST_SIMPLIFICATION = _SIMPLIFY[-1].__name__


def run_passes(module: Module, options: PassOptions, task: Task = "generate") -> Iterator[tuple[str, Module]]:
    """Yield the traced module, then the module after each pass, each one verified."""
    verify(module)
    yield "trace", module
    for transform in PASSES[task]:
        module = transform(module, options)
        verify(module)
        yield transform.__name__, module
