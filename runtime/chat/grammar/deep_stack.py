"""Gives llguidance the stack that a long grammar can need.

It recurses along a grammar's references, so a chain of a thousand would overflow a usual stack and end the process.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")
_USUAL_STACK, _STACK_PER_CHARACTER = 8 << 20, 2048
_sizing = threading.Lock()
"""The size of new threads' stacks is one setting of the process."""


def with_stack_for(source: str, task: Callable[[], _Result]) -> _Result:
    with ThreadPoolExecutor(1, "infc-grammar") as thread:
        with _sizing:
            usual = threading.stack_size(_USUAL_STACK + _STACK_PER_CHARACTER * len(source))
            try:
                running = thread.submit(task)
            finally:
                threading.stack_size(usual)
        return running.result()
