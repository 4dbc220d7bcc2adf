"""Stands where the agent expects its MCP server: it hands its pipes to the runner, and lives until told otherwise.

Run as a script with -I -S, and so with only the cheapest imports.
"""

import _socket
import array
import os
import sys


def main(address: str, name: str, *command: str) -> None:
    line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    line.connect(address)
    variables = [key + b"=" + value for key, value in os.environb.items()]
    fields = [*map(os.fsencode, (name, os.getcwd(), *command)), b"\x01", *variables]
    line.sendmsg([b"\0".join(fields)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array.array("i", [0, 1]))])
    line.shutdown(_socket.SHUT_WR)
    os.close(0)
    os.close(1)
    line.recv(1)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
