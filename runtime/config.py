"""An engine's configuration, which is checked before anything is loaded."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal, Self, TypedDict, get_args

from infc.artifact.step import MAX_SEQUENCES
from infc.errors import InfcError
from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.devices.registry import DeviceChoice, parse_device
from infc.utils.sizes import GB, parse_size

PathLike = str | os.PathLike[str]
SpeculationMode = Literal["auto", "off", "ngram", "draft"]
MAX_THREADS, MAX_WORKERS = 1024, 256
_DEFAULT_DISK_BYTES, _DEFAULT_PREFILL_FROM = 16 * GB, 512


class EngineOptions(TypedDict, total=False):
    """The keywords of `Engine`, which are the options of `infc run`. A size is in bytes, or like "4GB"."""

    device: DeviceChoice
    cpu_fallback: bool
    threads: int | None
    overlap: bool
    weights_from: PathLike | Sequence[PathLike] | None
    max_batch: int | None
    max_queue: int
    step_budget: float | None
    kv_memory: float | str | None
    expert_cache: float | str | None
    ram_cache: float | str | None
    disk_cache: PathLike | None
    disk_cache_size: float | str | None
    disk_cache_key: str | bytes | None
    speculate: SpeculationMode
    ngram_corpus: PathLike | Sequence[PathLike] | None
    cluster: str | None
    replicas: int
    prefill: PathLike | None
    prefill_workers: int
    prefill_from: int
    step_timeout: float


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The `EngineOptions` with their defaults, checked, and with sizes in bytes and paths in tuples."""

    device: DeviceChoice = "auto"
    cpu_fallback: bool = True
    """Whether an artifact for cards may run on the CPU of a machine that has none."""
    threads: int | None = None
    overlap: bool = True
    weights_from: Sequence[PathLike] = ()

    max_batch: int = MAX_SEQUENCES
    max_queue: int = 1024
    step_budget: float | None = None
    """In milliseconds."""

    kv_memory: int | None = None
    expert_cache: int | None = None
    """On each card that has one."""
    ram_cache: int | None = None
    disk_cache: PathLike | None = None
    disk_cache_size: int | None = None
    disk_cache_key: str | bytes | None = field(default=None, repr=False)
    """The passphrase itself. The default is $INFC_DISK_CACHE_KEY."""

    speculate: SpeculationMode = "auto"
    ngram_corpus: Sequence[PathLike] = ()

    cluster: str | None = None
    replicas: int = 1
    prefill: PathLike | None = None
    prefill_workers: int = 1
    prefill_from: int = _DEFAULT_PREFILL_FROM
    step_timeout: float = 120
    """Of several workers, one whose step takes more seconds than this is restarted."""

    def __post_init__(self) -> None:
        normalize = partial(object.__setattr__, self)
        for name in "kv_memory", "expert_cache", "ram_cache", "disk_cache_size":
            normalize(name, _bytes(getattr(self, name)))
        for name in "weights_from", "ngram_corpus":
            paths = getattr(self, name)
            normalize(name, (paths,) if isinstance(paths, str | os.PathLike) else tuple(paths or ()))
        if self.max_batch is None:
            normalize("max_batch", MAX_SEQUENCES)
        if self.disk_cache and self.disk_cache_key is None and "INFC_DISK_CACHE_KEY" in os.environ:
            normalize("disk_cache_key", os.environ["INFC_DISK_CACHE_KEY"].strip())
        self._check_engine()
        self._check_fleet()

    def with_options(self, options: Mapping[str, Any]) -> Self:
        if name := next((name for name in options if name not in vars(self)), None):
            hint = "".join(f" Did you mean {meant!r}?" for meant in get_close_matches(name, vars(self), 1))
            raise TypeError(f"Engine has no option {name!r}.{hint}")
        return replace(self, **options)

    def _check_engine(self) -> None:
        parse_device(self.device)
        if self.speculate not in (modes := get_args(SpeculationMode)):
            raise InfcError(f"Unknown --speculate {self.speculate!r}. Choose from {', '.join(modes)}.")
        if not isinstance(self.overlap, bool):
            raise InfcError(f"overlap must be True or False, not {self.overlap!r}.")
        _check_count("--max-batch", self.max_batch, 1, MAX_SEQUENCES)
        _check_count("--max-queue", self.max_queue, 0, 1 << 16)
        _check_count("--threads", self.threads, 1, MAX_THREADS)
        if self.step_budget is not None and not 0 < self.step_budget < math.inf:
            raise InfcError(
                f"--step-budget must be a number of milliseconds above 0, not {self.step_budget}."
            )
        if not self.disk_cache and (self.disk_cache_size is not None or self.disk_cache_key is not None):
            raise InfcError(
                "--disk-cache-size and --disk-cache-key describe a disk cache. Add --disk-cache DIR."
            )
        if self.disk_cache_key is not None and not self.disk_cache_key:
            raise InfcError("The disk cache's key is empty. Give a passphrase, or leave the key out.")
        if self.ngram_corpus and self.speculate in ("off", "draft"):
            raise InfcError(f"--speculate {self.speculate} uses no n-grams, so leave out --ngram-corpus.")

    def _check_fleet(self) -> None:
        _check_count("--replicas", self.replicas, 1, MAX_WORKERS)
        _check_count("--prefill-workers", self.prefill_workers, 1, MAX_WORKERS)
        _check_count("--prefill-from", self.prefill_from, PAGE_TOKENS, 1 << 24)
        if self.prefill is None and (self.prefill_workers, self.prefill_from) != (1, _DEFAULT_PREFILL_FROM):
            raise InfcError(
                "--prefill-workers and --prefill-from describe split prefill. Add --prefill ARTIFACT."
            )
        if not self.step_timeout > 0:
            raise InfcError(f"--step-timeout must be a number of seconds above 0, not {self.step_timeout}.")

    @property
    def is_fleet(self) -> bool:
        """Whether the engine runs as workers behind a replica client."""
        return self.cluster is not None or self.replicas > 1 or self.prefill is not None

    @property
    def max_open(self) -> int:
        """The most choices that may be running or waiting at once."""
        return self.max_batch * self.replicas + self.max_queue

    @property
    def disk_cache_bytes(self) -> int:
        return _DEFAULT_DISK_BYTES if self.disk_cache_size is None else self.disk_cache_size


def _check_count(flag: str, value: int | None, low: int, high: int) -> None:
    if value is not None and not (isinstance(value, int) and low <= value <= high):
        raise InfcError(f"{flag} must be between {low} and {high}, not {value}.")


def _bytes(size: float | str | None) -> int | None:
    if isinstance(size, str):
        return parse_size(size, minimum=0)
    if size is not None and not 0 <= size < math.inf:
        raise InfcError(f"{size} is not a size. Give a number of bytes, or a text like 20GB.")
    return None if size is None else int(size)
