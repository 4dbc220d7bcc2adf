"""Checks of the values that several tables have. Each raises ValueError, and `at` adds the place."""

import ipaddress
import re
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

from indoubt.common.inputs import InputError, convert_table

MAX_SERVICES = 100
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
DOTTED_PATH = re.compile(r"\w+(\.\w+)+")

_HOST = re.compile(r"([a-z0-9-]+\.)+[a-z][a-z0-9-]*(:[1-9]\d{0,4})?|localhost:[1-9]\d{0,4}")


def read_named[Entry: Struct](
    shape: type[Entry], section: str, table: object, most: int | None = MAX_SERVICES
) -> dict[str, Entry]:
    """A table of tables, such as [services.NAME]."""
    if not isinstance(table, dict):
        raise InputError(f"{section}: expected a table; each entry needs a name, as in [{section}.NAME]")
    if most is not None and len(table) > most:
        raise InputError(f"{section}: more than the limit of {most} entries")
    for name, entry in table.items():
        if not isinstance(entry, dict):
            raise InputError(f"{section}.{name}: expected a table; each entry needs a name, as in [{section}.NAME]")
    return {name: convert_table(shape, entry, f"{section}.{name}") for name, entry in table.items()}


def is_inside(pattern: str) -> bool:
    path = Path(pattern)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in pattern


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_local_url(url: str) -> None:
    if not url.startswith("http://") or not is_loopback(url) or urlsplit(url).port == 0:
        raise ValueError(f"{url!r} is not on this machine; write it like http://127.0.0.1:8000/path")


def normalise_host(host: str | None) -> str | None:
    if host is not None and not _HOST.fullmatch(host.lower()):
        raise ValueError(f'{host!r} is not a host name; write it like "api.shop.test", with no scheme or path')
    return host and host.lower().removesuffix(":443")


def name_for_host(host: str) -> str | None:
    """ "shop" for api.shop.test; None for an address or a bare name."""
    found = re.search(r"([a-z0-9-]+)\.[a-z]+$", host)
    return found and found[1].replace("-", "_")
