"""Stands where the agent expects its MCP server: it hands its pipes to the tester, and lives until told otherwise.

It runs as a script with -I -S for every session. Importing the protocol would triple its time, so it spells out its
one message, ServerWanted, as a Channel would send it.
"""

import _socket
import array
import os
import sys
from _json import encode_basestring_ascii as quote


def main(address: str, name: str) -> None:
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    connection.connect(address)
    variables = ", ".join(f"{quote(key)}: {quote(value)}" for key, value in os.environ.items())
    sent = f'2 ["ServerWanted", {quote(name)}, {quote(os.getcwd())}, {{{variables}}}]\n'
    connection.sendmsg([sent.encode()], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array.array("i", [0, 1]))])
    os.close(0)
    os.close(1)
    connection.recv(1)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
