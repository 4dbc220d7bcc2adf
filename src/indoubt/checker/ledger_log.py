"""Replays a ledger's log: was each decision right, given only the ones before it?"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from indoubt.checker.grants import Permissions
from indoubt.history.ledger import OTHER_FUNCTION, Entry, State
from indoubt.history.report import Code, Violation

Problem = tuple[Code, str]


@dataclass(slots=True)
class Key:
    digest: str | None = None
    attempts: int = 0
    running: int | None = None
    doubtful: dict[int, None] = field(default_factory=dict)  # an empty set is three times the size
    succeeded: bool = False
    success_before: int = 0  # the last attempt known to have succeeded
    first_under_service_key: int = 0  # attempts from this one on are one request to the service
    id: str | None = None
    scope: tuple[str | None, str | None] = (None, None)  # its action and resource
    pruned: bool = False

    @property
    def state(self) -> State:
        if self.running is not None:
            return "running"
        return "committed" if self.succeeded else "in_doubt" if self.doubtful else "not_applied"


@dataclass(slots=True)
class Queued:
    commit: Entry
    deliveries: int = 0
    acknowledged: bool = False
    dead: bool = False


class LedgerReplay:
    def __init__(self) -> None:
        self.permissions = Permissions()
        self.keys: dict[tuple[str, str | None], Key] = {}
        self.requests: dict[str, Entry] = {}
        self.queued: dict[str, Queued] = {}

    def step(self, seq: int, entry: Entry) -> Iterator[Violation]:
        subject = f"{entry.key} of job {entry.job}" if entry.key else f"job {entry.job}"
        for code, problem in list(self._judge(entry)):
            yield Violation(code=code, message=f"{subject}: {problem}", seq=seq, effect=entry.key)

    def _judge(self, entry: Entry) -> Iterator[Problem]:
        if entry.step in ("call", "begin", "commit", "lookup"):
            yield from self._judge_permission(entry)
            yield from self._match_request(entry) if entry.step == "commit" else ()
            if entry.status == "DENIED":
                return
        key = self.keys.get((entry.job, entry.key)) or Key()
        match entry.step, entry.status:
            case "grant", "GRANTED" | "DENIED":
                yield from self._grant(entry)
            case "revoke", "REVOKED":
                yield from self._revoke(entry)
            case "call", "STARTED":
                self.keys[entry.job, entry.key] = key
                yield from _start(key, entry)
            case "call" | "commit", "REPLAY" | "CONFLICT":
                yield from _judge_repeat(key, entry)
            case "call", "IN_DOUBT" | "NOT_APPLIED" | "EXHAUSTED":
                if (key.state == "in_doubt") != (entry.status == "IN_DOUBT") or key.state in ("running", "committed"):
                    yield "FALSE_DECISION", f"a call was told {entry.status}, though it was {key.state}"
            case "finish" | "lapse" | "reconcile" | "resolve" | "prune", _:
                yield from _learn(key, entry)
            case "begin", "PENDING":
                if not (entry.request and entry.key and entry.digest) or entry.request in self.requests:
                    yield "INVALID_REQUEST", "a request lacks its key or digest, or an id of its own"
                self.requests[entry.request or ""] = entry
            case "commit", "COMMITTED":
                self.keys[entry.job, entry.key] = key
                yield from self._commit(key, entry)
            case "lookup", "FOUND" | "ABSENT" | "IN_DOUBT":
                yield from _judge_lookup(key, entry)
            case "claim" | "acknowledge", "CLAIMED" | "ACKNOWLEDGED" | "STALE":
                yield from self._deliver(entry)
            case ("claim", "DEAD") | ("redeliver", "WAITING"):
                yield from self._set_aside_or_back(entry)
            case _:
                yield "INVALID_SCHEMA", f"{entry.step} cannot end in {entry.status}"

    def _judge_permission(self, entry: Entry) -> Iterator[Problem]:
        objections = self.permissions.objections(entry)
        if entry.status == "DENIED":
            if entry.reason not in objections:
                yield "DENIAL_REASON", f"a {entry.step} was denied as {entry.reason}, which was not so"
            return
        if entry.step == "call" and entry.status != "STARTED":
            objections -= {"REVOKED", "EXPIRED"}  # its former holder may still be told what happened
        if not objections:
            return
        code: Code = "UNAUTHORISED_READ" if entry.step == "lookup" else "UNAUTHORISED_BEGIN"
        if entry.step == "commit" or entry.status == "STARTED":
            code = "POST_REVOCATION_COMMIT" if "REVOKED" in objections else "UNAUTHORISED_COMMIT"
        yield code, f"a {entry.step} went through despite {', '.join(sorted(objections))}"

    def _grant(self, entry: Entry) -> Iterator[Problem]:
        grant, permissions = entry.issued, self.permissions
        if grant is None or grant.job != entry.job:
            yield "INVALID_SCHEMA", "a grant's entry lacks its grant"
            return
        objections = permissions.objections_to_issuing(grant, entry.time)
        if entry.status == "DENIED":
            if entry.reason not in objections:
                yield "DENIAL_REASON", f"a delegation was denied as {entry.reason}, which was not so"
            return
        if objections or grant.id in permissions.grants:
            yield "GRANT_REGISTRY", f"grant {grant.id} was issued despite {', '.join(sorted(objections)) or 'existing'}"
        permissions.issue(grant)

    def _revoke(self, entry: Entry) -> Iterator[Problem]:
        if entry.grant is None:
            self.permissions.revoked_jobs.add(entry.job)
        elif entry.grant in self.permissions.grants:
            self.permissions.revoked_grants.add(entry.grant)
        else:
            yield "EVENT_ORDER", f"grant {entry.grant} was revoked before it was issued"

    def _match_request(self, commit: Entry) -> Iterator[Problem]:
        begun = self.requests.get(commit.request or "")
        if begun is None:
            yield "EVENT_ORDER", "a request was committed before it was begun"
        elif begun.digest != commit.digest:
            yield "PAYLOAD_HASH", "a commit's digest is not that of its request"
        elif any(
            getattr(begun, name) != getattr(commit, name) for name in ("job", "key", "grant", "action", "resource")
        ):
            yield "INVALID_REQUEST", "a commit is not for what its request asked"

    def _commit(self, key: Key, entry: Entry) -> Iterator[Problem]:
        if key.state != "not_applied" or entry.id in self.queued:
            yield "DUPLICATE_EFFECT", f"it was committed while it was already {key.state}"
        key.succeeded, key.digest, key.id, key.attempts = True, entry.digest, entry.id, 0
        key.scope = entry.action, entry.resource
        self.queued[entry.id or ""] = Queued(entry)

    def _deliver(self, entry: Entry) -> Iterator[Problem]:
        message = self.queued.get(entry.id or "")
        if message is None:
            yield "QUEUE_MISMATCH", "a message was delivered that was never committed"
        elif entry.step == "claim":
            message.deliveries += 1
            if message.acknowledged or message.dead or entry.attempt != message.deliveries:
                yield "QUEUE_MISMATCH", "a message was delivered out of turn"
        elif (entry.attempt == message.deliveries) != (entry.status == "ACKNOWLEDGED"):
            yield "QUEUE_MISMATCH", f"delivery {entry.attempt} of {message.deliveries} was judged {entry.status}"
        elif entry.status == "ACKNOWLEDGED":
            message.acknowledged, message.dead = True, False

    def _set_aside_or_back(self, entry: Entry) -> Iterator[Problem]:
        message, is_dead = self.queued.get(entry.id or ""), entry.status == "DEAD"
        if message is None or message.acknowledged or message.dead == is_dead or not message.deliveries:
            yield "QUEUE_MISMATCH", f"a message was made {entry.status} out of turn"
        else:
            message.dead = is_dead


def _start(key: Key, entry: Entry) -> Iterator[Problem]:
    is_resend = entry.reason == "replay_safe" and entry.digest == key.digest
    if key.state == "committed":
        yield "DUPLICATE_EFFECT", "an attempt started after it was committed"
    elif key.state == "running" or (key.state == "in_doubt" and not is_resend):
        yield "UNSAFE_RETRY", f"an attempt started while it was {key.state}"
    if entry.attempt != key.attempts + 1:
        yield "EVENT_ORDER", f"attempt {entry.attempt} followed attempt {key.attempts}"
    key.attempts = key.running = entry.attempt or 0
    key.digest = entry.digest
    if not is_resend:
        key.first_under_service_key, key.scope = key.attempts, (entry.action, entry.resource)


def _judge_repeat(key: Key, entry: Entry) -> Iterator[Problem]:
    if entry.status == "REPLAY":
        if key.state != "committed" or key.digest != entry.digest or entry.id not in (None, key.id):
            yield "FABRICATED_RECEIPT", "a receipt was replayed that this payload never earned"
    elif key.state == "not_applied" or (
        entry.reason != OTHER_FUNCTION
        and key.digest == entry.digest
        and (entry.step == "call" or key.state == "committed")
    ):
        yield "FALSE_DECISION", "a conflict was reported where there was none"


def _judge_lookup(key: Key, entry: Entry) -> Iterator[Problem]:
    truth = {"committed": "FOUND", "not_applied": "ABSENT"}.get(key.state, "IN_DOUBT")
    if entry.status == "FOUND" and (truth, key.id, key.digest) != ("FOUND", entry.id, entry.digest):
        yield "FABRICATED_RECEIPT", "a lookup returned a receipt that was never written"
    elif entry.status != truth:
        yield "FALSE_DECISION", f"a lookup said {entry.status}, though it was {key.state}"


def _learn(key: Key, entry: Entry) -> Iterator[Problem]:
    was, attempt = key.state, entry.attempt or 0
    is_own_end = entry.step == "lapse" or (entry.step == "finish" and entry.reason != "late")
    if key.digest is None or attempt > key.attempts or (is_own_end and key.running != attempt):
        yield "EVENT_ORDER", f"a {entry.step} is about an attempt that was not under way"
        return
    if is_own_end:
        key.running = None
    is_same_payload = entry.digest in (None, key.digest)
    match entry.step, entry.status:
        case "finish", "COMMITTED":
            earlier = min(key.success_before or attempt, attempt)
            if key.success_before not in (0, attempt) and earlier < key.first_under_service_key:
                yield "DUPLICATE_EFFECT", f"attempts {key.success_before} and {attempt} both succeeded"
            key.success_before = attempt
            key.succeeded |= is_same_payload
            key.doubtful |= {} if is_same_payload else {attempt: None}
        case "finish", "NOT_APPLIED":
            key.doubtful.pop(attempt, None)
        case "finish" | "lapse", "IN_DOUBT":
            key.doubtful[attempt] = None
        case "reconcile", "FOUND":
            key.succeeded |= is_same_payload
        case "reconcile", "ABSENT" | "FAILED":
            pass
        case "reconcile", "SETTLED" if was == "in_doubt" and attempt == key.attempts:
            key.doubtful = {}
        case "resolve", "COMMITTED" | "NOT_APPLIED" if was in ("in_doubt", "not_applied"):
            key.succeeded, key.doubtful = entry.status == "COMMITTED", {}
        case "prune", "PRUNED" if was == "committed":
            key.pruned = True
        case _:
            yield "FALSE_DECISION", f"a {entry.step} ended in {entry.status} while it was {was}"
