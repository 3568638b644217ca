"""The executable's entry point. It makes up for what PyInstaller's launcher changes, and runs the command line."""

import ctypes
import os
import runpy
import signal
import sys
import time
from pathlib import Path
from types import FrameType

from infc.__main__ import main, survive_reloads

_PR_SET_PDEATHSIG = 1
_ECHO_SECONDS = 0.25
_CERTIFICATE_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


def restore_library_path() -> None:
    """The loader has read the launcher's path already. Programs that libraries start need the user's."""
    os.environ.pop("LD_LIBRARY_PATH", None)
    if original := os.environ.pop("LD_LIBRARY_PATH_ORIG", None):
        os.environ["LD_LIBRARY_PATH"] = original


def end_with_launcher() -> None:
    """The launcher cannot pass SIGKILL on, and an orphan would keep its port and the cards' memory."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


def interrupt_once() -> None:
    """Ctrl-C arrives from the terminal, and again from the launcher. The second would end a chat."""
    last = float("-inf")

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal last
        if (now := time.monotonic()) - last > _ECHO_SECONDS:
            last = now
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)


def find_certificates() -> None:
    """The bundled OpenSSL looks where the build machine's distribution keeps them."""
    import ssl

    paths = ssl.get_default_verify_paths()
    if paths.cafile or paths.openssl_capath_env in os.environ:
        return
    if found := next((name for name in _CERTIFICATE_FILES if Path(name).is_file()), None):
        os.environ.setdefault(paths.openssl_cafile_env, found)


if __name__ == "__main__":
    survive_reloads()
    restore_library_path()
    end_with_launcher()
    if sys.argv[1:4] == ["-P", "-m", "infc.runtime.chat.rendering.pdf"]:
        # The server starts its own program to read a PDF, and here that is this executable.
        runpy.run_module(sys.argv[3], run_name="__main__")
        sys.exit()
    interrupt_once()
    find_certificates()
    main()
