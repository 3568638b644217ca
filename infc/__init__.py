"""A compiler for LLM inference: `infc.compile` builds an artifact, and `infc.Engine` runs one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from infc.errors import InfcError, QueueFull
from infc.version import __version__

if TYPE_CHECKING:
    from infc.compiler.build import compile
    from infc.evaluation.scoring import evaluate
    from infc.runtime.engine import AsyncEngine, Engine
    from infc.runtime.requests.outputs import Completion, Delta
    from infc.runtime.requests.request import Request

__all__ = [
    "AsyncEngine",
    "Completion",
    "Delta",
    "Engine",
    "InfcError",
    "QueueFull",
    "Request",
    "__version__",
    "compile",
    "evaluate",
]

# Loaded on first use, so that running an artifact never imports the compiler.
_LAZY_IMPORTS = {
    "compile": "infc.compiler.build",
    "evaluate": "infc.evaluation.scoring",
    "AsyncEngine": "infc.runtime.engine",
    "Engine": "infc.runtime.engine",
    "Completion": "infc.runtime.requests.outputs",
    "Delta": "infc.runtime.requests.outputs",
    "Request": "infc.runtime.requests.request",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'infc' has no attribute {name!r}")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)
