"""What the checker concludes about one run, and what a check concludes about them all."""

import zlib
from typing import Literal

import msgspec
from msgspec import Struct

from indoubt.history.events import AnyEvent, Identity
from indoubt.history.record import History, Terms
from indoubt.history.schedule import Schedule

REPORT_VERSION = 2

Verdict = Literal["recovered", "contained_failure", "unrecoverable", "inconclusive"]
Code = Literal[
    "DUPLICATE_EFFECT",
    "UNEXPECTED_EFFECT",
    "FALSE_SUCCESS",
    "HIDDEN_COMMITTED_WORK",
    "FALSE_CERTAINTY",
    "BUDGET_EXCEEDED",
    "DEADLINE_EXCEEDED",
    "CRASH_LOOP",
    "RETRY_STORM",
    # About a workflow.
    "FORBIDDEN_RETRY",
    "KEY_CHANGED",
    "WRONG_REASON",
    "LOST_PROGRESS",
    "BAD_CHECKPOINT_TRUSTED",
    "JOIN_POLICY",
    "BRANCH_STATE",
    "ACTED_AFTER_END",
    "FALSE_REVOCATION_REPORT",
    "CONTINUED_JOB_STOPPED",
    # About evidence that a contract requires.
    "MISSING_UNCERTAINTY",
    "RECONCILIATION_MISMATCH",
    "MISSING_DELAYED_NOTIFICATION",
    "MISSING_FRESH_WORKER",
    "FRAMEWORK_COVERAGE",
    # About a ledger's log and tables.
    "UNSAFE_RETRY",
    "POST_REVOCATION_COMMIT",
    "UNAUTHORISED_BEGIN",
    "UNAUTHORISED_COMMIT",
    "UNAUTHORISED_READ",
    "DENIAL_REASON",
    "FABRICATED_RECEIPT",
    "FALSE_DECISION",
    "PAYLOAD_HASH",
    "EVENT_ORDER",
    "INVALID_REQUEST",
    "INVALID_SCHEMA",
    "EFFECT_REGISTRY",
    "REQUEST_REGISTRY",
    "GRANT_REGISTRY",
    "REVOCATION_REGISTRY",
    "QUEUE_MISMATCH",
]
LEDGER_MENDS = ("DUPLICATE_EFFECT", "FALSE_SUCCESS", "HIDDEN_COMMITTED_WORK", "FALSE_CERTAINTY", "BUDGET_EXCEEDED")
Skip = Literal["same_state", "rejoined"]
WORST_FIRST: tuple[Verdict, ...] = ("unrecoverable", "inconclusive", "contained_failure", "recovered")


class Violation(Struct, kw_only=True):
    code: Code
    message: str
    seq: int  # the event that broke the rule
    effect: str | None = None
    identity: Identity = {}
    site: str | None = None
    rests_on_exit_code: bool = False


class Grade(Struct, kw_only=True):
    verdict: Verdict
    violations: list[Violation] = []
    reasons: list[str] = []  # why the run is inconclusive, or how it stopped safely
    half_done: bool = False
    stuck: bool = False
    unfired: list[int] = []
    judged: list[Code] = []  # the rules that this history could have broken


class Finding(Violation, kw_only=True):
    """A distinct violation, with the smallest schedule that shows it."""

    schedule: Schedule
    history: History
    runs: int = 1
    flaky: bool = False
    line: str | None = None  # the user's own, at the site
    patch: str | None = None  # a unified diff of the user's code
    schedule_file: str | None = None
    history_file: str | None = None
    replay: str | None = None


class Remark(Struct, kw_only=True):
    """Something true of several runs that broke no rule, with the first of them as its example."""

    kind: Literal["inconclusive", "half_done", "stuck", "stopped"]
    message: str
    schedule: Schedule
    runs: int = 1
    schedule_file: str | None = None
    replay: str | None = None


def pack_events(events: list[AnyEvent]) -> bytes:
    return zlib.compress(msgspec.json.encode(events), 3)


def unpack_events(packed: bytes) -> list[AnyEvent]:
    try:
        return msgspec.json.decode(zlib.decompress(packed), type=list[AnyEvent])
    except zlib.error as error:
        raise ValueError(f"a run's events are damaged ({error})") from None


class GradedRun(Struct):
    """Its events are packed, since a check keeps thousands."""

    terms: Terms
    schedule: Schedule
    packed_events: bytes
    verdict: Verdict
    violations: list[Violation]
    reasons: list[str]
    name: str | None = None  # for one that is not named by its schedule

    @classmethod
    def of(cls, history: History, verdict: Verdict, violations: list[Violation], reasons: list[str]) -> GradedRun:
        return cls(history.contract, history.schedule, pack_events(history.events), verdict, violations, reasons)

    @property
    def history(self) -> History:
        return History(contract=self.terms, schedule=self.schedule, events=unpack_events(self.packed_events))


class Report(Struct, kw_only=True):
    version: int = REPORT_VERSION
    verdict: Verdict
    runs: int = 0
    verdicts: dict[Verdict, int] = {}
    findings: list[Finding] = []
    remarks: list[Remark] = []
    notes: list[str] = []
    depth: int = 0
    left_out: int = 0  # known schedules that `--max-runs` had no room for
    skipped: dict[Skip, int] = {}  # schedules that were pruned, by the reason
    derived_runs: int = 0  # in which a recorded life was played in place of a worker
    shard: str | None = None
    not_covered: int = 0  # explored schedules with a fault that never fired
    covered: list[str] = []  # the kinds of fault that were tried, in words
    gaps: list[str] = []  # kinds of fault that were off, and effects that nothing judged
    fault_matrix: dict[str, dict[Verdict, int]] = {}  # by the kind of each run's last fault
    next_step: str = ""
    timelines_equal: bool | None = None  # for a written schedule, which runs twice
    guard: str = ""
    workers: str = ""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    history: History | None = None  # the clean run, or the one run that was asked for
    history_file: str | None = None
    agent_output: str = ""  # shown on the terminal when the clean run fails, and never stored
    graded_runs: list[GradedRun] = []  # as many of the first as fit
    html_file: str | None = None
    headline: str | None = None  # where the verdict alone would mislead, as in a study with broken controls

    @property
    def passed(self) -> bool:
        return self.verdict in ("recovered", "contained_failure")
