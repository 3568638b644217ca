"""Extracts the text of PDFs. A small file can take any time and memory, so each is read by a process with limits.

Run as a module, this file is that process. It reads a PDF from standard input, and writes JSON to standard output.
"""

import hashlib
import io
import json
import os
import resource
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

CPU_SECONDS, REQUEST_SECONDS = 20, 120
"""The processor time for one file, and the time by the clock for all the new files of one request."""
_MEMORY = 512 << 20
_PROCESSES = 2
_MAX_TEXT_LENGTH, _CACHED_CHARACTERS, _CACHED_FILES = 4 << 20, 16 << 20, 1024
_TOO_LARGE = "it is too large or too complex"

_Extracted = tuple[str, str]
"""The text, or else why there is none."""


class UnreadableFile(Exception):
    """A file that gives no text. The message says why, as a clause."""

    def __init__(self, subject: str, cause: str) -> None:
        super().__init__(cause)
        self.subject = subject


@contextmanager
def _held(semaphore: threading.Semaphore, deadline: float) -> Iterator[None]:
    if (left := deadline - time.monotonic()) <= 0 or not semaphore.acquire(timeout=left):
        raise TimeoutError
    try:
        yield
    finally:
        semaphore.release()


class PdfCache:
    """Keeps the latest texts, since a client sends its files again in every turn."""

    def __init__(self) -> None:
        self._texts: OrderedDict[tuple[str | None, bytes], _Extracted] = OrderedDict()
        self._lock, self._processes = threading.Lock(), threading.Semaphore(_PROCESSES)
        self._tenant_slots: WeakValueDictionary[str | None, threading.Semaphore] = WeakValueDictionary()
        """A tenant has one process at a time, which leaves one for the others."""

    def text(self, data: bytes, tenant: str | None, deadline: float) -> str:
        text, cause = self._extracted(data, tenant, deadline)
        if cause:
            raise UnreadableFile("PDF", cause)
        return text

    def _extracted(self, data: bytes, tenant: str | None, deadline: float) -> _Extracted:
        """A PDF's text. Each tenant has its own entries, so that a quick answer tells nobody what another has sent."""
        key = tenant, hashlib.sha256(data).digest()
        with self._lock:
            if key in self._texts:
                self._texts.move_to_end(key)
                return self._texts[key]
            slot = self._tenant_slots.setdefault(tenant, threading.Semaphore())
        try:
            with _held(slot, deadline), _held(self._processes, deadline):
                extracted = self._run(data, deadline)
        except (subprocess.TimeoutExpired, TimeoutError):
            return "", "the time for reading this request's files ran out"
        with self._lock:
            self._texts[key] = extracted
            while (
                len(self._texts) > _CACHED_FILES
                or sum(len(text) for text, _ in self._texts.values()) > _CACHED_CHARACTERS
            ):
                self._texts.popitem(last=False)
        return extracted

    def _run(self, data: bytes, deadline: float) -> _Extracted:
        # The second variable lets the single-file executable start another copy of itself.
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYINSTALLER_RESET_ENVIRONMENT": "1"}
        process = subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(CPU_SECONDS)],
            input=data,
            capture_output=True,
            timeout=deadline - time.monotonic(),
            env=os.environ | variables,
        )
        if process.returncode:
            return "", _TOO_LARGE if process.returncode < 0 else "the server's PDF reader failed"
        text, cause = json.loads(process.stdout)
        return text, cause


def _extract(data: bytes) -> _Extracted:
    import pypdf

    try:
        pages = [page.extract_text().strip() for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        return "", "it needs a password"
    except (MemoryError, pypdf.errors.LimitReachedError):
        return "", _TOO_LARGE
    except Exception:
        return "", "it is damaged"
    if not any(pages):
        return "", "it has only pictures, and no text"
    text = "\n\n".join(f"[Page {number}]\n{page or '[No text.]'}" for number, page in enumerate(pages, 1))
    if len(text) > _MAX_TEXT_LENGTH:
        return "", _TOO_LARGE
    return f"[The text of a PDF, without its pictures.]\n{text}", ""


if __name__ == "__main__":
    for limit, value in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, int(sys.argv[-1])),
        (resource.RLIMIT_DATA, _MEMORY),
    ):
        resource.setrlimit(limit, (value, value))
    print(json.dumps(_extract(sys.stdin.buffer.read())))
