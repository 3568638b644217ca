"""Executes a generated Triton source, for the compiler. Running an artifact never does."""

import hashlib
import linecache
from typing import Any


def load_source(source: str) -> dict[str, Any]:
    """The module's names. Triton reads a function's text through `linecache`, so no file is needed."""
    name = "infc_kernel_" + hashlib.sha256(source.encode()).hexdigest()[:16]
    linecache.cache[f"{name}.py"] = len(source), None, source.splitlines(keepends=True), f"{name}.py"
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"{name}.py", "exec", dont_inherit=True), namespace)
    return namespace
