"""The options that choose where an artifact runs, and the engine that they open."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from infc.cli.terminal import progress_bars
from infc.errors import InfcError

if TYPE_CHECKING:
    from infc.runtime.engine import Engine

_SIMULATED_KV_MEMORY = "256MB"
"""A simulated card's memory is this process's, so its pool does not fill the card."""


def engine_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--kv-memory", metavar="SIZE", help="Memory for the KV cache, like 4GB.  [default: what is free]"
        ),
        click.option(
            "--max-batch", type=int, default=256, show_default=True, help="Requests that run at once."
        ),
        click.option("--threads", type=int, help="CPU threads.  [default: one for each core]"),
        click.option(
            "--device",
            type=click.Choice(["auto", "cpu", "simulated"]),
            default="auto",
            help="simulated interprets the GPU kernels, and suits only toy models.",
        ),
    ):
        command = option(command)
    return command


def open_engine(artifact: str, device: str, kv_memory: str | None, **options: Any) -> "Engine":
    from infc.artifact.reader import Artifact
    from infc.runtime.engine import Engine

    if device == "simulated":
        if not (opened := Artifact(artifact)).manifest.cards:
            raise InfcError(
                "This artifact has no GPU kernels to simulate. Compile it with a card as --target."
            )
        from infc.simulator.driver import SimulatedDriver

        logging.getLogger("infc").warning(
            "The cards are simulated: kernels run in Triton's interpreter, on the CPU."
        )
        options["driver"], kv_memory = SimulatedDriver.for_artifact(opened), kv_memory or _SIMULATED_KV_MEMORY
    with progress_bars() as progress:
        return Engine(
            artifact,
            device="cpu" if device == "cpu" else "auto",
            kv_memory=kv_memory,
            progress=progress,
            **options,
        )
