"""Answers the system calls that the filter traps. The calling thread waits until it has been answered."""

import errno
import fcntl
import os
import select
import struct
from collections.abc import Callable
from contextlib import suppress

from indoubt.tester.sandbox.syscalls import NAMES

_RECEIVE, _SEND, _IS_VALID = 0xC0502100, 0xC0182101, 0x80082102
_ADD_DESCRIPTOR = 0x40182103
_CONTINUE = 1
_NOTIFICATION, _RESPONSE = struct.Struct("QI4xi12x6Q"), struct.Struct("QqiI")
_MAX_PATH_BYTES = 4096


class Trap:
    """One trapped call. Its pointers are into the caller's memory."""

    def __init__(self, listener: int, notification: bytearray) -> None:
        self._listener = listener
        self.id, self.pid, number, *self.arguments = _NOTIFICATION.unpack(notification)
        self.name: str = NAMES[number]
        self.result: int | None = None  # if it is set, the call returns this and does nothing
        self.is_held = False  # whoever holds it answers it
        self.paths: list[str] = []  # those that it names, once the guard has resolved them

    @property
    def is_main_thread(self) -> bool:
        with suppress(OSError), open(f"/proc/{self.pid}/status", "rb") as status:
            return b"\nTgid:\t%d\n" % self.pid in status.read()
        return False

    def answer(self, error: int = 0) -> None:
        flags = 0 if error or self.result is not None else _CONTINUE
        with suppress(FileNotFoundError):  # the caller was killed meanwhile
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self.id, self.result or 0, -error, flags))

    def integer(self, position: int) -> int:
        value: int = self.arguments[position] & 0xFFFFFFFF
        return value - (1 << 32) if value >> 31 else value

    def read(self, pointer: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, pointer)
        finally:
            os.close(memory)

    def read_path(self, pointer: int) -> str:
        return os.fsdecode(self.read(pointer, _MAX_PATH_BYTES).partition(b"\0")[0]) if pointer else ""

    def write(self, pointer: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.pid}/mem", os.O_WRONLY)
        try:
            fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self.id))  # or its id may be another's by now
            os.pwrite(memory, data, pointer)
        finally:
            os.close(memory)

    def give(self, descriptor: int, flags: int, replacing: int | None = None) -> int:
        """Returns the number that it has in the caller."""
        request = bytearray(struct.pack("Q4I", self.id, replacing is not None, descriptor, replacing or 0, flags))
        return int(fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, request))


class Supervisor:
    """Owns the filter's descriptor. Once that is closed, every trapped call fails."""

    def __init__(self, listener: int, decide: Callable[[Trap], int], on_unreadable: Callable[[int], None]) -> None:
        """`decide` returns the error number with which the call is to fail, or 0 to let it go on."""
        self.listener = listener
        self._decide, self._on_unreadable = decide, on_unreadable
        self._poller = select.poll()
        self._poller.register(listener, select.POLLIN)

    def serve(self) -> None:
        """Answer one call, if one is waiting."""
        if not any(events & select.POLLIN for _, events in self._poller.poll(0)):
            return
        notification = bytearray(_NOTIFICATION.size)
        with suppress(FileNotFoundError, InterruptedError):  # the caller was killed meanwhile
            fcntl.ioctl(self.listener, _RECEIVE, notification)
            trap = Trap(self.listener, notification)
            error = self._decide_or_refuse(trap)
            if not trap.is_held:
                trap.answer(error)

    def _decide_or_refuse(self, trap: Trap) -> int:
        try:
            return self._decide(trap)
        except PermissionError:
            with suppress(FileNotFoundError):  # a process that is dying cannot be read either
                fcntl.ioctl(self.listener, _IS_VALID, struct.pack("Q", trap.id))
                self._on_unreadable(trap.pid)
            return errno.EPERM
        except FileNotFoundError:
            return errno.EBADF
        except OSError, OverflowError, struct.error:
            return errno.EFAULT
