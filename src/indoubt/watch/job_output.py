"""Keeps the end of a watched command's output. A terminal or a file stays the command's own, and a pipe is copied."""

import os
import select
import stat
import subprocess
import sys
from contextlib import suppress
from threading import Thread

TAIL_BYTES = 1000

_COPY = "import os\nwhile data := os.read(0, 65536): os.write(1, data)"


class JobOutput:
    """As a context, it gives the command's stdout and stderr."""

    def __init__(self) -> None:
        self._streams: list[_Stream] = []

    def __enter__(self) -> tuple[int | None, int | None]:
        with suppress(OSError):  # one of ours is closed
            # If both lead to one place, one pipe keeps their order.
            self._streams = [_Stream(2)] if os.path.sameopenfile(1, 2) else [_Stream(1), _Stream(2)]
            return self._streams[0].given, self._streams[-1].given
        return None, None

    def __exit__(self, *_: object) -> None:
        for stream in self._streams:
            stream.finish()

    def tail(self) -> str:
        """Errors come last. Output that is no text, or that went to a file of its own, is the job's data."""
        tails = [stream.tail for stream in self._streams if stream.target == 2 or not stream.is_file]
        text = b"".join(tail for tail in tails if b"\0" not in tail)
        return text[-TAIL_BYTES:].decode(errors="replace").strip()


class _Stream:
    def __init__(self, target: int) -> None:
        self.target, self.tail = target, b""
        self.given: int | None = None
        status = os.fstat(target)
        self.is_file, self._size = stat.S_ISREG(status.st_mode), status.st_size
        if not (self.is_file or os.isatty(target)) and os.name == "posix":
            (self._reader, self.given), self._ended = os.pipe(), os.pipe()
            self._copying = Thread(target=self._copy, daemon=True)
            self._copying.start()

    def finish(self) -> None:
        if self.is_file:
            with suppress(OSError), open(f"/dev/fd/{self.target}", "rb") as file:
                file.seek(max(self._size, os.fstat(self.target).st_size - TAIL_BYTES))
                self.tail = file.read(TAIL_BYTES)
        elif self.given is not None:
            os.close(self.given)
            os.close(self._ended[1])
            self._copying.join()

    def _copy(self) -> None:
        """If nobody reads our output any longer, the command finds the same of its own."""
        last_reads = 16  # enough to empty the pipe, and few enough that a process which it left behind cannot hold us
        with suppress(OSError), open(self._reader, "rb", buffering=0) as reader:
            while last_reads:
                ready = select.select([self._reader, self._ended[0]], [], [])[0]
                if self._reader not in ready:
                    break
                if not (data := reader.read(1 << 16)):
                    return
                self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
                while data:
                    select.select([], [self.target], [])
                    data = data[os.write(self.target, data) :]
                last_reads -= self._ended[0] in ready
            # Such a process may go on writing after we have ended.
            words = [sys.executable, "-I", "-S", "-c", _COPY]
            subprocess.Popen(words, stdin=reader, stdout=self.target, stderr=subprocess.DEVNULL)
