"""`[postgres.NAME]` and `[redis.NAME]` in the contract."""

import re
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from indoubt.common.inputs import InputError
from indoubt.tester.net.dns import is_local
from indoubt.tester.net.endpoints import LOCALHOST, Address

_HOST = re.compile(r"([a-z0-9_]([a-z0-9._-]*[a-z0-9])?)(:(\d{1,5}))?")


class DatabaseServer(Struct, frozen=True, kw_only=True):
    env: Annotated[str | None, Meta(examples=['"DATABASE_URL"'])] = None
    scheme: Annotated[str | None, Meta(examples=['"postgresql+asyncpg"'])] = None
    host: Annotated[str | None, Meta(examples=['"db.internal:5433"'])] = None
    socket: Annotated[str | None, Meta(examples=['"/run/redis/redis.sock"'])] = None
    tls: Annotated[bool | None, Meta(examples=["true"])] = None

    def address(self, usual_port: int) -> Address | None:
        if self.host is None:
            return None
        name, _, port = self.host.partition(":")
        return LOCALHOST if is_local(name) else name, int(port or usual_port)


class PostgresServer(DatabaseServer, frozen=True, kw_only=True):
    schema: Annotated[list[str], Meta(examples=['["schema.sql", "migrations/*.sql"]'])] = []


def normalise_server[Kind: DatabaseServer](server: Kind, place: str) -> Kind:
    host = server.host and server.host.lower()
    found = None if host is None else _HOST.fullmatch(host)
    if host is not None and (found is None or not 0 < int(found[4] or 1) < 2**16):
        raise InputError(f'{place}.host: {server.host!r} is not like "db.internal" or "localhost:5433"')
    if server.socket is not None and not server.socket.startswith("/"):
        raise InputError(f"{place}.socket: expected the whole path of the socket's file, from /")
    if server.scheme is not None and not re.fullmatch(r"[a-z][\w+:]*\w", server.scheme):
        raise InputError(f'{place}.scheme: expected the start of a URL, like "postgresql+asyncpg"')
    # A hosted database has a name with a dot, and its clients insist on TLS.
    is_hosted = host is not None and re.search(r"\.[a-z]", host) is not None
    return replace(server, host=host, tls=is_hosted or server.scheme == "rediss" if server.tls is None else server.tls)
