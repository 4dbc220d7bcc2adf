"""All that one HTTP service remembers of a run."""

from dataclasses import dataclass, field

from indoubt.tester.boundaries.http.batches import UnfinishedBatch
from indoubt.tester.boundaries.payload import Payload
from indoubt.tester.boundaries.records import Record, Records
from indoubt.tester.net.http_server import Response


@dataclass
class StoredObject:
    """Something that a profile's service holds at an address."""

    kind: str | None
    fields: Payload = field(compare=False)  # the digests stand for them
    digests: list[str | None] = field(default_factory=list)
    commits: list[str] = field(default_factory=list)
    is_deleted: bool = False

    def note_write(self, digest: str | None, commit: str) -> None:
        self.digests.append(digest)
        if commit not in self.commits:
            self.commits.append(commit)


@dataclass
class SavedReply:
    """What a service keeps under an idempotency key."""

    route: str
    digest: str | None
    commit: str
    status: int
    age: int = 0  # in tens of seconds, when the last worker ended, if keys expire soon enough to matter
    response: Response = field(compare=False, default_factory=lambda: Response(200, b""))
    time: float = field(compare=False, default=0.0)
    request: int = field(compare=False, default=0)


@dataclass
class QueuedMessage:
    id: str
    fields: Payload  # as it was sent
    receives: int = 0
    visible_at: float = field(compare=False, default=0.0)  # a restart waits for it


@dataclass
class Queue:
    name: str
    messages: list[QueuedMessage] = field(default_factory=list)
    visibility_seconds: float = 30.0
    wait_seconds: float = 0.0
    most_receives: int | None = None
    dead_letters: int = 0
    was_read: bool = False


@dataclass
class ServiceState:
    records: Records = field(default_factory=Records)
    last_sent: dict[str, tuple[str | None, int]] = field(default_factory=dict)  # each path's last PUT or DELETE
    changes: dict[str, list[Record]] = field(default_factory=dict)  # the updates and deletes of each path
    objects: dict[str, StoredObject] = field(default_factory=dict)
    repeatable: dict[str, str] = field(default_factory=dict)  # the commit of each write that a repeat leaves as it is
    saved: dict[str, SavedReply] = field(default_factory=dict)
    unfinished: dict[str, UnfinishedBatch] = field(default_factory=dict)  # by route
    long_lists: set[str] = field(default_factory=set)  # the paths whose lists begin with a page of older entries
    table_keys: dict[str, tuple[dict[str, str], bool]] = field(default_factory=dict)  # and whether each is a guess
    queues: dict[str, Queue] = field(default_factory=dict)
    item_writes: list[tuple[str, Payload]] = field(default_factory=list)
