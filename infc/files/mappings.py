"""Mapped files that cannot kill the process.

Reading a mapped page raises SIGBUS if the file has been cut short, as `cp` does before it writes, or if the disk
fails. The handler here turns such a mapping into zeros and marks it, so that its reader ends and reports the cause.
"""

import ctypes
import mmap
import os
import signal
import threading
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

faulted_files: list[Path] = []
"""The file of every mapping that has become zeros."""

_SA_SIGINFO, _MAP_FIXED = 4, 0x10
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_void_p
_Handler = ctypes.CFUNCTYPE(None, c_int, ctypes.POINTER(c_void_p), c_void_p)
_live: "weakref.WeakValueDictionary[range, MappedFile]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class _SignalAction(ctypes.Structure):
    """`struct sigaction`, which is the same on x86-64 and Arm."""

    _fields_ = ("handler", _Handler), ("mask", ctypes.c_char * 128), ("flags", c_int), ("restorer", c_void_p)


class MappedFile(mmap.mmap):
    """A read-only mapping that turns into zeros, and sets `has_faulted`, where another would raise SIGBUS."""

    path: Path
    addresses: range
    has_faulted = False

    @classmethod
    def of(cls, descriptor: int, path: Path, offset: int = 0, length: int = 0) -> Self:
        """Maps a part of an open file, or with no length, all of it.

        Python's own mapping would hold one of the process's few descriptors. So the file is laid over an empty one.
        """
        mapping = cls(-1, length or os.fstat(descriptor).st_size - offset, mmap.MAP_PRIVATE, mmap.PROT_READ)
        start = np.frombuffer(mapping, np.uint8).ctypes.data
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(start, len(mapping), mmap.PROT_READ, flags, descriptor, offset) != start:
            raise OSError(code := ctypes.get_errno(), os.strerror(code), str(path))
        mapping.path, mapping.addresses = path, range(start, start + len(mapping))
        with _lock:
            _install_handler()
            _live[mapping.addresses] = mapping
        return mapping


@cache
def _install_handler() -> _SignalAction:
    """Installs the handler once, and returns the action that it replaced."""
    before = _SignalAction()
    _libc.sigaction(
        signal.SIGBUS, ctypes.byref(_SignalAction(_on_fault, b"", _SA_SIGINFO)), ctypes.byref(before)
    )
    return before


@_Handler
def _on_fault(number: int, information: "ctypes._Pointer[c_void_p]", context: int) -> None:
    """This handler may run Python: it interrupts only the thread that read the page, in a copy or in a kernel."""
    address = information[2] or 0  # si_addr
    for reference in _live.valuerefs():
        if (mapping := reference()) is not None and not mapping.closed and address in mapping.addresses:
            mapping.has_faulted = True
            faulted_files.append(mapping.path)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            _libc.mmap(mapping.addresses.start, len(mapping), mmap.PROT_READ, flags, -1, 0)
            return
    _libc.sigaction(number, ctypes.byref(_install_handler()), None)
    signal.raise_signal(number)
