"""A Python that a wrapper such as `uv run` or `sh` has started lets a fork of the fork server run in its place.

It stays only to pass signals on, and to end as the fork does. Importing the protocol would double its time, so it
spells out its one message, PythonStarted, as a Channel would send it.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys
from _json import encode_basestring_ascii as quote

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")


def hand_over(address: str) -> "str | None":
    """It returns only if this process is to run the program itself.

    If its imports are to be reported, the result is the package that it starts, or empty.
    """
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.connect(address)
        sent = f'3 ["PythonStarted", {quote(sys.executable)}, [{", ".join(map(quote, sys.path))}]]\n'
        descriptors = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
        connection.sendmsg([sent.encode()], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
        answer = connection.recv(1)
        if answer == b"F":
            _stand_for(_read_number(connection), connection)
        return connection.recv(1024).decode() if answer == b"R" else None
    except OSError:  # one of its three streams is closed
        return None
    finally:
        connection.close()


def _stand_for(fork: int, connection: _socket.socket) -> None:
    def pass_on(number: int, _: object) -> None:
        if os.path.exists(f"/proc/{fork}"):
            os.kill(fork, number)

    try:
        os.closerange(0, 3)
        for name in _PASSED_ON:
            if _signal.getsignal(getattr(_signal, name)) != _signal.SIG_IGN:
                _signal.signal(getattr(_signal, name), pass_on)
        code = _read_number(connection)
        if code >= 0:
            os._exit(code)
        if -code != _signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    finally:
        os._exit(1)  # it must never go on to run the program a second time


def _read_number(connection: _socket.socket) -> int:
    return int(connection.recv(8))
