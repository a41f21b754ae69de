"""A memory map that survives its file being cut short, and holds no descriptor, so that thousands can be kept.

Reading a mapped page that the file no longer has, or that the disk cannot give, raises SIGBUS. The handler here puts
zeros in place of the map and marks it `cut`, so the copy runs to its end and is thrown away. That costs nothing until
it happens, where copying through the kernel would slow every sampled bag.
"""

import ctypes
import mmap
import os
import signal
from collections.abc import Callable
from threading import get_ident
from typing import Any

_MAP_FIXED = 0x10

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_reading: "dict[int, GuardedMap]" = {}  # by thread


class GuardedMap:
    """A read-only map of a file.

    `np.asarray` gives its bytes. Read them only within `guard`, and trust them only if it is not `cut` after.
    """

    address = -1
    _unmap = libc.munmap  # at exit, the module's names may go first

    def __init__(self, file: Any, size: int) -> None:
        self.size = size
        self.address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
        self.cut = False
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (self.address, True)}

    def __del__(self) -> None:
        if self.address != -1:
            self._unmap(self.address, self.size)

    def guard(self, read: Callable[..., object], *arguments: Any) -> None:
        """Call `read`, so that a SIGBUS within it marks this map `cut` instead of ending the process."""
        _sigaction(_SIGBUS, None, _current)
        if _current[0] != _ours[0]:  # as at first, or after torch or faulthandler has put in a handler of its own
            _install()
        thread = get_ident()
        _reading[thread] = self
        try:
            read(*arguments)
        finally:
            _reading.pop(thread, None)

    def blank(self) -> bool:
        """Put zeros in place of the map and mark it `cut`. Returns whether that worked."""
        self.cut = True
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        return bool(libc.mmap(self.address, self.size, mmap.PROT_READ, flags, -1, 0) == self.address)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_bus_error(number: int) -> None:
    """Handle a SIGBUS by blanking the map that this thread is reading.

    It runs in the thread at fault, which is within a plain copy or hash, so that Python may run.
    Any other SIGBUS goes to the handler that this one displaced. Should that hand it back, the process ends as usual.
    """
    if (faulty := _reading.pop(get_ident(), None)) is None or not faulty.blank():
        _sigaction(number, _displaced.pop() if _displaced else _Action(), None)
        libc["raise"](number)


def _install() -> None:
    other = _Action()
    _sigaction(_SIGBUS, _ours, other)
    if other[0] != _ours[0]:
        _displaced[:] = [other]


# Python's own handlers run only after the copy, which would fault for ever.
_SIGBUS = int(signal.SIGBUS)
_sigaction = ctypes.PyDLL(None).sigaction  # PyDLL keeps the GIL
_Action = ctypes.c_size_t * 32  # room for a `struct sigaction`, which starts with its handler; zeros are the defaults
_ours = _Action(ctypes.cast(_on_bus_error, ctypes.c_void_p).value or 0)
_current = _Action()
_displaced: list[Any] = []
