"""The errors and warnings that users see. Each message gives the cause and the fix."""

import errno
import logging
import os
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

NO_SPACE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_OS_ADVICE = {
    errno.ENOSPC: "Free some space on that disk, or choose another.",
    errno.EDQUOT: "Remove some of your files from that disk, or choose another.",
    errno.EFBIG: "Check `ulimit -f`, or choose a file system that takes larger files.",
    errno.EACCES: "Check its permissions and those of its folders, or choose another path.",
    errno.EROFS: "Choose a path that can be written.",
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "A part of the path is a file, where a folder is needed.",
    errno.EEXIST: "A file is there, where a folder is needed.",
    errno.EISDIR: "Give a file.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.EMFILE: "Raise `ulimit -n`.",
    errno.EIO: "The disk or its connection may be failing; see `dmesg`.",
}
warn = logging.getLogger("infc").warning


class InfcError(Exception):
    """An error that the user can fix. The command line prints it and exits 2."""


class RequestError(InfcError):
    """A fault of one request, which leaves the engine and other requests unharmed."""


class PromptTooLong(RequestError):
    """A prompt exceeds the context. `tokens` is a lower bound if it was far too long to count."""

    def __init__(self, message: str, tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.limit = tokens, limit


class QueueFull(RequestError):
    """Too many requests are waiting. The same one may succeed later."""

    def __init__(self, message: str, retry_seconds: int = 1) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class DamagedArtifact(InfcError):
    """A file of an artifact is missing, or holds other bytes than its manifest names."""


class WeightsChanged(InfcError):
    """A mapped weight file may have been written during a step, so that step's results must not be used."""


class DeviceError(InfcError):
    """The driver or a device failed."""


class StuckError(DeviceError):
    """A step or a kernel never ended. Nothing can wait for it, so the process must end without cleaning up."""


def explain_validation_error(error: "ValidationError", spellings: Mapping[str, str] | None = None) -> str:
    """Put pydantic's findings on one line, each with the field that it concerns."""
    findings = []
    for finding in error.errors()[:4]:
        field = ".".join((spellings or {}).get(part, part) for part in map(str, finding["loc"]))
        message = finding["msg"].removeprefix("Value error, ")
        findings.append(f"{field}: {message}" if field else message)
    return "; ".join(findings)


def explain_process_failure(status: int, output: str) -> str | None:
    """Why a compiler's process failed, if the cause was the machine and not the compiler."""
    if status == -signal.SIGKILL or "Killed" in output:
        return "It was killed, as Linux does when memory runs out; see `dmesg`."
    if os.strerror(errno.ENOSPC) in output:
        return "A disk is full: check those of the build cache, $HOME and $TMPDIR."
    return None


def explain_os_error(error: OSError, place: object = None) -> str:
    """The path, the system's own words, and advice only where it fits them. `place` replaces the error's path."""
    # A copy names its source first, and it is the destination that has no room.
    place = place or (error.errno in NO_SPACE_ERRNOS and error.filename2) or error.filename
    cause = f"{error.strerror or error}".rstrip(".")
    return f"{f'{place}: ' if place else ''}{cause}. {_OS_ADVICE.get(error.errno or 0, '')}".rstrip()
