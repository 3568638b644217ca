"""`infc serve`"""

import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import click

from infc.cli.engine_options import ENGINE_OPTIONS, ENGINE_SECTIONS, open_engine
from infc.cli.options import ANY_PATH, command_with, option, pop_options
from infc.cli.server_config import mentions_keys, read_keys, use_config
from infc.cli.terminal import print_note, print_status, server_log
from infc.errors import InfcError, StuckError


@command_with(
    option(
        "--config",
        type=ANY_PATH,
        metavar="FILE",
        is_eager=True,
        callback=use_config,
        help="A TOML file with any of these options, the artifact and named keys. The command line overrides it.",
    ),
    option("--host", default="127.0.0.1", help="The address to listen on."),
    option("--port", type=click.IntRange(0, 65535), default=8000, help="The port, or 0 for any free one."),
    option(
        "--api-key",
        metavar="KEY",
        multiple=True,
        help="A key that clients must send. May be repeated, and $INFC_API_KEY adds more.",
    ),
    option(
        "--api-key-file",
        type=ANY_PATH,
        metavar="FILE",
        multiple=True,
        help="A file with one key on each line, and # comments. May be repeated. SIGHUP reads it again.",
    ),
    option("--alias", metavar="NAME", help="The model's name in responses.  [default: the artifact's]"),
    option(
        "--cors-origin",
        metavar="URL",
        multiple=True,
        help="A site whose pages may call the server, or *. May be repeated.",
    ),
    option(
        "--allowed-host",
        metavar="NAME",
        multiple=True,
        help="A name by which a server with no keys is reached, like llm.example.com or *.example.com. "
        "May be repeated.",
    ),
    option("--check", is_flag=True, help="Read the options and the keys, and exit."),
    option(
        "--reasoning-budget",
        type=click.IntRange(0),
        metavar="TOKENS",
        help="The most reasoning for a request that gives no budget. 0 switches it off.  [default: no limit]",
    ),
    option("--max-queue", default=1024, help="Requests that may wait beyond --max-batch. Others get a 429."),
    option(
        "--drain-seconds",
        type=click.FloatRange(0),
        default=30,
        help="How long open requests may go on after SIGTERM.",
    ),
    option(
        "--step-timeout",
        type=click.FloatRange(0, min_open=True),
        default=120,
        metavar="SECONDS",
        help="A step that takes longer ends the server, or restarts one of several workers.",
    ),
    sections=ENGINE_SECTIONS,
)
@click.argument("artifact", type=ANY_PATH)
def command(
    artifact: str,
    config: str | None,
    host: str,
    port: int,
    api_key: tuple[str, ...],
    api_key_file: tuple[str, ...],
    cors_origin: tuple[str, ...],
    allowed_host: tuple[str, ...],
    check: bool,
    max_queue: int,
    **others: Any,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page. It prints its address once it is ready.

    ARTIFACT may also be a model, which is compiled through the build cache.
    """
    import asyncio

    from infc.runtime.server.accounts import Keyring
    from infc.runtime.server.config import ServerConfig
    from infc.runtime.server.launcher import bind, is_loopback, serve

    engine_options = pop_options(others, ENGINE_OPTIONS)
    keyring = Keyring()
    # From before the first reading, so that no reload is lost.
    signal.signal(signal.SIGHUP, lambda number, frame: setattr(keyring, "is_stale", True))
    keyring.read = partial(read_keys, api_key, api_key_file, config)
    keyring.reload()
    if check:
        print_status(f"The options can be read, and there are {len(keyring)} keys.")
        return
    if not keyring.is_required and (api_key_file or mentions_keys(config)):
        raise InfcError(
            f"{', '.join(api_key_file) or config} gives no keys. Add one, or leave the setting out."
        )
    settings = ServerConfig(
        keyring, cors_origins=cors_origin, host=host, allowed_hosts=allowed_host, **others
    )
    with bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        if not (is_loopback(listener) or keyring.is_required):
            print_note("the server has no API keys, so anyone who can reach it can use it.")
        # The engine's thread must not wait the usual 5 ms for the GIL while the event loop is busy.
        sys.setswitchinterval(0.0005)
        engine_options |= {"max_queue": max_queue, "step_timeout": settings.step_timeout}
        with open_engine(artifact, cpu_fallback=False, **engine_options) as engine:
            workers = engine.statistics().workers

            def ready() -> None:
                name = settings.alias or engine.model.name
                print_status(f"Serving {name}, with a context of {engine.max_context:,} tokens.")
                if engine.model.adapters:
                    print_status(f"Adapters: {', '.join(engine.model.adapters)}.")
                for worker in workers:
                    print_status(worker)
                click.echo(url)
                _tell_systemd("READY=1")

            try:
                with server_log():
                    asyncio.run(serve(engine, listener, ready, settings))
            except StuckError as error:
                print_status(f"error: {error}")
                os._exit(2)


def _tell_systemd(state: str) -> None:
    """As sd_notify(3) does. systemd holds a reload back until the service is ready."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, suppress(OSError):
            channel.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)
