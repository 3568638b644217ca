"""A pytest plugin that orders all tests for CI, so that both cores are busy until the end.

With `--deadline` and xdist's `--dist loadgroup --no-loadscope-reorder`, each file's tests stay together, and the files
with slow tests come first. The tests marked `exhaustive` come last, and those that cannot start in time are
skipped. Their order is random, so that machines with no compiled kernels do not all miss the same ones.
"""

import random
import time

import pytest

from declared_skips import OUT_OF_TIME


def pytest_addoption(parser):
    parser.addoption("--deadline", type=int, metavar="UNIX_TIME", help="Start no exhaustive test after this.")


def _is_exhaustive(item):
    return bool(item.get_closest_marker("exhaustive"))


def pytest_collection_modifyitems(config, items):
    if (deadline := config.getoption("deadline")) is None:
        return
    required, exhaustive = (
        [item for item in items if not _is_exhaustive(item)],
        list(filter(_is_exhaustive, items)),
    )
    slow_files = {item.path for item in required if item.get_closest_marker("slow")}
    required.sort(key=lambda item: item.path not in slow_files)
    for item in required:
        item.add_marker(pytest.mark.xdist_group(str(item.path)))
    # Every worker must find the same order.
    random.Random(deadline).shuffle(exhaustive)
    items[:] = required + exhaustive


def pytest_runtest_setup(item):
    deadline = item.config.getoption("deadline")
    if deadline is not None and _is_exhaustive(item) and time.time() > deadline:
        pytest.skip(OUT_OF_TIME)
