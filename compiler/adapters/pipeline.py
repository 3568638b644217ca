"""The passes of a model that has adapters."""

from collections.abc import Iterator, Sequence

from infc.ir.graph import Module
from infc.ir.verifier import verify
from infc.passes.attach_adapters import Updates, attach_adapters
from infc.passes.attach_sampling import attach_sampling
from infc.passes.pipeline import PASSES
from infc.passes.settings import Settings


def run_passes_with(
    adapters: Sequence[Updates], narrow: bool, module: Module, settings: Settings
) -> Iterator[tuple[str, Module]]:
    """Like `run_passes`, with the adapters attached once the model is cut into its units."""
    verify(module)
    yield "trace", module
    for transform in PASSES:
        if transform is attach_sampling:
            verify(module := attach_adapters(module, adapters, narrow))
            yield attach_adapters.__name__, module
        verify(module := transform(module, settings))
        yield transform.__name__, module
