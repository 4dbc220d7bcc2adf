"""Whether a service honours an idempotency key. The user or a profile decides, and otherwise nobody has."""

import json
import re
from typing import NamedTuple

from indoubt.tester.boundaries.http.table import Service
from indoubt.tester.boundaries.payload import Payload
from indoubt.tester.contract.model import Effect

_KEY_HEADER = re.compile(r"idempoten|^paypal-request-id$")
_KEY_FIELD = re.compile(r"idempoten|^client_?(request_?)?token$", re.IGNORECASE)


class KeyPlace(NamedTuple):
    header: str | None = None
    argument: str | None = None
    is_confirmed: bool = True

    def describe_doubt(self, service: str, *, has_file: bool) -> str:
        name = self.header or self.argument
        line = f"key_header = {json.dumps(name)}" if self.header else f"key_argument = {json.dumps(name)}"
        how = f"add under [services.{service}]:\n  {line}\nIf they do not, add:\n  key_header = false"
        if self.header and not has_file:
            how = f"pass:\n  --key-header {name}\nIf they do not, pass:\n  --key-header false"
        return (
            f"a write was sent again under the same {name}, and nobody has said whether {service} honours that. "
            f"If its docs say that it does, {how}"
        )


def declared_place(service: Service, effect: Effect | None) -> KeyPlace | None:
    if effect is not None and (effect.key_header or effect.key_argument):
        return KeyPlace(effect.key_header, effect.key_argument)
    if service.key_header is not None or service.key_argument is not None:
        return KeyPlace(service.key_header if isinstance(service.key_header, str) else None, service.key_argument)
    return None


def apparent_place(headers: dict[str, str], payload: Payload) -> KeyPlace:
    """Where the agent seems to have put a key."""
    if header := next(filter(_KEY_HEADER.search, headers), None):
        return KeyPlace(header.title(), is_confirmed=False)
    if argument := next(filter(_KEY_FIELD.search, payload), None):
        return KeyPlace(argument=argument, is_confirmed=False)
    return KeyPlace()
