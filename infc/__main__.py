"""The `infc` command's entry point. It imports nothing slow before it has a handler for SIGHUP."""

import signal
import sys


def survive_reloads() -> None:
    """A server that is told to reload before it has read its keys has nothing to do, but must not end."""
    if sys.argv[1:2] == ["serve"]:
        signal.signal(signal.SIGHUP, lambda number, frame: None)


def main() -> None:
    survive_reloads()
    from infc.cli import main

    main()


if __name__ == "__main__":
    main()
