"""The command line. Each command is one file, which imports what is slow only when it runs."""

import io
import os
import resource
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from infc.cli.terminal import print_status, show_notices
from infc.errors import InfcError, StuckError, explain_os_error
from infc.version import __version__

_COMMANDS = {
    "compile": "Build an artifact from a model, or from another artifact. No GPU is needed.",
    "run": "Answer a prompt, a file of requests or a chat.",
    "serve": "Serve OpenAI's and Anthropic's APIs, and a chat page.",
    "bench": "Measure an artifact or a server under load.",
    "eval": "Measure an artifact's quality.",
    "inspect": "Show an artifact's stages, memory and kernels.",
    "tokenize": "Print the token ids of some texts.",
    "tune": "Time an artifact's kernels, for the next build.",
    "cache": "Show or shrink the build cache.",
    "targets": "List the devices that infc compiles for.",
    "selftest": "Check the kernels on this machine's devices.",
}
_OPEN_FILES = 65536


class _LazyGroup(click.Group):
    """Imports only the command that is run, and turns its errors into a message and exit status 2."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        command = import_module(f"infc.cli.commands.{name}").command
        command.name = name
        return command

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except StuckError as error:
            print_status(f"error: {error}")
            os._exit(2)
        except InfcError as error:
            message = str(error)
        except ModuleNotFoundError as error:
            message = (
                f"This needs {error.name}, which is not installed. Running artifacts takes runtime/requirements.txt, "
                "and compiling also takes compiler/requirements.txt. `pip install .` in a clone installs both."
            )
            if getattr(sys, "frozen", False):
                message = (
                    f"This executable only runs artifacts, and has no {error.name}. "
                    "To compile, test or simulate kernels, install infc with pip."
                )
        except BrokenPipeError:
            raise
        except OSError as error:
            message = explain_os_error(error)
        except MemoryError as error:
            message = f"This machine has run out of memory. {error}".rstrip()
        except KeyboardInterrupt:
            print_status("\nInterrupted.")
            sys.exit(130)
        print_status(f"error: {message}")
        sys.exit(2)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="infc")
def infc() -> None:
    """Compile language models for the cards you have, and run them."""
    show_notices()


def _allow_more_open_files() -> None:
    """A shell's usual 1,024 are fewer than the connections that a server queues."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def main() -> None:
    # Libraries' notices and idle threads would only get in the way.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Leaving by an exception tidies up a build that is under way.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    _allow_more_open_files()
    infc(prog_name="infc")
