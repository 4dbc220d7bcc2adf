"""Runs a watched command so that it can hardly tell: the same variables and signals, and its output passed on."""

import errno
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from indoubt.common.text import warn
from indoubt.watch.job_output import JobOutput

_SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_PASSED_ON = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]
_SAME_SIGNAL_SECONDS = 0.1


def run_job(command: list[str], variables: Mapping[str, str], output: JobOutput | None = None) -> int:
    """The exit code, or the negative number of the signal that ended it."""
    arrived: SimpleQueue[int] = SimpleQueue()
    for number in _PASSED_ON:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the command must inherit
            signal.signal(number, lambda number, _: arrived.put(number))
    with ExitStack() as stack:
        streams = stack.enter_context(output) if output else (None, None)
        try:
            job = _start(command, _own_variables() | dict(variables), *streams)
        except OSError as error:
            warn(f"{command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        bystander = stack.enter_context(closing(_Bystander()))
        Thread(target=_pass_signals_on, args=(arrived, job, bystander), daemon=True).start()
        return job.wait()


def as_exit_code(code: int) -> int:
    return code if code >= 0 else 128 - code


def end_like(code: int) -> int:
    """A shell's loop and systemd both tell a signal from an exit code. One that would dump our core is left out."""
    if code < 0 and signal.Signals(-code).name in {*_SIGNAL_NAMES, "SIGKILL", "SIGPIPE"} - {"SIGQUIT"}:
        with suppress(OSError):  # SIGKILL has no handler to take away
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    return as_exit_code(code)


def _start(
    command: list[str], variables: dict[str, str], stdout: int | None, stderr: int | None
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=variables, stdout=stdout, stderr=stderr, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no #! line, which a shell runs by itself.
    return _start(["/bin/sh", "-c", 'exec "$@"', "sh", *command], variables, stdout, stderr)


def _own_variables() -> dict[str, str]:
    """Where no locale is set, as under cron, Python adds one to its own environment."""
    variables = dict(os.environ)
    with suppress(OSError):
        first = dict(each.partition(b"=")[::2] for each in Path("/proc/self/environ").read_bytes().split(b"\0"))
        variables.pop("LC_CTYPE", None)
        if b"LC_CTYPE" in first:
            variables["LC_CTYPE"] = os.fsdecode(first[b"LC_CTYPE"])
    return variables


class _Bystander:
    """A process beside the job. A signal that ends it went to the whole group or unit, so the job has had it too."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._replace()

    def has_had(self, number: int) -> bool:
        if self._process is None:
            return False
        with suppress(subprocess.TimeoutExpired):
            code = self._process.wait(_SAME_SIGNAL_SECONDS)
            self._replace()
            return code == -number
        return False

    def close(self) -> None:
        if (process := self._process) is not None:
            process.communicate()

    def _replace(self) -> None:
        # It ends with its input, even if we are killed.
        words, nowhere = ["/bin/sh", "-c", "ulimit -c 0; read line"], subprocess.DEVNULL
        with suppress(OSError):
            self._process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)


def _pass_signals_on(arrived: SimpleQueue[int], job: subprocess.Popen[bytes], bystander: _Bystander) -> None:
    shared: dict[int, float] = {}  # when the job last had each from another
    while True:
        number = arrived.get()
        # `timeout` signals us and then our group, which is the same request twice.
        if time.monotonic() - shared.get(number, -1e9) < _SAME_SIGNAL_SECONDS:
            continue
        with suppress(ProcessLookupError):
            if bystander.has_had(number) and os.getpgid(job.pid) == os.getpgrp():
                shared[number] = time.monotonic()
            else:
                job.send_signal(number)
