"""Puts the standard library's timed waits on the virtual clock. Any that is left out just takes real time."""

from __future__ import annotations

import _thread
import os
import queue
import select
import selectors
import signal
import socket
import ssl
import threading
import time
from typing import Any

from .clock import Bell, Clock, replace_functions


def virtualise_waits(clock: Clock) -> None:
    _sleep(clock)
    _sockets(clock)
    _tls(clock)
    _selectors(clock)
    _pollers(clock)
    _conditions(clock)
    _joins(clock)
    _simple_queues(clock)
    _alarms(clock)


def _ring(bells: set[Bell]) -> None:
    for bell in list(bells):
        bell.ring()


def _sleep(clock: Clock) -> None:
    real_sleep = time.sleep

    def sleep(seconds: float) -> None:
        if seconds > 0:
            clock.wait_until(seconds, bool, set())
        else:
            real_sleep(seconds)

    replace_functions(time, {"sleep": sleep})


def _sockets(clock: Clock) -> None:
    def waiting(receive: Any) -> Any:
        def receive_in_time(connection: socket.socket, *args: Any, **options: Any) -> Any:
            seconds, descriptor = connection.gettimeout(), connection.fileno()
            if seconds and descriptor >= 0 and not clock.wait_for_descriptors(seconds, [(descriptor, select.POLLIN)]):
                raise TimeoutError("timed out")
            return receive(connection, *args, **options)

        return receive_in_time

    for name in ("recv", "recv_into", "recvfrom", "_accept"):
        setattr(socket.socket, name, waiting(getattr(socket.socket, name)))


def _tls(clock: Clock) -> None:
    kind: Any = ssl.SSLSocket
    read = kind.read

    def read_in_time(connection: ssl.SSLSocket, *args: Any, **options: Any) -> Any:
        seconds = connection.gettimeout()
        if not seconds:
            return read(connection, *args, **options)
        while True:
            # Readable bytes may be only a session ticket, so ask TLS itself.
            connection.settimeout(0)
            try:
                return read(connection, *args, **options)
            except ssl.SSLWantReadError:
                pass
            finally:
                connection.settimeout(seconds)
            if not clock.wait_for_descriptors(seconds, [(connection.fileno(), select.POLLIN)]):
                raise TimeoutError("The read operation timed out")

    kind.read = read_in_time


def _selectors(clock: Clock) -> None:
    def descriptors_of(selector: Any) -> list[tuple[int, int]]:
        if hasattr(selector, "fileno"):
            return [(selector.fileno(), select.POLLIN)]
        masks = (0, select.POLLIN, select.POLLOUT, select.POLLIN | select.POLLOUT)
        return [(key.fd, masks[key.events]) for key in selector.get_map().values()]

    def waiting(select_now: Any) -> Any:
        def select_in_time(selector: Any, timeout: float | None = None) -> Any:
            if timeout is None or timeout <= 0:
                return select_now(selector, timeout)
            clock.wait_for_descriptors(timeout, descriptors_of(selector))
            return select_now(selector, 0)

        return select_in_time

    for kind in {selectors.SelectSelector, selectors.PollSelector, selectors.DefaultSelector}:
        kind.select = waiting(kind.select)  # type: ignore[method-assign]

    real_select = select.select

    def select_function(readers: Any, writers: Any, failing: Any, timeout: float | None = None) -> Any:
        if timeout is None or timeout <= 0:
            return real_select(readers, writers, failing, timeout)
        groups = {select.POLLIN: list(readers), select.POLLOUT: list(writers), select.POLLPRI: list(failing)}
        masks: dict[int, int] = {}
        for mask, group in groups.items():
            for member in group:
                masks[_number_of(member)] = masks.get(_number_of(member), 0) | mask
        clock.wait_for_descriptors(timeout, masks.items())
        return real_select(groups[select.POLLIN], groups[select.POLLOUT], groups[select.POLLPRI], 0)

    replace_functions(select, {"select": select_function})


