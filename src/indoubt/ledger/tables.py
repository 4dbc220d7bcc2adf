"""Where each kind of record lives in the store."""

import functools
import re

from indoubt.history.ledger import READ_ACTION, Effect, Entry, Grant, Job, Message, Request, Snapshot
from indoubt.store.base import Reader
from indoubt.store.documents import Space

MAX_NAME_BYTES = 1000
DEFAULT_QUEUE = "default"

EFFECTS = Space("effect", Effect, texts=("payload", "ignored", "result", "result_types"))
REQUESTS = Space("request", Request, texts=("payload",))
GRANTS = Space("grant", Grant, read_often=True)
JOBS = Space("job", Job, read_often=True)
LOG = Space("log entry", Entry)

_QUEUE_PREFIX = "queue/"
_CONTROL = re.compile(r"[\x00-\x1f\ud800-\udfff]")


@functools.lru_cache(maxsize=1024)
def queue_space(queue: str) -> Space[Message]:
    return Space(_QUEUE_PREFIX + queue, Message, texts=("payload",))


def queue_spaces(reader: Reader) -> list[Space[Message]]:
    return [queue_space(space.removeprefix(_QUEUE_PREFIX)) for space in reader.spaces(_QUEUE_PREFIX)]


def address(job: str, key: str) -> str:
    return f"{job}\x1f{key}"


def check_name(what: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the {what} must be a string, not {type(name).__name__}")
    if name.isascii() and name.isprintable() and 0 < len(name) <= MAX_NAME_BYTES:
        return name
    if not name or _CONTROL.search(name) or len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"the {what} must be 1 to {MAX_NAME_BYTES} bytes with no control character: {name[:60]!r}")
    return name


def check_write_action(action: str) -> str:
    if action == READ_ACTION:
        raise ValueError(f"{READ_ACTION!r} is the action that reads receipts; give the effect another with action=")
    return check_name("action", action)


def read_snapshot(reader: Reader) -> Snapshot:
    return Snapshot(
        log=((seq, LOG.decode(body)) for seq, body in reader.log()),
        effects=EFFECTS.scan(reader),
        requests=REQUESTS.scan(reader),
        messages=(message for queue in queue_spaces(reader) for message in queue.scan(reader)),
        grants=GRANTS.scan(reader),
        jobs=JOBS.scan(reader),
    )
