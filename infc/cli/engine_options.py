"""The options that choose where an artifact runs, and the engine that they open."""

import codecs
import logging
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from infc.cli.build_options import BUILD_OPTIONS, BUILD_SECTION, artifact_for
from infc.cli.options import (
    ANY_PATH,
    THREADS_OPTION,
    WEIGHTS_OPTION,
    device_option,
    engine_device,
    option,
    pop_options,
)
from infc.cli.terminal import progress_bars
from infc.errors import InfcError

if TYPE_CHECKING:
    from infc.runtime.devices.registry import Driver, DriverMaker
    from infc.runtime.engine import Engine

_SIMULATED_KV_MEMORY = "256MB"
"""A simulated card's memory is this process's, so its pool does not fill the card."""
_OPTIONS = (
    device_option(
        "cpu leaves the cards unused. simulated runs their kernels' PTX on the CPU, for small models."
    ),
    THREADS_OPTION,
    option("--max-batch", default=256, help="Requests that run at once, up to 256."),
    option(
        "--step-budget",
        type=float,
        metavar="MS",
        help="The longest that one stage may spend on a step with prefill.  [default: learned from measured steps]",
    ),
    option(
        "--kv-memory",
        metavar="SIZE",
        help="Memory for the KV cache over all stages, like 4GB.  [default: what is free on cards, or half the RAM]",
    ),
    option(
        "--expert-cache",
        metavar="SIZE",
        help="Memory on each card for the experts of a model that has others in RAM.  [default: what KV leaves]",
    ),
    option(
        "--ram-cache",
        metavar="SIZE",
        help="RAM for evicted KV pages, or 0.  [default: an eighth of the RAM with cards, else 0]",
    ),
    option("--disk-cache", type=ANY_PATH, metavar="DIR", help="Keep KV pages here too, across restarts."),
    option("--disk-cache-size", metavar="SIZE", help="The most that the disk cache holds.  [default: 16GB]"),
    option(
        "--disk-cache-key",
        type=click.File("rb"),
        metavar="FILE",
        help="Encrypt the disk cache with the passphrase in this file.  [default: $INFC_DISK_CACHE_KEY]",
    ),
    option(
        "--speculate",
        type=click.Choice(["auto", "off", "ngram", "draft"]),
        default="auto",
        help="Where draft tokens come from. It never changes an answer.",
    ),
    option(
        "--ngram-corpus",
        type=ANY_PATH,
        multiple=True,
        help="A text file or source tree to draft from. May be repeated.",
    ),
    option(
        "--overlap/--no-overlap",
        default=True,
        help="Let a kernel start while the one before ends, from sm_90.",
    ),
    option("--cluster", metavar="ADDRESS", help="Use the machines of this Ray cluster: HOST:PORT, or auto."),
    option("--replicas", default=1, help="Copies of the model, each on its own devices."),
    option(
        "--prefill",
        type=ANY_PATH,
        metavar="ARTIFACT",
        help="Prefill long prompts with this artifact, on other devices.",
    ),
    option("--prefill-workers", default=1, help="Copies of the --prefill artifact."),
    option(
        "--prefill-from",
        default=512,
        metavar="TOKENS",
        help="A prompt with at least this many uncached tokens goes to a prefill worker.",
    ),
    WEIGHTS_OPTION,
)
ENGINE_SECTIONS = {"Engine options": _OPTIONS, **BUILD_SECTION}
ENGINE_OPTIONS = *_OPTIONS, *BUILD_OPTIONS


def open_engine(name: str, device: str, **options: Any) -> "Engine":
    """Open an artifact, or compile a model and open that. `options` has values of `ENGINE_OPTIONS`."""
    building = pop_options(options, BUILD_OPTIONS)
    with ExitStack() as loading:
        with progress_bars(at_once=True) as progress:
            artifact = loading.enter_context(artifact_for(name, device, building, progress))
        engine = _load(artifact, device, **options)
        # A replica that starts again reads the artifact again, so a model's stays pinned in the build cache.
        weakref.finalize(engine, loading.pop_all().close)
        return engine


def _load(artifact: Path, device: str, disk_cache_key: BinaryIO | None = None, **options: Any) -> "Engine":
    from infc.runtime.config import EngineConfig
    from infc.runtime.devices.registry import parse_device
    from infc.runtime.engine import Engine

    driver = None
    if disk_cache_key:
        # Editors add a byte order mark or a line end, which must not make it another key.
        options["disk_cache_key"] = disk_cache_key.read(1 << 16).removeprefix(codecs.BOM_UTF8).strip()
    if device == "simulated":
        driver = _simulator(artifact, options.get("prefill"))
        options["kv_memory"] = options.get("kv_memory") or _SIMULATED_KV_MEMORY
    config = EngineConfig(device=parse_device(engine_device(device)), **options)
    with progress_bars() as progress:
        return Engine(artifact, config, driver=driver, progress=progress)


def simulated_driver(artifact: Path) -> "Driver":
    from infc.runtime.loading.migration import open_artifact

    return _simulator(artifact)([open_artifact(artifact)])


def _simulator(*artifacts: Path | str | None) -> "DriverMaker":
    from infc.artifact.reader import Artifact

    if not any(Artifact(artifact, to_run=False).manifest.cards for artifact in artifacts if artifact):
        raise InfcError("This artifact has no GPU kernels to simulate. Compile it with a card as --target.")
    from infc.simulator.driver import SimulatedDriver

    logging.getLogger("infc").warning("The cards are simulated: their kernels' PTX runs on the CPU.")
    return SimulatedDriver.for_artifacts
