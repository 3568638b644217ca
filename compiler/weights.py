"""Streams a model's weights into an artifact, a few megabytes at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from infc.artifact.formats import FORMATS, ROW_MULTIPLE, packed_shape, round_up
from infc.artifact.manifest import Weight
from infc.artifact.tensor_files import write_tensors
from infc.compiler.c_compiler import CCompiler
from infc.compiler.frontend.source import Source
from infc.compiler.plan import Plan
from infc.compiler.quantizer import NotFinite, Quantizer
from infc.errors import InfcError
from infc.progress import Progress

_PIECE_WEIGHTS = 1 << 21
_PIECES_AHEAD = 32


def write_weights(
    plan: Plan,
    source: Source,
    constants: Mapping[str, np.ndarray],
    folder: Path,
    compiler: CCompiler,
    pool: Executor,
    progress: Progress,
) -> None:
    stored = {name: weight for name, weight in plan.program.weights.items() if weight.file}
    files: dict[str, dict[str, Weight]] = {}
    for name, weight in stored.items():
        files.setdefault(str(weight.file), {})[name] = weight
    formats = {weight.format for weight in stored.values()}
    quantizer = Quantizer((format for name, format in FORMATS.items() if name in formats), compiler)

    def piece(name: str, first: int, end: int | None) -> np.ndarray:
        op = plan.weight_ops[name]
        rows = constants[name] if name in constants else source.rows(op, first, end)
        if stored[name].format == "table":
            return rows.astype(np.float32)
        try:
            return quantizer.pack(FORMATS[stored[name].format], rows)
        except NotFinite:
            raise InfcError(
                f"The tensor {op['tensor']} holds NaN or infinity. Download the checkpoint again."
            ) from None

    def tasks(name: str) -> list[Callable[[], np.ndarray]]:
        if stored[name].format == "table":
            return [partial(piece, name, 0, None)]
        rows, columns = stored[name].shape
        step = round_up(-(-_PIECE_WEIGHTS // columns), ROW_MULTIPLE)
        return [partial(piece, name, first, first + step) for first in range(0, rows, step)]

    # Matrices come first, as their sizes keep every one of them aligned.
    ordered = {
        file: sorted(held, key=lambda name: stored[name].format == "table") for file, held in files.items()
    }
    work = {file: [task for name in names for task in tasks(name)] for file, names in ordered.items()}
    pieces = _in_order(pool, [task for file_tasks in work.values() for task in file_tasks], progress)
    for file, names in ordered.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        header = {name: _stored_as(stored[name]) for name in names}
        write_tensors(folder / file, header, islice(pieces, len(work[file])))


def _stored_as(weight: Weight) -> tuple[str, tuple[int, ...]]:
    if weight.format == "table":
        return "F32", weight.shape
    return "U32", packed_shape(FORMATS[weight.format], *weight.shape)


def _in_order(
    pool: Executor, tasks: list[Callable[[], np.ndarray]], progress: Progress
) -> Iterator[np.ndarray]:
    """Like `pool.map`, but only a few results ahead of the reader."""
    waiting: Iterable[Future[np.ndarray]] = map(pool.submit, tasks)
    running = deque(islice(waiting, _PIECES_AHEAD))
    for done in range(1, len(tasks) + 1):
        result = running.popleft().result()
        running.extend(islice(waiting, 1))
        progress("Packing weights", done, len(tasks))
        yield result
