"""Asks the kernel whether every thread in a sandbox is waiting for something other than time.

Two equal snapshots prove that no thread ran between them. Wherever /proc cannot tell, the answer is "unsure".
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from indoubt.tester.sandbox.timed_waits import TimedWait

# Each system call that can block without a time limit, with the position of its timeout argument, if it has one.
_POINTER, _MILLISECONDS = "pointer", "milliseconds"
_TIMEOUTS = {
    "futex": (3, _POINTER),
    "ppoll": (2, _POINTER),
    "select": (4, _POINTER),
    "epoll_pwait2": (3, _POINTER),
    "poll": (2, _MILLISECONDS),
    "epoll_wait": (3, _MILLISECONDS),
}
_CALLS = {
    "x86_64": {
        "futex": [202],
        "ppoll": [271],
        "select": [23, 270],
        "epoll_pwait2": [441],
        "poll": [7],
        "epoll_wait": [232, 281],
        "child": [61, 247],
        "input": [0, 19, 45, 47, 43, 288, 34, 130, 72, 73],
    },
    "aarch64": {
        "futex": [98],
        "ppoll": [73],
        "select": [72],
        "epoll_pwait2": [441],
        "epoll_wait": [22],
        "child": [260, 95],
        "input": [63, 65, 207, 212, 202, 242, 133, 25, 32],
    },
}
_CALL_NAMES = {
    str(number).encode(): name for name, numbers in _CALLS.get(os.uname().machine, {}).items() for number in numbers
}


@dataclass
class Snapshot:
    run_counts: list[bytes]
    waiting_for_input: set[int]  # the processes that wait for more than a child's exit
    timed_waits: list[TimedWait]

    def has_no_hidden_timer(self) -> bool:
        """Other programs may be waiting on a timer that looks like input: `timeout`'s signal, or a timerfd."""
        try:
            return all(
                is_python(pid)
                and not any("timerfd" in os.readlink(entry.path) for entry in list(os.scandir(f"/proc/{pid}/fd")))
                for pid in self.waiting_for_input
            )
        except OSError:
            return False


def is_python(pid: int) -> bool:
    return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")


def find_running(init_pid: int, held: Collection[int] = ()) -> str | None:
    """The folder in /proc of a thread that is at work."""
    with suppress(OSError):
        return next((thread for _, thread, state in _threads(init_pid, held) if state != b"S"), None)
    return None


def is_running(thread: str) -> bool:
    with suppress(OSError):
        return _state_of(thread) == b"R"
    return False


def take_snapshot(init_pid: int, held: Collection[int] = (), *, takes_timed: bool = False) -> Snapshot | None:
    """`held` are the threads whose trapped calls wait for us. With `takes_timed`, a wait may have a timeout."""
    snapshot = Snapshot([], set(), [])
    try:
        for pid, thread, state in _threads(init_pid, held):
            if state != b"S":
                return None
            number, *arguments = _read(f"{thread}/syscall").split()
            call = _CALL_NAMES.get(number)
            run_count = _read(f"{thread}/schedstat")
            if call is None or (call in _TIMEOUTS and not _is_untimed(arguments, *_TIMEOUTS[call])):
                if not takes_timed or is_python(pid):
                    return None
                values = tuple(int(each, 16) for each in arguments[:6])
                wait = TimedWait(int(os.path.basename(thread)), run_count, int(number), values)
                if not wait.is_known:
                    return None
                snapshot.timed_waits.append(wait)
            if call != "child":
                snapshot.waiting_for_input.add(pid)
            snapshot.run_counts.append(run_count)
    except OSError, ValueError:
        return None
    return snapshot


def count_runs(init_pid: int, held: Collection[int] = ()) -> list[bytes] | None:
    """How much each thread has run, if all are asleep, with or without a timer."""
    counts = []
    try:
        for _, thread, state in _threads(init_pid, held):
            if state != b"S":
                return None
            counts.append(_read(f"{thread}/schedstat"))
    except OSError:
        return None
    return counts


def is_asleep(init_pid: int, held: Collection[int] = ()) -> bool:
    """A loose test, good enough to lend the core to another run."""
    try:
        return all(state == b"S" for _, _, state in _threads(init_pid, held))
    except OSError:
        return False


def descendants(root: int) -> list[int]:
    processes = [root]
    for pid in processes:
        with suppress(OSError):
            for tid in os.listdir(f"/proc/{pid}/task"):
                with suppress(OSError):
                    processes += map(int, _read(f"/proc/{pid}/task/{tid}/children").split())
    return processes


def _is_untimed(arguments: list[bytes], position: int, form: str) -> bool:
    value = int(arguments[position], 16)
    return value == 0 if form == _POINTER else bool(value & 0x8000_0000)


def _threads(root: int, held: Collection[int]) -> Iterator[tuple[int, str, bytes]]:
    processes = [root]
    for pid in processes:
        for tid in os.listdir(f"/proc/{pid}/task"):
            thread = f"/proc/{pid}/task/{tid}"
            state = _state_of(thread)
            if state not in (b"Z", b"T"):  # neither the dead nor the paused can act
                if int(tid) not in held:
                    yield pid, thread, state
                processes += map(int, _read(f"{thread}/children").split())


def _state_of(thread: str) -> bytes:
    return _read(f"{thread}/stat").rpartition(b") ")[2][:1]


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)
