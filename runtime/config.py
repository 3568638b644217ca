"""An engine's options, checked before anything is loaded."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from infc.artifact.step import MAX_SEQUENCES
from infc.errors import InfcError
from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.speculation.policy import Mode
from infc.utils.sizes import GB, parse_size

PathLike = str | os.PathLike[str]
Size = float | str
"""Bytes, or a size like "4GB"."""
MAX_THREADS = 1024
MAX_WORKERS = 256
DEFAULT_QUEUE, DEFAULT_DISK_BYTES = 1024, 16 * GB
DEFAULT_PREFILL_FROM, DEFAULT_STEP_TIMEOUT = 512, 120


@dataclass(frozen=True)
class EngineConfig:
    device: Literal["auto", "cpu"]
    threads: int | None
    max_batch: int | None
    max_queue: int
    step_budget: float | None
    kv_memory: Size | None
    ram_cache: Size | None
    disk_cache: PathLike | None
    disk_cache_size: Size | None
    disk_cache_key: str | bytes | None = field(repr=False)
    speculate: Mode
    ngram_corpus: Sequence[PathLike]
    overlap: bool

    def __post_init__(self) -> None:
        if self.device not in ("auto", "cpu"):
            raise InfcError(f'Unknown device {self.device!r}. Choose "auto" or "cpu".')
        if self.speculate not in get_args(Mode):
            raise InfcError(
                f"Unknown --speculate {self.speculate!r}. Choose from {', '.join(get_args(Mode))}."
            )
        if not isinstance(self.overlap, bool):
            raise InfcError(f"overlap must be True or False, not {self.overlap!r}.")
        _check_count("--max-batch", self.max_batch, 1, MAX_SEQUENCES)
        _check_count("--max-queue", self.max_queue, 0, 1 << 16)
        _check_count("--threads", self.threads, 1, MAX_THREADS)
        if self.step_budget is not None and not 0 < self.step_budget < math.inf:
            raise InfcError(
                f"--step-budget must be a number of milliseconds above 0, not {self.step_budget}."
            )
        for size in self.kv_memory, self.ram_cache, self.disk_cache_size:
            size_in_bytes(size)
        if not self.disk_cache and (self.disk_cache_size is not None or self.disk_cache_key is not None):
            raise InfcError(
                "--disk-cache-size and --disk-cache-key describe a disk cache. Add --disk-cache DIR."
            )
        if self.disk_cache_key is not None and not self.disk_cache_key:
            raise InfcError("The disk cache's key is empty. Give a passphrase, or leave the key out.")
        if self.ngram_corpus and self.speculate in ("off", "draft"):
            raise InfcError(f"--speculate {self.speculate} uses no n-grams, so leave out --ngram-corpus.")


@dataclass(frozen=True)
class Spread:
    """The options that make a fleet of one engine."""

    cluster: str | None
    replicas: int
    prefill: PathLike | None
    prefill_workers: int
    prefill_from: int
    step_timeout: float

    def __post_init__(self) -> None:
        _check_count("--replicas", self.replicas, 1, MAX_WORKERS)
        _check_count("--prefill-workers", self.prefill_workers, 1, MAX_WORKERS)
        _check_count("--prefill-from", self.prefill_from, PAGE_TOKENS, 1 << 24)
        if self.prefill is None and (self.prefill_workers, self.prefill_from) != (1, DEFAULT_PREFILL_FROM):
            raise InfcError(
                "--prefill-workers and --prefill-from describe split prefill. Add --prefill ARTIFACT."
            )
        if not self.step_timeout > 0:
            raise InfcError(f"--step-timeout must be a number of seconds above 0, not {self.step_timeout}.")

    @property
    def is_fleet(self) -> bool:
        return self.cluster is not None or self.replicas > 1 or self.prefill is not None


def _check_count(flag: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not (isinstance(value, int) and least <= value <= most):
        raise InfcError(f"{flag} must be between {least} and {most}, not {value}.")


def size_in_bytes(size: Size | None) -> int | None:
    if isinstance(size, str):
        return parse_size(size, least=0)
    if size is not None and not 0 <= size < math.inf:
        raise InfcError(f"{size} is not a size. Give a number of bytes, or a text like 20GB.")
    return None if size is None else int(size)
