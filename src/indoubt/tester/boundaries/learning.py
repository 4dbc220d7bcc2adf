"""What runs show beyond their histories, and what the clean runs teach the stand-ins."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from indoubt.history.events import Outbound
from indoubt.tester.boundaries.data.row_effects import Table, UsualRows
from indoubt.tester.boundaries.data.rows import RowChange
from indoubt.tester.sandbox.attempts import Attempt


@dataclass
class ObservedWrite:
    """A write's raw values, by which clean runs are compared."""

    effect: str
    fields: dict[str, object]
    key: str | None
    event: Outbound
    path: str = ""
    unconfirmed_key: tuple[str | None, str | None] | None = None  # its header or argument, if nobody vouches for it
    # From a profile.
    name: str | None = None
    identity: list[str] = field(default_factory=list)
    is_repeatable: bool = False


@dataclass
class Observations:
    """These may hold secrets, so they stay in memory. No answer depends on them."""

    writes: list[ObservedWrite] = field(default_factory=list)
    transactions: list[list[tuple[Table, RowChange]]] = field(default_factory=list)
    frameworks_files: set[str] = field(default_factory=set)  # SQLite's, with none of the agent's own tables
    lacks_tables: set[str] = field(default_factory=set)  # this and the next are services
    wants_tls: set[str] = field(default_factory=set)
    repeated_routes: set[str] = field(default_factory=set)  # not all of whose calls in a row are fault points
    has_queue_library: bool = False
    tool_results: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    tool_words: dict[str, set[str]] = field(default_factory=dict)  # that all of a tool's results have
    last_results: dict[str, tuple[str, bool]] = field(default_factory=dict)  # each tool's, and whether it is flagged
    tool_schemas: dict[str, Any] = field(default_factory=dict)
    relays: set[str] = field(default_factory=set)
    guessed_reads: set[str] = field(default_factory=set)
    # For each, its service, its kind of object, and whether those have names.
    empty_lists: list[tuple[str, str, bool]] = field(default_factory=list)
    profiles: dict[str, str] = field(default_factory=dict)  # by service
    has_asked_model: bool = False
    has_read_stdin: bool = False
    handles_sigterm: bool = False
    writes_in_background: bool = False
    concurrent_routes: set[str] = field(default_factory=set)
    long_written_files: set[str] = field(default_factory=set)  # not all of whose writes in a row are fault points
    file_past_limit: str | None = None
    has_handshake: bool = False
    hooks: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    changed_files: list[str] = field(default_factory=list)  # of the project's own, in a run without faults
    undeclared_servers: list[list[str]] = field(default_factory=list)
    attempts: dict[Attempt, None] = field(default_factory=dict)  # in order


@dataclass(frozen=True)
class Calibration:
    """Without it, all fields count and every tool result is a success."""

    volatile_fields: dict[str, frozenset[str]] = field(default_factory=dict)
    good_results: dict[str, set[str]] | None = None
    good_words: dict[str, set[str]] = field(default_factory=dict)
    relays: frozenset[str] = frozenset()
    rows: UsualRows = field(default_factory=UsualRows)
    frameworks_files: frozenset[str] = frozenset()
