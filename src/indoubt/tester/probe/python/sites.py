"""Tells the tester which line of the user's code is behind each request."""

from __future__ import annotations

import socket
import sys
from types import FrameType
from typing import Any

from ..protocol import CallSite
from .hooks import after_import
from .link import Link
from .origins import Origins

_REQUEST_STARTS = (b"POST", b"GET ", b"PUT ", b"PATC", b"DELE", b"HEAD")
_TLS_DATA = b"\x17\x03"


def find_site(origins: Origins) -> str | None:
    frame: FrameType | None = sys._getframe(1)
    # Below an event loop is only the line that started the loop.
    while frame is not None and frame.f_code.co_name != "_run_once":
        if origins.is_users(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def report_call_sites(link: Link, origins: Origins) -> None:
    at_connect: dict[int, str] = {}  # by port: told already, and not yet taken by a request

    def report(connection: socket.socket, *, is_connect: bool = False) -> None:
        if connection.family == socket.AF_INET and (site := find_site(origins)):
            port = connection.getsockname()[1]
            if at_connect.pop(port, None) != site or is_connect:
                link.note(CallSite(port, site))
            if is_connect:
                at_connect[port] = site

    def reporting_sender(send: Any) -> Any:
        def send_and_report(connection: socket.socket, data: Any, *flags: int) -> Any:
            if isinstance(data, (bytes, bytearray, memoryview)) and bytes(data[:4]).startswith(
                (*_REQUEST_STARTS, _TLS_DATA)
            ):
                report(connection)
            return send(connection, data, *flags)

        return send_and_report

    kind: Any = socket.socket
    connect = kind.connect

    # Some clients send from a task of their own, and then only the connect has the user's code on its stack.
    def connect_and_report(connection: socket.socket, address: Any) -> None:
        try:
            connect(connection, address)
        except BlockingIOError:
            report(connection, is_connect=True)
            raise
        report(connection, is_connect=True)

    kind.connect = connect_and_report
    kind.send = reporting_sender(kind.send)
    kind.sendall = reporting_sender(kind.sendall)
    after_import("ssl", lambda ssl: setattr(ssl.SSLSocket, "send", reporting_sender(ssl.SSLSocket.send)))
