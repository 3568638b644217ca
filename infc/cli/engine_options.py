"""The options that choose where an artifact runs, and the engine that they open."""

import codecs
import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from infc.cli.build_options import BUILD_NAMES, BUILD_OPTIONS, artifact_for
from infc.cli.options import cache_option, weights_option
from infc.cli.terminal import progress_bars
from infc.errors import InfcError

if TYPE_CHECKING:
    from infc.runtime.devices.cuda.driver import Driver
    from infc.runtime.engine import Engine
    from infc.runtime.fleet.cluster_backend import DriverMaker

_SIMULATED_KV_MEMORY = "256MB"
"""A simulated card's memory is this process's, so its pool does not fill the card."""
_OPTIONS = (
    click.option(
        "--device",
        type=click.Choice(["auto", "cpu", "simulated"]),
        default="auto",
        help="simulated runs the GPU kernels' PTX on the CPU, and suits small models.",
    ),
    click.option("--threads", type=int, help="CPU threads.  [default: one for each core]"),
    click.option("--max-batch", type=int, default=256, show_default=True, help="Requests that run at once."),
    click.option(
        "--step-budget",
        type=float,
        metavar="MS",
        help="The longest step that reads prompts.  [default: learned from measured steps]",
    ),
    click.option(
        "--kv-memory", metavar="SIZE", help="Memory for the KV cache, like 4GB.  [default: what is free]"
    ),
    click.option(
        "--ram-cache",
        metavar="SIZE",
        help="RAM for evicted pages, or 0.  [default: an eighth of it, with cards]",
    ),
    click.option("--disk-cache", metavar="DIR", help="Keep pages in this folder too, across restarts."),
    click.option("--disk-cache-size", metavar="SIZE", help="The folder's cap.  [default: 16GB]"),
    click.option(
        "--disk-cache-key",
        type=click.File("rb"),
        metavar="FILE",
        help="Encrypt the folder with the passphrase in this file.  [default: $INFC_DISK_CACHE_KEY]",
    ),
    click.option(
        "--speculate",
        type=click.Choice(["auto", "off", "ngram", "draft"]),
        default="auto",
        show_default=True,
        help="Where drafts come from. It never changes an answer.",
    ),
    click.option(
        "--ngram-corpus",
        metavar="PATH",
        multiple=True,
        help="A text file or source tree to draft from. May be repeated.",
    ),
    click.option(
        "--overlap/--no-overlap",
        default=True,
        help="Let a kernel start while the one before ends, from sm_90.  [default: overlap]",
    ),
    click.option(
        "--cluster", metavar="ADDRESS", help="Use the machines of this Ray cluster: HOST:PORT, or auto."
    ),
    click.option(
        "--replicas", type=int, default=1, show_default=True, help="Copies, each on its own devices."
    ),
    click.option(
        "--prefill", metavar="ARTIFACT", help="Read long prompts with this artifact, on other devices."
    ),
    click.option(
        "--prefill-workers", type=int, default=1, show_default=True, help="Copies of that artifact."
    ),
    click.option(
        "--prefill-from",
        type=int,
        default=512,
        show_default=True,
        metavar="TOKENS",
        help="The fewest uncached tokens that make a prompt long.",
    ),
    weights_option,
    cache_option,
    *BUILD_OPTIONS,
)


def engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options. The command gets them as one dictionary, `placement`."""

    def gathered(**arguments: Any) -> None:
        command(placement={name: arguments.pop(name) for name in names}, **arguments)

    for option in reversed(_OPTIONS):
        gathered = option(gathered)
    names = [option.name for option in gathered.__click_params__ if option.expose_value]  # type: ignore[attr-defined]
    gathered.__doc__ = command.__doc__
    return gathered


def open_engine(name: str, device: str, **options: Any) -> "Engine":
    building = {key: options.pop(key) for key in BUILD_NAMES}
    with ExitStack() as loading:
        with progress_bars(at_once=True) as progress:
            artifact = loading.enter_context(artifact_for(name, device == "cpu", building, progress))
        engine = _load(artifact, device, **options)
        # A replica that starts again reads the artifact again, so a model's stays pinned in the build cache.
        weakref.finalize(engine, loading.pop_all().close)
        return engine


def _load(
    artifact: Path, device: str, kv_memory: str | None, disk_cache_key: BinaryIO | None, **options: Any
) -> "Engine":
    from infc.runtime.engine import Engine

    if disk_cache_key:
        # Editors add a byte order mark or a line end, which must not make it another key.
        options["disk_cache_key"] = disk_cache_key.read(1 << 16).removeprefix(codecs.BOM_UTF8).strip()
    if device == "simulated":
        options["driver"], kv_memory = (
            _simulator(artifact, options.get("prefill")),
            kv_memory or _SIMULATED_KV_MEMORY,
        )
    with progress_bars() as progress:
        return Engine(
            artifact,
            device="cpu" if device == "cpu" else "auto",
            kv_memory=kv_memory,
            progress=progress,
            **options,
        )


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
