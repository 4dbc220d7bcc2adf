"""A thread's wait in the kernel: how long it is to last, and how to end it early, as if that time had passed."""

import ctypes
import errno
import os
import struct
import time
from typing import Literal, NamedTuple

from indoubt.tester.probe.libc import call

_SEIZE, _INTERRUPT, _GET_REGISTERS, _SET_REGISTERS, _DETACH, _ANY_THREAD = 0x4206, 0x4207, 12, 13, 17, 0x40000000
_RESULT, _CALL, _REGISTERS = 10, 15, 27  # in the registers of x86-64
_INTERRUPTED = {-errno.EINTR, -512, -514, -516}  # the last three ask the kernel to make the call again
_FUTEX, _CLOCK_NANOSLEEP = 202, 230
_FUTEX_WAIT, _FUTEX_WAIT_UNTIL, _FUTEX_OPERATION, _FUTEX_ON_WALL_CLOCK = 0, 9, 0x7F, 0x100


class _Timeout(NamedTuple):
    position: int
    unit: Literal["milliseconds", "timespec", "timeval"]
    result: int | None = 0  # when it runs out. With None, the call is made again with no time left


_TIMEOUTS = {
    7: _Timeout(2, "milliseconds"),  # poll
    23: _Timeout(4, "timeval", None),  # select
    35: _Timeout(0, "timespec"),  # nanosleep
    _FUTEX: _Timeout(3, "timespec", -errno.ETIMEDOUT),
    _CLOCK_NANOSLEEP: _Timeout(2, "timespec"),
    232: _Timeout(3, "milliseconds"),  # epoll_wait
    270: _Timeout(4, "timespec", None),  # pselect6
    271: _Timeout(2, "timespec", None),  # ppoll
    281: _Timeout(3, "milliseconds"),  # epoll_pwait
    441: _Timeout(3, "timespec"),  # epoll_pwait2
}


class TimedWait(NamedTuple):
    thread: int
    run_count: bytes  # with the thread, it tells this wait from the next
    call: int
    arguments: tuple[int, ...]

    @property
    def is_known(self) -> bool:
        if self.call == _FUTEX:
            return self.arguments[1] & _FUTEX_OPERATION in (_FUTEX_WAIT, _FUTEX_WAIT_UNTIL)
        return self.call in _TIMEOUTS

    def seconds_left(self, offset: float) -> float:
        """At most. `offset` is how far the thread's clocks are ahead. Raises OSError."""
        position, unit, _ = _TIMEOUTS[self.call]
        if unit == "milliseconds":
            return (self.arguments[position] & 0xFFFFFFFF) / 1000
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            whole, part = struct.unpack("qq", os.pread(memory.fileno(), 16, self.arguments[position]))
        seconds: float = whole + part / (1e9 if unit == "timespec" else 1e6)
        clock = self._clock_of_deadline()
        return seconds if clock is None else seconds - time.clock_gettime(clock) - offset

    def end(self) -> None:
        """Raises PermissionError where a process may not be traced."""
        registers = (ctypes.c_long * _REGISTERS)()
        call("ptrace", _SEIZE, self.thread, 0, 0)
        call("ptrace", _INTERRUPT, self.thread, 0, 0)
        _, status = os.waitpid(self.thread, _ANY_THREAD)
        if not os.WIFSTOPPED(status):
            return
        try:
            call("ptrace", _GET_REGISTERS, self.thread, 0, registers)
            if registers[_CALL] == self.call and registers[_RESULT] in _INTERRUPTED:
                self._time_out(registers)
        finally:
            # A signal may have stopped it first, and must still arrive.
            call("ptrace", _DETACH, self.thread, 0, 0 if status >> 16 else os.WSTOPSIG(status))

    def _time_out(self, registers: ctypes.Array[ctypes.c_long]) -> None:
        position, _, result = _TIMEOUTS[self.call]
        if result is None:
            with open(f"/proc/{self.thread}/mem", "wb", buffering=0) as memory:
                os.pwrite(memory.fileno(), bytes(16), self.arguments[position])
        else:
            registers[_RESULT], registers[_CALL] = result, -1
            call("ptrace", _SET_REGISTERS, self.thread, 0, registers)

    def _clock_of_deadline(self) -> int | None:
        """None if its timeout is a length of time."""
        if self.call == _CLOCK_NANOSLEEP and self.arguments[1] & 1:
            return self.arguments[0]
        if self.call == _FUTEX and self.arguments[1] & _FUTEX_OPERATION == _FUTEX_WAIT_UNTIL:
            return time.CLOCK_REALTIME if self.arguments[1] & _FUTEX_ON_WALL_CLOCK else time.CLOCK_MONOTONIC
        return None