def _pollers(clock: Clock) -> None:
    """Celery's loop uses these directly. Their types can be neither changed nor derived from."""
    real_epoll, real_poll = select.epoll, select.poll

    class Epoll:
        def __init__(self, *args: Any, **options: Any) -> None:
            self._real = real_epoll(*args, **options)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._real, name)

        def __enter__(self) -> Epoll:
            return self

        def __exit__(self, *_: object) -> None:
            self._real.close()

        fromfd = real_epoll.fromfd

        def poll(self, timeout: float | None = None, maxevents: int = -1) -> Any:
            if timeout is None or timeout <= 0:
                return self._real.poll(timeout, maxevents)
            clock.wait_for_descriptors(timeout, [(self._real.fileno(), select.POLLIN)])
            return self._real.poll(0, maxevents)

    class Poll:
        def __init__(self) -> None:
            self._real = real_poll()
            self._masks: dict[Any, int] = {}

        def register(self, descriptor: Any, mask: int = select.POLLIN | select.POLLPRI | select.POLLOUT) -> None:
            self._real.register(descriptor, mask)
            self._masks[_number_of(descriptor)] = mask

        def modify(self, descriptor: Any, mask: int) -> None:
            self._real.modify(descriptor, mask)
            self._masks[_number_of(descriptor)] = mask

        def unregister(self, descriptor: Any) -> None:
            self._real.unregister(descriptor)
            del self._masks[_number_of(descriptor)]

        def poll(self, timeout: float | None = None) -> Any:
            if timeout is None or timeout <= 0:
                return self._real.poll(timeout)
            clock.wait_for_descriptors(timeout / 1000, list(self._masks.items()))
            return self._real.poll(0)

    vars(select).update(epoll=Epoll, poll=Poll)


def _number_of(descriptor: Any) -> int:
    return descriptor if isinstance(descriptor, int) else int(descriptor.fileno())


def _conditions(clock: Clock) -> None:
    class Waiter:
        """The lock that Condition.wait blocks on, and through it Event, Queue, Semaphore, Timer and Future."""

        def __init__(self) -> None:
            self._lock = _thread.allocate_lock()
            self._bells: set[Bell] = set()

        def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
            if blocking and timeout > 0:
                return clock.wait_until(timeout, lambda: self._lock.acquire(False), self._bells)
            return self._lock.acquire(blocking, timeout)

        def release(self, *_: object) -> None:
            self._lock.release()
            _ring(self._bells)

        __enter__, __exit__ = acquire, release

    vars(threading)["_allocate_lock"] = Waiter


def _joins(clock: Clock) -> None:
    kind: Any = threading.Thread
    run, join = kind._bootstrap_inner, kind.join

    def bells_of(thread: threading.Thread) -> set[Bell]:
        bells: set[Bell] = vars(thread).setdefault("_indoubt_bells", set())
        return bells

    def run_and_ring(thread: threading.Thread) -> None:
        try:
            run(thread)
        finally:
            vars(thread)["_indoubt_ended"] = True
            _ring(bells_of(thread))

    def join_in_time(thread: threading.Thread, timeout: float | None = None) -> None:
        is_other = thread not in (threading.current_thread(), threading.main_thread())
        if timeout is None or timeout <= 0 or not is_other or not thread.is_alive():
            join(thread, timeout)
        elif clock.wait_until(timeout, lambda: "_indoubt_ended" in vars(thread), bells_of(thread)):
            join(thread)

    kind._bootstrap_inner, kind.join = run_and_ring, join_in_time


def _simple_queues(clock: Clock) -> None:
    real: Any = queue.SimpleQueue

    class SimpleQueue(real):  # type: ignore[misc]
        def __init__(self) -> None:
            self._bells: set[Bell] = set()

        def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
            real.put(self, item)
            _ring(self._bells)

        put_nowait = put

        def get(self, block: bool = True, timeout: float | None = None) -> Any:
            if not block or timeout is None or timeout <= 0:
                return real.get(self, block, timeout)
            taken: list[object] = []

            def take() -> bool:
                try:
                    taken.append(real.get(self, False))
                except queue.Empty:
                    return False
                return True

            if not clock.wait_until(timeout, take, self._bells):
                raise queue.Empty
            return taken[0]

    vars(queue)["SimpleQueue"] = SimpleQueue


def _alarms(clock: Clock) -> None:
    """A kernel timer is invisible to the tester, which would take a call under `signal.alarm` for an endless one."""
    real_setitimer = signal.setitimer
    pending: list[tuple[float, float]] = []  # at most one deadline, with its interval
    bells: set[Bell] = set()
    os.register_at_fork(after_in_child=pending.clear)

    def count_down(timer: tuple[float, float]) -> None:
        if not clock.wait_until(timer[0] - clock.monotonic(), lambda: timer not in pending, bells):
            setitimer(signal.ITIMER_REAL, timer[1], timer[1])
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)

    def setitimer(which: int, seconds: float, interval: float = 0.0) -> tuple[float, float]:
        if which != signal.ITIMER_REAL:
            return real_setitimer(which, seconds, interval)
        now = clock.monotonic()
        deadline, old_interval = pending.pop() if pending else (now, 0.0)
        _ring(bells)
        if seconds > 0:
            pending.append((now + seconds, interval))
            _thread.start_new_thread(count_down, (pending[0],))
        return max(0.0, deadline - now), old_interval

    def alarm(seconds: int) -> int:
        return round(setitimer(signal.ITIMER_REAL, seconds)[0])

    replace_functions(signal, {"alarm": alarm, "setitimer": setitimer})
