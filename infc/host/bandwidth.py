"""Measures how fast this machine's cores read its RAM."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from infc.host.processor import last_level_cache_bytes, usable_cores, usable_memory

_ROUNDS = 4


def ram_bytes_per_second() -> float:
    """The best of a few rounds, in which every core reads its part of far more than the caches hold."""
    cores, size = usable_cores(), min(max(8 * last_level_cache_bytes(), 256 << 20), usable_memory() // 8)
    with ThreadPoolExecutor(cores) as pool:
        parts = list(pool.map(lambda _: np.ones(size // 4 // cores, np.float32), range(cores)))

        def seconds() -> float:
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            return time.perf_counter() - began

        return size / min(seconds() for _ in range(_ROUNDS))
